"""NetCDF files with a variable for each polarisation, as openEO, xarray and SNAP write them."""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep.products.base import Product, ProductContents
from sarprep.products.metadata import parse_utc_time
from sarprep.raster.base import translate_read_errors
from sarprep.raster.names import parse_polarisation
from sarprep.utils.errors import ImageError

if TYPE_CHECKING:
    from sarprep.raster.gdal_bands import GdalBand

TIME_UNITS_PATTERN = re.compile(r"(?i)\s*(day|hour|minute|second|millisecond|microsecond|nanosecond)s? since (.*)")
UNIT_SECONDS: dict[str, float] = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
UNIT_SECONDS |= {"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9}


def _read_band_time(band: "GdalBand") -> datetime | None:
    """Return the band's coordinate on a CF time dimension, if it has one."""
    dataset, number = band.tiles[0].dataset, band.tiles[0].number
    for key, value in dataset.tags(number).items():
        units = key.startswith("NETCDF_DIM_") and dataset.get_tag_item(f"{key.removeprefix('NETCDF_DIM_')}#units")
        if match := TIME_UNITS_PATTERN.match(units or ""):
            # CF allows fields without a leading zero, such as 1990-1-1 0:0:0.
            epoch = parse_utc_time(re.sub(r"(?<![\d.])\d(?!\d)", r"0\g<0>", match[2].removesuffix("UTC")))
            return epoch and epoch + timedelta(seconds=float(value) * UNIT_SECONDS[match[1].lower()])
    return None


def _list_times(bands: "list[GdalBand]") -> list[datetime]:
    return sorted(set(filter(None, map(_read_band_time, bands))))


@dataclass(frozen=True)
class NetCdf(Product):
    """One time step. Where a file has several, `path` is FILE.nc#N, with N from 1 in order of time."""

    NAME = "NetCDF"
    FILE_PATTERN = re.compile(r"(?i)\.nc4?$")

    time_index: int | None = None

    @property
    def path(self) -> str:
        return self.measurement_paths[0] + ("" if self.time_index is None else f"#{self.time_index + 1}")

    def open_file_bands(self, path: str, stack: ExitStack) -> "list[GdalBand]":
        from sarprep.raster.gdal_bands import list_bands
        from sarprep.raster.gdal_io import list_subdatasets, open_gdal_name, open_local_dataset, require_file_size

        root: Any = stack.enter_context(open_local_dataset(path, ["netCDF"]))
        variables = [stack.enter_context(open_gdal_name(name, ["netCDF"])) for name in list_subdatasets(root)]
        bands = [band for variable in variables or [root] for band in list_bands(variable, path)]
        if not bands:
            raise ImageError(f"{path} has no raster variables. Remove it.")
        with open(path, "rb") as file:
            if file.read(3) == b"CDF":  # the classic format is uncompressed, and reads zeros past its end
                require_file_size(path, sum(math.prod(band.shape) * np.dtype(band.dtype).itemsize for band in bands))
        shape = max(bands, key=lambda band: (bool(parse_polarisation(band.name)), math.prod(band.shape))).shape
        return [band for band in bands if band.shape == shape]

    def split_acquisitions(self) -> list[Product]:
        with ExitStack() as stack, translate_read_errors(self.path):
            time_count = len(_list_times(self.open_file_bands(self.measurement_paths[0], stack)))
        return [replace(self, time_index=index) for index in range(time_count)] if time_count > 1 else [self]

    def open_contents(self, stack: ExitStack) -> ProductContents:
        bands, dataset, metadata = super().open_contents(stack)
        with translate_read_errors(self.path):
            if not (times := _list_times(bands)):
                return ProductContents(bands, dataset, metadata)
            start_time = times[self.time_index or 0]
            bands = [band for band in bands if _read_band_time(band) in (start_time, None)]
        # openEO labels each acquisition with its day.
        metadata = metadata._replace(start_time=start_time, has_time_of_day=start_time.time() != time())
        return ProductContents(bands, dataset, metadata)
