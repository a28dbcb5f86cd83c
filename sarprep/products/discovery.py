"""Finding the products in files, directories and zip archives: one for each acquisition."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from sarprep.products.base import Product, UnreadableProduct
from sarprep.products.listing import IGNORED_NAME, filter_by_suffix, list_files
from sarprep.products.measurements import drop_ancillary_images, filter_image_files, group_by_acquisition
from sarprep.products.netcdf import NetCdf
from sarprep.products.registry import identify_measurement
from sarprep.products.services import CopernicusBrowser, EarthEngineTiles
from sarprep.products.vendors import Alos2
from sarprep.raster.archives import get_file_size, list_members, split_archive_path
from sarprep.raster.base import IMAGE_SUFFIXES, PICTURE_SUFFIXES
from sarprep.raster.names import (
    POLARISATIONS,
    parse_path_polarisation,
    parse_polarisation,
    remove_polarisation,
    replace_path_polarisation,
)
from sarprep.raster.sidecars import find_vrt_sources
from sarprep.utils.errors import ImageError
from sarprep.utils.outputs import is_unchanged_output

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
UNSUPPORTED_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".7z", ".rar")
TIME_STEP_PATTERN = re.compile(r"(?i)(?<=\.nc)#\d+$|(?<=\.nc4)#\d+$")
# The part of a path up to a directory or archive that holds one whole product.
PRODUCT_ROOT_PATTERN = re.compile(r"(?i).*?(?=\.(zip|dim)$|\.(SAFE|data)/|/(measurement|annotation|imagery|metadata)/)")


def _create_unreadable(path: str, error: object) -> UnreadableProduct:
    return UnreadableProduct((path,), str(error))


def _list_archive_images(archive_path: str) -> list[str]:
    """Return the members that may be measurements. Pictures, such as an archived dataset's, are not read in place."""
    members = [name for name in list_members(archive_path) if not any(map(IGNORED_NAME.search, name.split("/")))]
    images = filter_by_suffix(members, ".tif", ".tiff", ".img", ".ntf")
    return images + [member for member in members if Alos2.CEOS_IMAGE_PATTERN.search(member)]


def _scan_archive(archive_path: str) -> list[str]:
    if not (members := drop_ancillary_images(archive_path, _list_archive_images(archive_path))):
        raise ImageError(f"{archive_path} contains no GeoTIFF measurement. Extract it, and pass the directory.")
    return [f"{archive_path}/{member}" for member in sorted(members)]


def _find_incomplete_products(directory: str, files: list[str], images: list[str]) -> list[UnreadableProduct]:
    """Return the `.SAFE` and BEAM-DIMAP products that have no measurement, unless their zip is beside them."""
    roots = {match[0] for file in files if (match := re.match(r"(?i).*?\.SAFE(?=/)", file))}
    roots |= {f"{file.removesuffix('.dim')}.data" for file in files if file.endswith(".dim")}
    return [
        _create_unreadable(path, f"{path} has no measurement files. Download or extract the product again.")
        for root in sorted(roots)
        if not any(f"/{os.path.basename(root)}/" in f"/{image}" for image in images)
        if (path := os.path.join(directory, root))
    ]


def _scan_directory(directory: str, excluded_paths: tuple[str, ...]) -> list[str | Product]:
    """Return the measurements below `directory`, and an unreadable product for each failure."""
    failures: list[Product] = []

    def record_failure(path: str, error: OSError) -> None:
        failures.append(_create_unreadable(path, f"Cannot list the directory {path}: {error.strerror}."))

    root = os.path.realpath(directory)
    # An excluded directory that contains the input excludes nothing: pictures may be written beside their images.
    prefixes = tuple(f"{path[len(root) + 1 :]}/" for path in excluded_paths if path.startswith(f"{root}/"))
    files = [file for file in list_files(directory, record_failure) if not f"{file}/".startswith(prefixes)]
    images = filter_image_files(files)
    images += [file for file in files if NetCdf.matches_path(file) or Alos2.CEOS_IMAGE_PATTERN.search(file)]
    images = [image for image in images if not _is_output_picture(os.path.join(directory, image))]
    for archive in filter_by_suffix(files, ".zip"):
        try:
            images += [f"{archive}/{member}" for member in _list_archive_images(os.path.join(directory, archive))]
        except ImageError as error:
            failures.append(_create_unreadable(os.path.join(directory, archive), error))
    if archives := filter_by_suffix(files, *UNSUPPORTED_ARCHIVE_SUFFIXES):
        logger.warning(
            "Only zip archives are searched. If %s holds a product, extract it.", os.path.join(directory, archives[0])
        )
    measurements = sorted(drop_ancillary_images(directory, images))
    failures += _find_incomplete_products(directory, files, measurements)
    if not measurements and not failures:
        raise ImageError(f"Found no images ({', '.join(IMAGE_SUFFIXES)}, .nc) or zipped products in {directory}.")
    # What a product's own naming marks as ancillary needs no mention.
    skipped = [image for image in set(images) - set(measurements) if identify_measurement(f"{root}/{image}")]
    _log_skipped_images([os.path.join(directory, image) for image in skipped])
    return [*(os.path.join(directory, image) for image in measurements), *failures]


def _is_output_picture(path: str) -> bool:
    with suppress(OSError):  # opening it will report the error
        return path.lower().endswith(PICTURE_SUFFIXES) and is_unchanged_output(path)
    return False


def _log_skipped_images(paths: Sequence[str]) -> None:
    if paths:
        logger.info(
            "Skipping %d image(s) whose names mark them as previews, masks or angles, such as %s. To search one, pass "
            "it alone.",
            len(paths),
            min(paths),
        )


def _expand_input(path: str, excluded_paths: tuple[str, ...]) -> list[str | Product] | None:
    """Return what a directory, an archive or a product's header contains, or None for any other file."""
    try:
        if os.path.isdir(path):
            return _scan_directory(path, excluded_paths)
        if path.lower().endswith(".zip"):
            return [*_scan_archive(path)]
        if path.endswith(".dim") and os.path.isfile(path):
            if not os.path.isdir(data_directory := f"{path.removesuffix('.dim')}.data"):
                raise ImageError(f"{path} requires the directory {data_directory} beside it.")
            return _scan_directory(data_directory, excluded_paths)
        if os.path.basename(path) in ("manifest.safe", "product.xml") and os.path.isfile(path):
            return _scan_directory(re.sub(r"(^|/)metadata$", "", os.path.dirname(path)) or ".", excluded_paths)
        if TIME_STEP_PATTERN.search(path) and not os.path.exists(path):
            products = NetCdf((TIME_STEP_PATTERN.sub("", path),)).split_acquisitions()
            return [product for product in products if product.path == path] or None
    except ImageError as error:
        return [_create_unreadable(path, error)]
    return None


def _find_ancillary_inputs(paths: Sequence[str]) -> set[str]:
    """Return the previews and masks that were named together with a measurement, as a shell's `*.tif` names them."""
    names_by_directory = defaultdict(list)
    for path in filter_image_files(paths):
        names_by_directory[os.path.dirname(path)].append(os.path.basename(path))
    ancillary_paths = set()
    for directory, names in names_by_directory.items():
        measurements = drop_ancillary_images(directory, names, drop_renderings=False) or names
        ancillary_paths |= {os.path.join(directory, name) for name in set(names) - set(measurements)}
    _log_skipped_images(list(ancillary_paths))
    return ancillary_paths


def _find_vrt_parts(paths: Iterable[str]) -> set[str]:
    parts: set[str] = set()
    for path in paths:
        if path.lower().endswith(".vrt") and os.path.isfile(path):
            with suppress(ImageError):  # opening it will report the error
                parts.update(find_vrt_sources(path))
    return parts


def _find_duplicates(paths: Sequence[str]) -> set[str]:
    """Return the measurements that have another copy, zipped or extracted. An extracted one is kept if complete."""
    extracted_paths: dict[str, list[str]] = defaultdict(list)
    archive_paths: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        archive_path, member = split_archive_path(path)
        if member:
            archive_paths[archive_path][member] = path
        else:
            extracted_paths[os.path.basename(path)].append(path)
    duplicates, seen_contents = set(), set()
    for archive_path, paths_by_member in archive_paths.items():
        sizes = list_members(archive_path)
        if any(_has_unique_name(member) for member in paths_by_member):
            if (contents := frozenset(sizes.items())) in seen_contents:  # a repeated download
                duplicates |= set(paths_by_member.values())
                continue
            seen_contents.add(contents)
        copies_by_root = defaultdict(list)
        usual_roots = (os.path.dirname(os.path.abspath(archive_path)), os.path.abspath(archive_path)[: -len(".zip")])
        for member in paths_by_member:
            for path in extracted_paths[os.path.basename(member)]:
                root = os.path.abspath(path).removesuffix(f"/{member}")
                if root != os.path.abspath(path) and (root in usual_roots or _has_unique_name(member)):
                    copies_by_root[root].append(path)
        for root, copies in copies_by_root.items():
            is_complete = all(get_file_size(f"{root}/{member}") == size for member, size in sizes.items())
            duplicates |= set(paths_by_member.values() if is_complete else copies)
    return duplicates


def _has_unique_name(member: str) -> bool:
    """Return True if a member's path has a time stamp, and so identifies its acquisition wherever it is extracted."""
    return bool(re.search(r"(?i)20\d{6}[T_]\d{6}", member))


def _split_acquisitions(product: Product) -> list[Product]:
    try:
        return product.split_acquisitions()
    except ImageError as error:
        return [_create_unreadable(product.path, error)]


def find_products(
    inputs: PathLike | Iterable[PathLike], band: int | str | None = None, exclude: Iterable[PathLike] = ()
) -> list[Product]:
    """Return a product for each acquisition in `inputs`, in their order.

    A missing or invalid input raises nothing here. It gives a product that raises `ImageError` when it is opened.

    Args:
        inputs: Images, zip archives, products' directories or headers, and directories of any of them. An image that
            is named gets only those of its acquisition's other files that are named too.
        band: If it is a polarisation with its own file, the other polarisations' files are left out.
        exclude: Files and directories to skip inside an input directory.
    """
    excluded_paths = tuple(map(os.path.realpath, exclude))
    entries: list[str | Product] = []
    named_files = []
    for source in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        contents = [source] if isinstance(source, Product) else _expand_input(os.fspath(source), excluded_paths)
        if contents is None:
            named_files.append(os.fspath(source))
        entries += [os.fspath(source)] if contents is None else contents

    paths = [entry for entry in entries if isinstance(entry, str)]
    skipped_paths, vrt_parts = _find_ancillary_inputs(named_files) | _find_duplicates(paths), _find_vrt_parts(paths)
    paths = [path for path in paths if path not in skipped_paths and os.path.abspath(path) not in vrt_parts]
    products_by_path = {product.path: product for product in group_by_acquisition(paths, band)}
    products = []
    for entry in entries:
        if isinstance(entry, Product):
            products.append(entry)
        elif entry in products_by_path:
            products += _split_acquisitions(products_by_path.pop(entry))
    return products


def find_product(path: PathLike) -> Product:
    """Return the whole acquisition whose `Product.path` is `path`, or the only product in a directory or archive."""
    path = os.fspath(path)
    archive_path, member = split_archive_path(path)
    directory, name = os.path.split(path)
    sibling_paths = []
    if member:
        sibling_paths = [f"{archive_path}/{image}" for image in _list_archive_images(archive_path)]
    elif os.path.isfile(path) and (parse_polarisation(name) or identify_measurement(os.path.abspath(path)) != Product):
        sibling_paths = [os.path.join(directory, sibling) for sibling in os.listdir(directory or ".")]
        sibling_paths = filter_image_files(sibling_paths) + list(filter(Alos2.CEOS_IMAGE_PATTERN.search, sibling_paths))
    if not member and parse_path_polarisation(directory):  # a directory for each polarisation
        spellings = (*POLARISATIONS, *map(str.lower, POLARISATIONS))
        sibling_paths += filter(os.path.isfile, (replace_path_polarisation(path, each) for each in spellings))
    for product in group_by_acquisition(sibling_paths):
        if product.path == path:
            return product
    if len(products := find_products(path)) > 1:
        raise ImageError(f"{path} contains {len(products)} acquisitions. Pass one of them, such as {products[0].path}.")
    return products[0]


def group_product_files(files: Sequence[str]) -> list[list[str]]:
    """Group relative paths, by their names alone, so that no acquisition has files in two groups.

    A group may hold several acquisitions or none: pass a local copy of it to `find_products`. A VRT is not grouped with
    its sources.
    """
    vendor_directories = {
        os.path.dirname(file) for file in files if re.search(r"(^|/)(imagery_[HV]{2}\.|IMG-[HV]{2}-ALOS)", file)
    }
    groups = defaultdict(list)
    for file in files:
        directory, name = os.path.split(file)
        if match := PRODUCT_ROOT_PATTERN.match(f"/{file}"):
            key = match[0].removesuffix(".SAFE")
        elif directory in vendor_directories:
            key = f"/{directory}"
        elif CopernicusBrowser.matches_path(file):
            key = CopernicusBrowser.get_acquisition_key(file)
        else:
            image_name = re.sub(r"(?i)(_rpc\.txt|(\.[a-z]\w{1,4})+)$", ".tif", name)
            stem = EarthEngineTiles.FILE_PATTERN.sub("", image_name).removesuffix(".tif")
            stem = re.sub(r"(?<=^s1\w-)(.*)-\d{3}(-cog)?$|_(GRD|SLC|ORT)(?![A-Z])", r"\1", stem)
            key = "/" + remove_polarisation(os.path.join(directory, stem)).rstrip("_-")
        groups[key].append(file)
    return list(groups.values())
