"""Sentinel-1 images as processing services export them."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sarprep.products.base import Product
from sarprep.raster.base import PICTURE_SUFFIXES
from sarprep.raster.names import remove_polarisation
from sarprep.utils.errors import ImageError

if TYPE_CHECKING:
    from sarprep.raster.gdal_bands import GdalBand

POLARISED_TIFF = re.compile(r"_[HV]{2}(?![A-Za-z])[^/]*\.(?i:tiff?|vrt)$")


class Hyp3Rtc(Product):
    """ASF HyP3's radiometric terrain correction. Its name states the processing options."""

    NAME = "HyP3 RTC"
    FILE_PATTERN = re.compile(r"/S1[A-Z]_\w\w_\d{8}T\d{6}_\w{3}_RTC\d+_\w_[gsb](?P<scale>[pad])\w{4}_[0-9A-F]{4}[^/]*$")
    MEASUREMENT_PATTERN = POLARISED_TIFF
    HAS_FIXED_NAMES = IS_SENTINEL_1 = True

    def get_units(self, dataset: Any) -> str:
        match = self.FILE_PATTERN.search(os.path.abspath(self.path))
        units = {"p": "power", "a": "amplitude", "d": "db"}
        return units[match["scale"]] if match and dataset.dtypes[0] == "float32" else ""


class OperaRtc(Product):
    """One burst of NASA's OPERA RTC-S1: gamma0 power."""

    NAME = "OPERA RTC"
    FILE_PATTERN = re.compile(r"/OPERA_L2_RTC-S1[^/]*$")
    MEASUREMENT_PATTERN = POLARISED_TIFF
    TIME_PATTERN = re.compile(r"_(\d{8})T(\d{6})Z_[^/]*$")
    HAS_FIXED_NAMES = IS_SENTINEL_1 = True

    def get_units(self, dataset: Any) -> str:
        return "power" if dataset.dtypes[0] == "float32" else ""


class EarthEngineTiles(Product):
    """An Earth Engine export that was split into files named after their row and column offsets."""

    NAME = "Earth Engine"
    FILE_PATTERN = re.compile(r"-?\d{10}-\d{10}(?=\.(?i:tiff?)$)")

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        return super().get_acquisition_key(cls.FILE_PATTERN.sub("", path))


class CopernicusBrowser(Product):
    """The layers that Copernicus Browser or EO Browser downloads. A layer's range 0 to 1 fills its integer type."""

    NAME = "Copernicus Browser"
    FILE_PATTERN = re.compile(
        r"\d{4}-\d\d-\d\d[^/]*Sentinel-1[^/]*?[_ ]"
        r"(?P<layer>[HV]{2}[_ ](\(Raw\)|-[_ ][^/.(]*)|[A-Za-z]+[_ ]\(Raw\)|(RGB|SAR|Enhanced|Custom)[^/.(]*)"
        r"(?P<copy>\(\d+\)| \(\d+\))?\.\w+$"
    )
    TIME_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d)[-\d_: ]{1,9}\1[^/]*$")  # the time of day is only the query's
    HAS_FIXED_NAMES = IS_SENTINEL_1 = True

    @classmethod
    def _parse_name(cls, path: str) -> re.Match[str]:
        match = cls.FILE_PATTERN.search(path)
        assert match
        return match

    @classmethod
    def _get_layer_rank(cls, path: str) -> tuple[bool, int]:
        """Return a sort key that prefers the layer with the most dynamic range."""
        layer = cls._parse_name(path)["layer"]
        patterns = (r"[HV]{2}.\(Raw", "[HV]{2}.*decibel", "[HV]{2}.*linear", "[^(]*$", "")
        rank = next(rank for rank, pattern in enumerate(patterns) if re.match(pattern, layer))
        return path.lower().endswith(PICTURE_SUFFIXES), rank

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        match = cls._parse_name(path)
        return path[: match.start("layer")] + (match["copy"] or "").strip()

    @classmethod
    def select_files(cls, paths: Sequence[str]) -> list[str]:
        layer_name = remove_polarisation(min(paths, key=cls._get_layer_rank))
        return super().select_files([path for path in paths if remove_polarisation(path) == layer_name])

    def open_file_bands(self, path: str, stack: ExitStack) -> "list[GdalBand]":
        bands = super().open_file_bands(path, stack)
        if bands[0].dtype == "uint8":
            return bands
        band = replace(bands[0], mask=bands[-1] if len(bands) in (2, 4) else None)  # the last is dataMask
        match self._get_layer_rank(path)[1]:
            case 0 | 2:
                return [replace(band, units_description="power")]
            case 1:  # 1 + dB / 20, clipped to the type's range
                scale = 20 / 65535 if band.dtype == "uint16" else 20
                return [replace(band, units_description="db", scale=scale, offset=-20)]
        raise ImageError(f"{path} is a visualisation or a mask, not backscatter. Download the raw VV and VH layers.")
