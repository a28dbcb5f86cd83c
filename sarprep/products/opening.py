"""Opening a product, an image file or an array."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from sarprep.products.base import Product, UnreadableProduct
from sarprep.products.discovery import find_product
from sarprep.products.metadata import ProductMetadata
from sarprep.products.open_product import OpenProduct
from sarprep.products.registry import identify_measurement
from sarprep.raster.archives import require_regular_file, split_archive_path, verify_checksums
from sarprep.raster.base import IMAGE_SUFFIXES, ArrayRaster, Raster, translate_read_errors, validate_size
from sarprep.raster.pillow import open_pillow_raster
from sarprep.raster.radiometry import GreyRule
from sarprep.raster.sidecars import find_georeference_sidecars, find_sidecars
from sarprep.utils.errors import ImageError, UserError

if TYPE_CHECKING:
    from sarprep.geo.projection import PolygonSource

Source = Product | str | os.PathLike[str] | np.ndarray
DEFAULT_RULE = GreyRule()
ARRAY_NAME = "the array"


def _convert_array(array: np.ndarray) -> np.ndarray:
    """Return `array` as a file would store it: (C, H, W), in one of GDAL's types, with NaN or 0 for no-data."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uifc":
        raise ImageError(
            f"An array must be numeric, of shape (H, W), (C, H, W) or (H, W, C), but this one is {array.dtype} of "
            f"shape {array.shape}."
        )
    values = np.asarray(np.ma.filled(array, np.nan if array.dtype.kind == "f" else 0))
    if values.ndim == 2:
        values = values[None]
    elif values.shape[2] < values.shape[0]:
        values = values.transpose(2, 0, 1)
    validate_size("The array", *values.shape[1:])
    if values.dtype.kind == "f":
        return values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False)
    return values.astype(np.complex64 if values.dtype.kind == "c" else values.dtype.newbyteorder("="), copy=False)


def _open_array(array: np.ndarray, rule: GreyRule, units: str | None, stack: ExitStack) -> OpenProduct:
    values = _convert_array(array)
    opened = OpenProduct(Product((ARRAY_NAME,)), None, ProductMetadata(), values.shape[1:])
    if len(values) == 1 and values.dtype == np.uint8:
        opened.raster = ArrayRaster(values)
        opened.raster.is_band_applied = rule.band == 1
        return opened
    from sarprep.raster.gdal import GdalRaster
    from sarprep.raster.gdal_bands import list_bands
    from sarprep.raster.gdal_io import create_memory_dataset

    bands = list_bands(stack.enter_context(create_memory_dataset(values)), ARRAY_NAME)
    opened.raster = GdalRaster(ARRAY_NAME, bands, rule, units)
    return opened


def _open_picture(product: Product, rule: GreyRule, stack: ExitStack) -> OpenProduct | None:
    """Open a product that is one 8-bit JPEG, PNG or BMP file. Return None for any other."""
    path = product.measurement_paths[0]
    if len(product.measurement_paths) > 1 or isinstance(product, UnreadableProduct) or split_archive_path(path)[1]:
        return None
    require_regular_file(path)
    with translate_read_errors(path):
        raster = open_pillow_raster(stack.enter_context(open(path, "rb")), path, rule)  # noqa: SIM115
    if raster is None:
        return None
    dataset = None
    if find_georeference_sidecars(path):
        from sarprep.raster.gdal_io import open_local_dataset

        dataset, raster.sidecar_paths = stack.enter_context(open_local_dataset(path)), find_sidecars(path)
    opened = OpenProduct(product, dataset, product.read_metadata(dataset), (raster.height, raster.width))
    opened.raster = raster
    return opened


def _open_with_gdal(
    product: Product, rule: GreyRule, units: str | None, area: "PolygonSource | None", stack: ExitStack
) -> OpenProduct:
    from sarprep.raster.gdal import GdalRaster, get_mosaic_shape

    members_by_archive = defaultdict(list)
    for archive_path, member in map(split_archive_path, product.measurement_paths):
        if member:
            members_by_archive[archive_path].append(member)
    for archive_path, members in members_by_archive.items():
        verify_checksums(archive_path, members)

    bands, dataset, metadata = product.open_contents(stack)
    shape, first_tile = get_mosaic_shape(bands), bands[0].tiles[0].window
    validate_size(product.path, *shape)
    opened = OpenProduct(product, dataset, metadata, shape, (first_tile.left, first_tile.top))
    sample_window = None
    if area and opened.georeference:
        from sarprep.geo.projection import LocalProjection

        sample_window = LocalProjection(opened.georeference, *shape).compute_area_window(area)
    opened.raster = GdalRaster(product.path, bands, rule, units, sample_window)
    opened.raster.sidecar_paths = [path for path in product.list_files() if path != product.path]
    return opened


def _resolve_product(source: Product | str | os.PathLike[str]) -> Product:
    if isinstance(source, Product):
        return source
    path = os.fspath(source)
    if path.lower().endswith(IMAGE_SUFFIXES) and not os.path.isdir(path):
        return (identify_measurement(os.path.abspath(path)) or Product)((path,))
    return find_product(path)


@contextmanager
def open_product(
    source: Source, rule: GreyRule = DEFAULT_RULE, units: str | None = None, area: "PolygonSource | None" = None
) -> Iterator[OpenProduct]:
    """Open a product for reading.

    Args:
        source: A `Product`; the path of one, or of an image file, which is then read alone; or an array of shape
            (H, W), (C, H, W) or (H, W, C), which gives what a TIFF of it gives. Masked values are no-data.
        rule: How measurements become grey levels, and which band is read.
        units: The units of a source that does not state them. They take precedence over `rule.units`.
        area: An area of interest. Bands, units and the median level are then determined from its window alone.

    Raises:
        ImageError: If a file is missing, incomplete or beyond the limits, or its bands or units are ambiguous.
    """
    with ExitStack() as stack:
        if isinstance(source, np.ndarray):
            yield _open_array(source, rule, units, stack)
        else:
            product = _resolve_product(source)
            yield _open_picture(product, rule, stack) or _open_with_gdal(product, rule, units, area, stack)


@contextmanager
def open_raster(source: Source, rule: GreyRule = DEFAULT_RULE, units: str | None = None) -> Iterator[Raster]:
    """Yield only the raster of `open_product`."""
    with open_product(source, rule, units) as product:
        yield product.raster


def require_applicable_options(sources: Iterable[Source], band: int | str | None, units: str | None) -> None:
    """Raise `UserError` if `--band` or `--units`, as `apply_band_and_units` returns them, applies to no source.

    In a mixed batch, an option may be meant for only some files, so the sources are opened until one accepts it.
    """
    errors: dict[str, str] = {}
    pending_options = {option for option, value in (("band", band), ("units", units)) if value}
    for source in sources:
        if not pending_options:
            return
        try:
            with open_product(source, GreyRule(band=band), units) as product:
                name, raster = product.path, product.raster
        except ImageError:  # searching it reports the error
            continue
        if raster.is_band_applied:
            pending_options.discard("band")
        if (raster.units or "amplitude") == units:
            pending_options.discard("units")
        errors.setdefault("band", f"--band {band} applies to no input: {name} has only {raster.band_names[0]}")
        stated_units = f"{raster.units}, by its metadata or values" if raster.units else "8-bit grey levels"
        errors.setdefault("units", f"--units {units} applies to no input: {name} holds {stated_units}")
    for option in sorted(pending_options & errors.keys()):
        raise UserError(f"{errors[option]}. Omit --{option}.")
