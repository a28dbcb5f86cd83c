"""Selecting the measurements among files, and grouping them by acquisition. No image is opened."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from sarprep.products.base import Product
from sarprep.products.registry import identify_measurement
from sarprep.products.services import EarthEngineTiles
from sarprep.raster.base import IMAGE_SUFFIXES, PICTURE_SUFFIXES, RAW_SUFFIXES
from sarprep.raster.names import get_polarisation_rank, parse_path_polarisation, remove_polarisation, split_words

ANCILLARY_FILE_WORDS = {
    *("browse", "preview", "previews", "quicklook", "ql", "qlk", "thumb", "thumbnail", "thumbnails", "thm"),
    *("logo", "icons", "mask", "masks", "landmask", "datamask", "layover", "angle", "incidence"),
    *("dem", "elevation", "bathymetry", "owi", "auxraster", "tie"),
}
QUICK_LOOK_PATTERN = re.compile(r"(?i)quick[-_ ]?look")
CONTAINER_PATTERN = re.compile(r"(?i)\.(zip|SAFE|data)/.*")


def filter_image_files(files: Sequence[str]) -> list[str]:
    """Return the files that have an image suffix, and the data files of ENVI headers."""
    header_stems = {file[:-4] for file in files if file.endswith((".hdr", ".HDR"))}

    def has_header(file: str) -> bool:
        stem, suffix = os.path.splitext(file)
        return file in header_stems or (stem in header_stems and suffix.lower() in RAW_SUFFIXES)

    return [file for file in files if file.lower().endswith(IMAGE_SUFFIXES) or (header_stems and has_header(file))]


def drop_ancillary_images(root: str, images: Sequence[str], drop_renderings: bool = True) -> list[str]:
    """Return `images` without previews, masks and angles. If only their names make all ancillary, all are kept.

    Args:
        root: The directory that `images` are relative to.
        images: Image files.
        drop_renderings: Also drop a JPEG or PNG that has the name of a measurement or of a product.
    """
    root = os.path.abspath(root)
    product_types = {image: identify_measurement(os.path.join(root, image)) for image in images}
    measurements = {image: product_type for image, product_type in product_types.items() if product_type}
    raster_stems = set()
    for image in measurements if drop_renderings else ():
        if not image.lower().endswith(PICTURE_SUFFIXES):
            stem = os.path.splitext(image)[0]
            raster_stems |= {stem, remove_polarisation(stem).rstrip("_-"), CONTAINER_PATTERN.sub("", image)}

    def is_ancillary(image: str) -> bool:
        is_rendering = image.lower().endswith(PICTURE_SUFFIXES) and os.path.splitext(image)[0] in raster_stems
        return is_rendering or bool(split_words(image) & ANCILLARY_FILE_WORDS or QUICK_LOOK_PATTERN.search(image))

    kept_images = [image for image, kind in measurements.items() if kind.HAS_FIXED_NAMES or not is_ancillary(image)]
    return kept_images or list(measurements)


def group_by_acquisition(paths: Sequence[str], band: int | str | None = None) -> list[Product]:
    """Return a product for each acquisition among the measurements at `paths`, in their order.

    If `band` is a polarisation that has its own file, the other polarisations' files are left out.
    """
    groups: dict[tuple[type[Product], str], dict[str, str]] = defaultdict(dict)
    for path in paths:
        absolute_path = os.path.abspath(path)
        product_type = identify_measurement(absolute_path) or Product
        groups[product_type, product_type.get_acquisition_key(absolute_path)].setdefault(absolute_path, path)
    products = []
    for (product_type, _), group in groups.items():
        files = list(group)
        if len(files) > 1:
            polarisations = {file: parse_path_polarisation(file) for file in files}
            files.sort(key=lambda file: (get_polarisation_rank(polarisations[file]), file))
            files = product_type.select_files([file for file in files if band and polarisations[file] == band] or files)
        products.append(product_type(tuple(group[file] for file in files)))
    return products


def select_measurements(root: str, images: Sequence[str], band: int | str | None = None) -> list[str]:
    """Return, sorted, one file of each acquisition: no preview, mask or second polarisation.

    Args:
        root: The directory that `images` are relative to.
        images: Its image files.
        band: The polarisation to prefer, if it is one. Otherwise the co-polarised file is selected.
    """
    images_by_path = {os.path.join(root, image): image for image in drop_ancillary_images(root, images)}
    selected_paths = []
    for product in group_by_acquisition(list(images_by_path), band):
        if isinstance(product, EarthEngineTiles):  # in a dataset, each tile has its own labels
            polarisation, paths = parse_path_polarisation(product.path), product.measurement_paths
            selected_paths += [path for path in paths if parse_path_polarisation(path) == polarisation]
        else:
            selected_paths.append(product.path)
    return sorted(images_by_path[path] for path in selected_paths)
