"""Opening files with GDAL so that only complete, local files are read."""

import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning

from sarprep.raster.archives import get_file_size, read_file, require_regular_file, split_archive_path
from sarprep.raster.base import translate_read_errors
from sarprep.raster.names import is_utf8
from sarprep.raster.sidecars import find_sidecars, find_vrt_sources, is_vrt
from sarprep.utils.errors import ImageError

# These drivers read only files. Others, such as WMS and STACIT, take a file as the address of a server.
LOCAL_DRIVERS = (
    *("GTiff", "SNAP_TIFF", "PNG", "JPEG", "BMP", "WEBP", "GIF", "PNM", "JP2OpenJPEG", "NITF", "HFA", "PCIDSK"),
    *("ENVI", "EHdr", "ISCE", "ROI_PAC", "RST", "SAGA", "AAIGrid", "netCDF", "HDF5", "HDF5Image"),
    *("SAR_CEOS", "CEOS", "JAXAPALSAR", "COSAR", "ESAT", "AirSAR", "GFF"),
)
GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 256 << 20,  # GDAL's default is a fraction of the machine's memory
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # otherwise it lists the directory for each file opened
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
}
RGBA = (ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha)

_WARNING_FILTER_LOCK = threading.Lock()  # the warning filters are shared by all threads


@contextmanager
def _ignore_missing_georeference() -> Iterator[None]:
    """Suppress rasterio's warning when a dataset is opened. Most training images have no georeference."""
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        yield


def open_gdal_name(name: str, drivers: Sequence[str]) -> Any:
    """Return rasterio's dataset for a name in GDAL's syntax, such as a subdataset of an open dataset."""
    with _ignore_missing_georeference():
        return rasterio.io.DatasetReader(name, driver=list(drivers), sharing=False)


def find_rpb_sidecar(path: str) -> str | None:
    """Return the `.rpc` file of `path` if it is in RPB syntax, as Gaofen's are. GDAL fails on such a file."""
    stem = os.path.splitext(path)[0]
    candidates = (f"{stem}{suffix}" for suffix in (".rpc", ".RPC"))
    return next((name for name in candidates if get_file_size(name) and b"lineOffset" in read_file(name)), None)


def _compute_min_file_size(dataset: Any) -> int:
    """Return the bytes that a complete file has at least. GDAL reads the missing part of a raw file as zeros."""
    if dataset.driver == "ENVI":
        header = dataset.tags(ns="ENVI")
        if header.get("file_compression", "0") == "0":
            pixel_bytes = sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)
            return int(header.get("header_offset", 0)) + dataset.height * dataset.width * pixel_bytes
    if dataset.driver == "GTiff":
        block_height, block_width = dataset.block_shapes[0]
        block = f"{(dataset.width - 1) // block_width}_{(dataset.height - 1) // block_height}"
        items = (dataset.get_tag_item(f"BLOCK_{key}_{block}", "TIFF", dataset.count) for key in ("OFFSET", "SIZE"))
        return sum(int(item or 0) for item in items)
    return 0


def require_file_size(path: str, min_size: int) -> None:
    if (size := get_file_size(path) or 0) < min_size:
        raise ImageError(
            f"{path} is truncated: it has {size:,} bytes, and its header describes at least {min_size:,}. "
            "Download or export it again."
        )


def _validate_local_files(path: str) -> bool:
    """Raise `ImageError` unless `path` and all that it refers to are readable local files. Return True for a VRT."""
    for dependency in (path, *find_sidecars(path)):
        require_regular_file(dependency)
    sources = find_vrt_sources(path)
    for source_path, is_raw in sources.items():
        if not is_raw and not is_vrt(source_path):
            with open_local_dataset(source_path):
                pass
    return bool(sources)


@contextmanager
def open_local_dataset(path: str, drivers: Sequence[str] = LOCAL_DRIVERS) -> Iterator[Any]:
    """Yield rasterio's dataset for a local file or a member of a local zip archive."""
    name = os.path.abspath(path)
    if not is_utf8(name):
        raise ImageError(f"The path {name!a} is not UTF-8, which GDAL requires. Rename the file or its directory.")
    with rasterio.Env(**GDAL_OPTIONS):
        with translate_read_errors(path):
            if split_archive_path(path)[1]:
                name = f"/vsizip/{name}"
            elif _validate_local_files(path):
                drivers = ["VRT"]
            if find_rpb_sidecar(path):
                with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):  # hides every sidecar
                    dataset = open_gdal_name(name, drivers)
            else:
                dataset = open_gdal_name(name, drivers)
        with dataset:
            with translate_read_errors(path):
                require_file_size(path, _compute_min_file_size(dataset))
            yield dataset


def list_subdatasets(dataset: Any) -> list[str]:
    """Return GDAL's names for the pages or variables of the file that `dataset` reads."""
    names = [name for key, name in dataset.tags(ns="SUBDATASETS").items() if re.fullmatch(r"SUBDATASET_\d+_NAME", key)]
    return [name for name in names if dataset.name in name]  # a sidecar could name any other source


def create_memory_dataset(bands: np.ndarray) -> Any:
    """Return rasterio's dataset of (C, H, W) `bands`, tagged as a TIFF file of them would be."""
    count, height, width = bands.shape
    with _ignore_missing_georeference():
        dataset = rasterio.open("array", "w+", "MEM", width, height, count, dtype=bands.dtype)
    dataset.write(bands)
    if bands.dtype == np.uint8 and count in (3, 4):
        dataset.colorinterp = RGBA[:count]
    return dataset
