"""The TIFFs of the DSSDD dataset, whose four bands have neither names nor units."""

import re
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from sarprep.products.base import Product

if TYPE_CHECKING:
    from sarprep.raster.gdal_bands import GdalBand

# The elements of the 2×2 covariance matrix. Bands 2 and 3 are the two parts of its off-diagonal element.
BAND_NAMES = ("VH", "VH x VV", "VH x VV", "VV")


class Dssdd(Product):
    NAME = "DSSDD"
    FILE_PATTERN = re.compile(r"/originalTIF/(train|test)/[^/]+\.tif$")

    def open_file_bands(self, path: str, stack: ExitStack) -> "list[GdalBand]":
        bands = super().open_file_bands(path, stack)
        if len(bands) != len(BAND_NAMES) or bands[0].dtype != "float32" or any(band.name for band in bands):
            return bands
        return [
            replace(band, name=name, units_description="power") for band, name in zip(bands, BAND_NAMES, strict=True)
        ]
