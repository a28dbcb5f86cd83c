"""An open product: its raster, with its georeference, times and viewing geometry."""

from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep.products.base import Product, SentinelAnnotation
from sarprep.products.calibration import Calibration
from sarprep.products.metadata import ProductMetadata
from sarprep.raster.base import Raster, translate_read_errors
from sarprep.utils.errors import ImageError

if TYPE_CHECKING:  # these import rasterio and pyproj, which a JPEG does not need
    from sarprep.geo.georeference import Georeference
    from sarprep.geo.orbit import ViewingGeometry

MIN_PIXEL_SIZE_M, MAX_PIXEL_SIZE_M = 0.02, 5000
MAX_SCENE_SIDE_M = 1_500_000
JACOBIAN_STEP_PIXELS = 32


class OpenProduct:
    """What `open_product` yields. Its properties are read on first use, which must be while it is open.

    Attributes:
        raster: The backscatter bands.
        product_type: The name of the product type, or "image".
        start_time: The start of the acquisition in UTC, if it is known.
        has_time_of_day: False if `start_time` is only a date, or is unknown.
    """

    raster: Raster

    def __init__(
        self,
        product: Product,
        dataset: Any,
        metadata: ProductMetadata,
        shape: tuple[int, ...],
        origin: tuple[int, int] = (0, 0),
    ) -> None:
        """`dataset` is rasterio's, or None. `origin` is the column and row of its first pixel in the raster."""
        self._product, self._dataset, self._metadata, self._origin = product, dataset, metadata, origin
        self._height, self._width = shape
        self.path, self.product_type = product.path, product.NAME
        self.start_time, self.is_sentinel_1 = metadata.start_time, metadata.is_sentinel_1
        self.has_time_of_day = metadata.has_time_of_day and self.start_time is not None

    @cached_property
    def _annotation(self) -> SentinelAnnotation | None:
        return self._product.read_annotation()

    @cached_property
    def _stated_georeference(self) -> "tuple[Georeference, np.ndarray] | None":
        """The georeference and its pixel size, before they are checked against the limits."""
        if self._dataset is None:
            return None
        from sarprep.geo.georeference import Georeference

        orbit = self._annotation.viewing_geometry if self._annotation else None
        with translate_read_errors(self.path):
            georeference = Georeference.from_dataset(self._dataset, self._metadata.tie_points, orbit, self._origin)
            return (georeference, georeference.compute_pixel_size(self._height, self._width)) if georeference else None

    @cached_property
    def _georeference_error(self) -> str | None:
        if self._stated_georeference is None:
            return None
        georeference, size_m = self._stated_georeference
        description = f"The georeference of {self.path} gives pixels of {size_m[0]:.3g} × {size_m[1]:.3g} m"
        if not ((size_m >= MIN_PIXEL_SIZE_M) & (size_m <= MAX_PIXEL_SIZE_M)).all():
            return (
                f"{description}, and the limits are {MIN_PIXEL_SIZE_M} to {MAX_PIXEL_SIZE_M:,} m. Correct its "
                "geotransform or CRS: a common cause is degrees under a projected CRS, or the reverse."
            )
        if georeference.transform and not np.linalg.det(np.reshape(georeference.transform, (2, 3))[:, :2]):
            return f"The geotransform of {self.path} is singular, and gives pixels with no area. Correct it."
        if (side_m := (size_m * (self._width, self._height)).max()) > MAX_SCENE_SIDE_M:
            return (
                f"{description}, so it spans {side_m / 1000:,.0f} km, and the limit is {MAX_SCENE_SIDE_M // 1000:,} "
                "km. Correct its geotransform or CRS, or split it into tiles."
            )
        return None

    @property
    def georeference(self) -> "Georeference | None":
        """None if the product has none, or one beyond the limits."""
        return self._stated_georeference[0] if self._stated_georeference and not self._georeference_error else None

    @property
    def pixel_size(self) -> np.ndarray | None:
        """The width and height in metres of the central pixel."""
        return self._stated_georeference[1] if self._stated_georeference and self.georeference else None

    @property
    def transform(self) -> tuple[float, ...] | None:
        """The six coefficients of the affine transform from pixels to `crs`, in rasterio's order."""
        return self.georeference.transform if self.georeference else None

    @property
    def crs(self) -> str | None:
        """The coordinate reference system of `transform`."""
        return self.georeference.crs if self.georeference and self.transform else None

    @cached_property
    def viewing_geometry(self) -> "ViewingGeometry | None":
        """The annotated orbit or, for any other Sentinel-1 image with a time of day, the nominal one."""
        if self._annotation:
            return self._annotation.viewing_geometry
        if self.is_sentinel_1 and self.start_time and self.has_time_of_day:
            return self._create_nominal_geometry(self.start_time)
        return None

    def _create_nominal_geometry(self, time: datetime) -> "ViewingGeometry":
        from sarprep.geo.orbit import IW_SWATHS, ViewingGeometry

        return ViewingGeometry(time.replace(tzinfo=None), swaths=IW_SWATHS if self._metadata.mode in ("IW", "") else ())

    @cached_property
    def calibration(self) -> dict[str, Calibration]:
        """The calibration and noise tables of each band that has them."""
        return self._product.read_calibration()

    def validate_for_search(self) -> None:
        """Raise `ImageError` if detections in this product would be duplicated or misplaced. A cache can use it."""
        if self._metadata.has_bursts:
            raise ImageError(
                f"{self.path} is a burst SLC, whose bursts overlap, so ships would be duplicated and misplaced. "
                "Download the GRD product of this acquisition, or run TOPSAR-Deburst in SNAP."
            )
        if self._georeference_error:
            raise ImageError(self._georeference_error)

    def compute_times(self, pixels: np.ndarray) -> np.ndarray | None:
        """Return the (n,) datetime64 in UTC of the line of each of (n, 2) `pixels`, or else `start_time`."""
        if self._annotation:
            microseconds = np.rint((pixels[:, 1].astype(float) - 0.5) * self._annotation.line_interval_s * 1e6)
            first_line_time = np.datetime64(self._annotation.viewing_geometry.reference_time, "us")
            return first_line_time + microseconds.astype("timedelta64[us]")
        if self.start_time is None:
            return None
        return np.full(len(pixels), np.datetime64(self.start_time.replace(tzinfo=None), "us"))

    def compute_ambiguity_offsets(self, pixels: np.ndarray) -> np.ndarray | None:
        """Return (n, k, 2) hypotheses, in pixels, of the offset between a source and its first azimuth ambiguity.

        The offset applies in both directions. Return None if the track or the pulse repetition frequency is unknown.
        """
        if (georeference := self.georeference) is None:
            return None
        from sarprep.geo.geodesy import compute_offsets_m

        geometry = self.viewing_geometry
        if geometry is None and self.is_sentinel_1 and georeference.is_radar_geometry:
            geometry = self._create_nominal_geometry(datetime.min)  # only the offsets' lengths are used
        if geometry is None or not geometry.swaths:
            return None
        stencil = JACOBIAN_STEP_PIXELS * np.array([[0, 0], [1, 0], [0, 1]])
        lonlat = georeference.to_lonlat((pixels[:, None] + stencil).reshape(-1, 2)).reshape(-1, 3, 2)
        pixel_axes_m = compute_offsets_m(lonlat[:, :1], lonlat[:, 1:]) / JACOBIAN_STEP_PIXELS
        offsets_m = geometry.compute_ambiguity_offsets_m(lonlat[:, 0])
        if georeference.is_radar_geometry:  # each column runs along the track
            row_counts = np.linalg.norm(offsets_m, axis=2) / np.linalg.norm(pixel_axes_m[:, 1:], axis=2)
            return row_counts[..., None] * (0, 1)
        return offsets_m @ np.linalg.inv(pixel_axes_m)
