"""The scene attributes that AIS matching and fixed-structure detection depend on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sarprep.geo.geodesy import ELLIPSOID
from sarprep.geo.orbit import ViewingGeometry

MAX_PASS_GAP = np.timedelta64(10, "m")  # scenes this close in time are bursts, slices or copies of one pass


@dataclass(frozen=True)
class SearchedScene:
    name: str
    time: np.datetime64 | None  # UTC
    footprint: Any  # the searched area, as a shapely geometry in longitude and latitude, or None
    viewing_geometry: ViewingGeometry | None = None


def group_into_passes(scene_times: Sequence[np.datetime64 | str | None]) -> tuple[np.ndarray, np.ndarray]:
    """Return each scene's pass index, and each pass's time. A scene without a time is a separate pass, at NaT."""
    times = np.array(scene_times, "datetime64[us]").astype("datetime64[s]")
    order = times.argsort()
    starts_pass = ~(np.diff(times[order], prepend=np.datetime64("NaT", "s")) <= MAX_PASS_GAP)
    pass_indices = np.empty(len(times), int)
    pass_indices[order] = starts_pass.cumsum() - 1
    return pass_indices, times[order][starts_pass]


def convert_ecef_to_lonlat(points: np.ndarray) -> np.ndarray:
    """Return the (n, 2) longitude and latitude of (n, 3) `points` on or near the ellipsoid."""
    x, y, z = points.T
    return np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, (1 - ELLIPSOID.es) * np.hypot(x, y))]))


def get_float_column(table: pa.Table, name: str) -> np.ndarray:
    """Return a column as float64, with NaN for nulls, or all NaN if `table` lacks it."""
    return table[name].cast(pa.float64()).to_numpy() if name in table.column_names else np.full(len(table), np.nan)


def get_lonlat(detections: pa.Table) -> np.ndarray:
    return np.column_stack([get_float_column(detections, name) for name in ("longitude", "latitude")])
