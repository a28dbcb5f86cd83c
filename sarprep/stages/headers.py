"""The header and content digest of each source image, and what follows from them: the grey rule and the bands."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple

import pyarrow as pa

from sarprep.datasets.records import Dataset, ImageEntry
from sarprep.products.base import Product
from sarprep.products.opening import open_product
from sarprep.raster.radiometry import POLARISATIONS, GreyRule, fit_reference_db
from sarprep.raster.sidecars import find_sidecars
from sarprep.store.manifest import Source
from sarprep.store.tables import iterate_rows
from sarprep.utils.executor import Executor, iterate_until_cancelled
from sarprep.utils.hashing import hash_files

MAX_TASK_COUNT = 64


class ImageHeader(NamedTuple):
    """A row of the table "files"."""

    file: str
    stamp: str  # changes whenever the header may have; empty if it must always be read
    digest: str
    height: int
    width: int
    dtype: str
    units: str | None
    level_db: float | None
    has_exif_rotation: bool
    conversion_key: str
    band_names: list[str]
    crs: str | None
    transform: list[float] | None
    pixel_width_m: float | None
    pixel_height_m: float | None
    time: datetime | None


def get_image_source(root: str, entry: ImageEntry) -> Product | str:
    """Return what `open_product` needs to open `entry`."""
    return entry.product or os.path.join(root, entry.file)


def _read_header(file: str, image_source: Product | str, stamp: str, source: Source) -> ImageHeader:
    with open_product(image_source, GreyRule(band=source.band), source.units) as product:
        raster = product.raster
        # The path of an archive's member is not a file; the archive is then among the sidecars.
        content_paths = filter(os.path.isfile, [product.path, *raster.sidecar_paths])
        pixel_width, pixel_height = (None, None) if product.pixel_size is None else product.pixel_size.tolist()
        return ImageHeader(
            file=file,
            stamp="" if raster.sidecar_paths else stamp,  # a stamp covers only one file
            digest=hash_files(*content_paths),
            height=raster.height,
            width=raster.width,
            dtype=raster.dtype,
            units=raster.units,
            level_db=raster.level_db,
            has_exif_rotation=raster.has_exif_rotation,
            conversion_key=raster.conversion_key,
            band_names=list(raster.band_names),
            crs=product.crs,
            transform=None if product.transform is None else list(product.transform),
            pixel_width_m=pixel_width,
            pixel_height_m=pixel_height,
            time=product.start_time,
        )


def _read_header_batch(batch: list[tuple[str, Product | str, str]], source: Source) -> list[ImageHeader]:
    return [_read_header(*arguments, source) for arguments in iterate_until_cancelled(batch)]


def _list_lowercase_paths(directory: str) -> set[str]:
    return {os.path.join(directory, name).lower() for name in os.listdir(directory or ".")}


def _compute_stamp(image_source: Product | str, source: Source, list_paths: Callable[[str], set[str]]) -> str:
    if source.folder is None or isinstance(image_source, Product):
        return ""  # the demo dataset is generated for every build, and a product may gain files
    try:
        status, sibling_paths = os.stat(image_source), list_paths(os.path.dirname(image_source))
    except OSError:
        return ""  # opening the file reports the error
    if find_sidecars(image_source, lambda path: path.lower() in sibling_paths):
        return ""  # a stamp covers only one file
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {source.units} {source.band}"


def read_headers(
    dataset: Dataset, source: Source, previous_table: pa.Table | None, executor: Executor
) -> dict[str, ImageHeader]:
    """Return each image's header by file, opening only the files that changed since `previous_table` was written."""
    previous_rows = iterate_rows(previous_table, *ImageHeader._fields) if previous_table else ()
    headers = {header.file: header for header in map(ImageHeader._make, previous_rows) if header.stamp}
    changed, list_paths = [], cache(_list_lowercase_paths)  # far faster than a system call for each possible sidecar
    for entry in dataset.entries:
        stamp = _compute_stamp(image_source := get_image_source(dataset.root, entry), source, list_paths)
        if entry.file not in headers or headers[entry.file].stamp != stamp:
            changed.append((entry.file, image_source, stamp))
    batches = [changed[start::MAX_TASK_COUNT] for start in range(min(MAX_TASK_COUNT, len(changed)))]
    tasks = [(len(batch), partial(_read_header_batch, batch, source)) for batch in batches]
    headers |= {header.file: header for batch in executor.run_tasks("headers", tasks) for header in batch}
    return {entry.file: headers[entry.file] for entry in dataset.entries}


def fit_grey_rule(dataset: Dataset, headers: dict[str, ImageHeader], source: Source) -> GreyRule:
    training_headers = [headers[entry.file] for entry in dataset.entries if entry.split == "train"]
    levels_db = [header.level_db for header in training_headers if header.level_db is not None]
    if not levels_db:
        return GreyRule(band=source.band)
    dtype_counts = Counter(header.dtype for header in training_headers if header.level_db is not None)
    dtype = dtype_counts.most_common(1)[0][0]
    return GreyRule(reference_db=fit_reference_db(levels_db), units=source.units, dtype=dtype, band=source.band)


def find_common_bands(headers: Iterable[ImageHeader]) -> list[str]:
    """Return the polarisations that every image has, if there are at least two."""
    common = set(POLARISATIONS).intersection(*(header.band_names for header in headers))
    return [name for name in POLARISATIONS if name in common] if len(common) > 1 else []
