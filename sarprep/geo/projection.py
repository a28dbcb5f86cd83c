"""A local map projection in metres, centred on one scene, in which its land and area of interest are drawn."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import shapely

from sarprep.geo.geodesy import (
    WGS84,
    apply_offsets_m,
    compute_offsets_m,
    is_geographic,
    reproject_points,
    wrap_longitudes,
)
from sarprep.geo.georeference import Georeference
from sarprep.geometry.windows import Window

MAX_NODE_COUNT = 33  # along each side of the grid from which positions are interpolated
NODE_SPACING_PIXELS = 256
AREA_GRID_SIDE = 1000
AREA_MARGIN_PIXELS = 64
EDGE_POINT_COUNT = 17
BOUNDS_PADDING = 0.01  # covers the curvature between edge points
EDGE_SEGMENT_COUNT = 200  # into which an edge across the bounds is split before it is reprojected

Bounds = tuple[float, float, float, float]  # west, south, east, north


class PolygonLayer(NamedTuple):
    """Polygons in drawing order. One that is not `filled` is a hole in those before it."""

    polygons: np.ndarray
    filled: np.ndarray
    crs: str | None  # None for the metres of a `LocalProjection`


# Returns at least the polygons within a margin, in metres, of the projection's scene.
PolygonSource = Callable[["LocalProjection", float], PolygonLayer]


class LocalProjection:
    """Azimuthal equidistant about the scene's centre, so distances are true to 0.01% across a Sentinel-1 swath."""

    def __init__(self, georeference: Georeference, height: int, width: int) -> None:
        self.georeference, self.height, self.width = georeference, height, width
        self._node_count = min(math.ceil(max(height, width) / NODE_SPACING_PIXELS / 2) * 2 + 1, MAX_NODE_COUNT)
        if georeference.transform is None:
            self._node_count = max(self._node_count, MAX_NODE_COUNT // 4 + 1)
        steps = np.linspace(0, 1, self._node_count)
        lonlat = georeference.to_lonlat(np.stack(np.meshgrid(steps * width, steps * height), axis=2).reshape(-1, 2))
        self._origin = lonlat[len(lonlat) // 2]
        self.longitude, self.latitude = self._origin.tolist()
        self._nodes = self.project_lonlat(lonlat).reshape(self._node_count, self._node_count, 2)

    def project_lonlat(self, lonlat: np.ndarray) -> np.ndarray:
        """Return the (n, 2) metres east and north of the centre."""
        return compute_offsets_m(self._origin, lonlat)

    def unproject_points(self, points: np.ndarray) -> np.ndarray:
        """Return the (n, 2) longitude and latitude of (n, 2) metres east and north of the centre."""
        return apply_offsets_m(self._origin, points)

    def project_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (n, 2) metres east and north of the centre, of (n, 2) columns and rows."""
        return self.project_lonlat(self.georeference.to_lonlat(pixels))

    def _compute_node_weights(self, fractions: np.ndarray) -> np.ndarray:
        distances = np.abs(fractions.clip(0, 1)[:, None] * (self._node_count - 1) - np.arange(self._node_count))
        return (1 - distances).clip(0).astype(np.float32)

    def interpolate_grid(self, columns: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return metres east and metres north, each of shape (len(rows), len(columns))."""
        row_weights, column_weights = map(self._compute_node_weights, (rows / self.height, columns / self.width))
        east, north = (row_weights @ self._nodes[..., axis].astype(np.float32) @ column_weights.T for axis in (0, 1))
        return east, north

    def get_extent(self, margin_m: float) -> Bounds:
        """Return the bounds in metres of the scene, enlarged by `margin_m`."""
        west, south = self._nodes.min(axis=(0, 1)) - margin_m
        east, north = self._nodes.max(axis=(0, 1)) + margin_m
        return west, south, east, north

    def transform_bounds(self, crs: str, margin_m: float) -> list[Bounds]:
        """Return rectangles in `crs` that contain the extent. A geographic one is repeated at ±360°."""
        west, south, east, north = self.get_extent(margin_m)
        corners = np.array([[west, south], [east, south], [east, north], [west, north]])
        edges = np.linspace(corners, np.roll(corners, 1, axis=0), EDGE_POINT_COUNT).reshape(-1, 2)
        points = reproject_points(self.unproject_points(edges), WGS84, crs)
        points = points[np.isfinite(points).all(axis=1)]
        if not len(points):
            return []
        if is_geographic(crs):
            points[:, 0] = wrap_longitudes(points[:, 0], self.longitude)
        padding = BOUNDS_PADDING * np.ptp(points, axis=0)
        (x0, y0), (x1, y1) = (points.min(axis=0) - padding).tolist(), (points.max(axis=0) + padding).tolist()
        if not is_geographic(crs):
            return [(x0, y0, x1, y1)]
        pole_latitude = math.copysign(90, self.latitude)
        pole_y = self.project_lonlat(np.array([[self.longitude, pole_latitude]]))[0, 1]
        if south <= pole_y <= north:
            x0, x1, y0, y1 = -180, 180, min(y0, pole_latitude), max(y1, pole_latitude)
        return [(x0 + shift, max(y0, -90), x1 + shift, min(y1, 90)) for shift in (-360, 0, 360)]

    def compute_area_window(self, area: PolygonSource) -> Window | None:
        """Return the window of the scene that contains `area`, to a thousandth of its side, or None if none does."""
        polygons = self.reproject_geometries(area(self, 0), 0).polygons
        if not len(polygons):
            return None
        columns, rows = (np.linspace(0, side, min(side, AREA_GRID_SIDE)) for side in (self.width, self.height))
        (east, north), (x0, y0, x1, y1) = self.interpolate_grid(columns, rows), shapely.total_bounds(polygons)
        step = np.hypot(east[1, 1] - east[0, 0], north[1, 1] - north[0, 0])
        is_inside = (east > x0 - step) & (east < x1 + step) & (north > y0 - step) & (north < y1 + step)
        if not is_inside.any():
            return None
        left, right = columns[is_inside.any(axis=0)][[0, -1]].astype(int).tolist()
        top, bottom = rows[is_inside.any(axis=1)][[0, -1]].astype(int).tolist()
        margin = AREA_MARGIN_PIXELS
        window = Window(top - margin, left - margin, bottom - top + 2 * margin, right - left + 2 * margin)
        return window.intersect(Window(0, 0, self.height, self.width))

    def project_geometries(self, geometries: np.ndarray, crs: str, bounds: Bounds) -> np.ndarray:
        """Return `geometries`, which lie within `bounds` in `crs`, in metres."""
        geometries = shapely.segmentize(geometries, (bounds[3] - bounds[1]) / EDGE_SEGMENT_COUNT)
        return shapely.transform(geometries, lambda points: self.project_lonlat(reproject_points(points, crs, WGS84)))

    def reproject_geometries(self, layer: PolygonLayer, margin_m: float) -> PolygonLayer:
        """Return, in metres, the parts of the polygons or lines of `layer` within `margin_m` of the scene."""
        if layer.crs is None:
            return layer
        parts, source_indices = [np.zeros(0, object)], [np.zeros(0, int)]
        for bounds in self.transform_bounds(layer.crs, margin_m):
            clipped, indices = shapely.get_parts(shapely.clip_by_rect(layer.polygons, *bounds), return_index=True)
            if len(clipped):
                parts.append(self.project_geometries(clipped, layer.crs, bounds))
                source_indices.append(indices)
        indices = np.concatenate(source_indices)
        order = np.argsort(indices, kind="stable")
        return PolygonLayer(np.concatenate(parts)[order], layer.filled[indices[order]], None)
