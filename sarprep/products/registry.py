"""The product types, and which of them a file belongs to."""

from sarprep.products.base import Product
from sarprep.products.dssdd import Dssdd
from sarprep.products.netcdf import NetCdf
from sarprep.products.sentinel1 import Sentinel1Safe
from sarprep.products.services import CopernicusBrowser, EarthEngineTiles, Hyp3Rtc, OperaRtc
from sarprep.products.snap import BeamDimap
from sarprep.products.vendors import Alos2, Gaofen3, Iceye, Radarsat2, Rcm

# In order of precedence. `Product` matches every path.
PRODUCT_TYPES: tuple[type[Product], ...] = (
    *(BeamDimap, NetCdf, Sentinel1Safe, Hyp3Rtc, OperaRtc, CopernicusBrowser, EarthEngineTiles),
    *(Rcm, Radarsat2, Iceye, Alos2, Gaofen3, Dssdd, Product),
)


def identify_measurement(absolute_path: str) -> type[Product] | None:
    """Return the product type that has this file as a measurement, or None if the file is an ancillary image."""
    product_type = next(product_type for product_type in PRODUCT_TYPES if product_type.matches_path(absolute_path))
    return product_type if product_type.MEASUREMENT_PATTERN.search(absolute_path) else None
