"""Where to search a scene: on water or at the shore, and inside the area of interest."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from rasterio import features

from sarprep.geo.coastline import compute_coast_distances, load_gshhg_land
from sarprep.geo.geodesy import wrap_longitudes
from sarprep.geo.georeference import Georeference
from sarprep.geo.projection import LocalProjection, PolygonLayer, PolygonSource

COASTLINE_BUFFER_M = 500  # GSHHG is off by up to a few hundred metres, and quays and docks lie behind its line
SHORE_SEARCH_MARGINS_M = (30_000, 150_000, 750_000, 3_000_000)  # no sea is further from a shore than the last
DISTANCE_MARGIN_M = 4000  # land this far outside a scene still counts in `inland_distance_m`
MAX_MAP_SIDE = 4096
SUBPIXEL_BITS = 4
MAX_SIEVED_CELLS = 16
FOOTPRINT_SEGMENT_PIXELS = 1024


class LandMask(NamedTuple):
    source: PolygonSource
    name: str
    buffer_m: float  # how far inland of this shoreline the true one, or a quay, may lie
    # An index from (n, 2) longitude and latitude to metres from the shore, if there is one.
    compute_shore_distances: Callable[[np.ndarray], np.ndarray] | None = None


GSHHG_LAND = LandMask(load_gshhg_land, "GSHHG", COASTLINE_BUFFER_M, compute_coast_distances)


def _compute_coverage_mask(layer: PolygonLayer, points: np.ndarray) -> np.ndarray:
    """Return, for each of (n, 2) `points`, whether the last polygon that contains it is filled."""
    if not len(layer.polygons):
        return np.zeros(len(points), bool)
    shapely.prepare(layer.polygons)
    polygon_indices, point_indices = shapely.STRtree(shapely.points(points)).query(layer.polygons, "intersects")
    last_polygons = np.full(len(points), -1)
    np.maximum.at(last_polygons, point_indices, polygon_indices)
    return np.append(layer.filled, False)[last_polygons]  # -1, for no polygon, selects the False


def _compute_line_distances(lines: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance from each of (n, 2) `points` to the nearest line, or inf if there is none."""
    vertices, line_indices = shapely.get_coordinates(lines, return_index=True)
    segments = np.stack([vertices[:-1], vertices[1:]], axis=1)[line_indices[:-1] == line_indices[1:]]
    distances = np.full(len(points), np.inf)
    if len(segments):
        tree = shapely.STRtree(shapely.linestrings(segments))  # a tree of whole lines would be slow to search
        (indices, _), nearest = tree.query_nearest(shapely.points(points), return_distance=True, all_matches=False)
        distances[indices] = nearest
    return distances


class SearchMask:
    """The land and the area of interest on a grid of cells over a scene.

    Args:
        projection: The scene's.
        cell_size: A cell's width and height in the file's pixels.
        cell_size_m: Its side on the ground.
        land, area: Either may be None.

    Attributes:
        in_area: The cells in the area of interest, with a margin of two cells.
        searchable: Those of them that are on water or within the land mask's buffer, with the same margin.
        inland_distance_m: Each cell's distance from the shore, negative on water; None without `land`.
    """

    def __init__(
        self,
        projection: LocalProjection,
        cell_size: np.ndarray,
        cell_size_m: float,
        land: LandMask | None,
        area: PolygonSource | None,
    ) -> None:
        self.projection, self.land, self.cell_size_m = projection, land, cell_size_m
        self._margin_m = 4 * cell_size_m + DISTANCE_MARGIN_M
        columns, rows = (
            (np.arange(math.ceil(side / step)) + 0.5) * step
            for side, step in zip((projection.width, projection.height), cell_size, strict=True)
        )
        self.in_area = np.ones((len(rows), len(columns)), bool)
        self.inland_distance_m: np.ndarray | None = None
        self._area_layer = self._land_layer = None
        if area:
            self._area_layer = self._load_layer(area, 4 * cell_size_m)
            distances_m = self._compute_signed_distances(self._area_layer, columns, rows, cell_size_m)
            self.in_area = distances_m > -2 * cell_size_m
        self.searchable = self.in_area.copy()
        if land:
            self._land_layer = self._load_layer(land.source, 2 * self._margin_m)
            self.inland_distance_m = self.compute_inland_distance(columns, rows, cell_size_m)
            self.searchable &= self.inland_distance_m < land.buffer_m + 2 * cell_size_m

    def _load_layer(self, source: PolygonSource, margin_m: float) -> PolygonLayer:
        return self.projection.reproject_geometries(source(self.projection, margin_m), margin_m)

    def compute_inland_distance(self, columns: np.ndarray, rows: np.ndarray, resolution_m: float) -> np.ndarray:
        """Return `inland_distance_m` on another grid of the file's pixels, accurate to about `resolution_m`."""
        assert self._land_layer
        return self._compute_signed_distances(self._land_layer, columns, rows, resolution_m)

    def _compute_signed_distances(
        self, layer: PolygonLayer, columns: np.ndarray, rows: np.ndarray, resolution_m: float
    ) -> np.ndarray:
        """Return the metres from the boundary of `layer` at each row and column: positive inside, negative outside."""
        west, south, east, north = self.projection.get_extent(self._margin_m)
        step = max(resolution_m, max(east - west, north - south) / MAX_MAP_SIDE)
        if not len(layer.polygons):
            return np.full((len(rows), len(columns)), -step * MAX_MAP_SIDE, np.float32)
        is_inside = np.zeros((int((north - south) / step) + 2, int((east - west) / step) + 2), np.uint8)
        rings, polygon_indices = shapely.get_rings(layer.polygons, return_index=True)
        vertices = (shapely.get_coordinates(rings) - (west, south)) * (2**SUBPIXEL_BITS / step)
        outlines = np.split(np.rint(vertices).astype(np.int32), shapely.get_num_coordinates(rings).cumsum()[:-1])
        ring_offsets = np.searchsorted(polygon_indices, np.arange(len(layer.polygons) + 1)).tolist()
        for start, stop, is_filled in zip(ring_offsets, ring_offsets[1:], layer.filled.tolist(), strict=False):
            cv2.fillPoly(is_inside, outlines[start:stop], (int(is_filled),), shift=SUBPIXEL_BITS)
        inside, outside = (cv2.distanceTransform(mask, cv2.DIST_L2, 3) for mask in (is_inside, 1 - is_inside))
        distances = step * (inside - outside).clip(-MAX_MAP_SIDE, MAX_MAP_SIDE)
        x, y = self.projection.interpolate_grid(columns, rows)
        map_rows, map_columns = ((y - south) / step + 0.5).astype(np.int32), ((x - west) / step + 0.5).astype(np.int32)
        return distances[map_rows, map_columns].astype(np.float32)

    def _compute_shore_distances(self, land: LandMask, points: np.ndarray) -> np.ndarray:
        if land.compute_shore_distances:
            return land.compute_shore_distances(self.projection.unproject_points(points))
        distances_m = np.full(len(points), np.inf)
        for margin_m in SHORE_SEARCH_MARGINS_M:
            if (is_unknown := np.isinf(distances_m)).any():
                layer = land.source(self.projection, margin_m)
                boundaries = layer._replace(polygons=shapely.boundary(layer.polygons))
                lines = self.projection.reproject_geometries(boundaries, margin_m).polygons
                nearest_m = _compute_line_distances(lines, points[is_unknown])
                distances_m[is_unknown] = np.where(nearest_m <= margin_m, nearest_m, np.inf)
        return distances_m

    def filter_detections(self, points: np.ndarray, radii_m: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return which detections to keep and, with a land mask, their metres from the shore: 0 on land.

        Args:
            points: (n, 2) centres in the projection's metres.
            radii_m: (n,) distances from centre to edge. A ship at a quay may have its centre on land.
        """
        keep = _compute_coverage_mask(self._area_layer, points) if self._area_layer else np.ones(len(points), bool)
        if not (self.land and self._land_layer):
            return keep, None
        is_on_land = _compute_coverage_mask(self._land_layer, points)
        distances_m = self._compute_shore_distances(self.land, points)
        keep &= ~is_on_land | (distances_m <= self.land.buffer_m + radii_m)
        return keep, np.where(is_on_land, 0, np.where(np.isinf(distances_m), np.nan, distances_m))


def compute_footprint(
    georeference: Georeference, cells: np.ndarray, cell_size: np.ndarray, height: int, width: int
) -> shapely.MultiPolygon:
    """Return the true `cells` as a valid, simplified geometry in longitude and latitude, split at the antimeridian.

    Args:
        georeference: The scene's.
        cells: A boolean grid over the scene. In a large one, islands and holes of a few cells are dropped.
        cell_size: A cell's width and height in the file's pixels.
        height, width: The file's size in pixels.
    """
    if not cells.any():
        return shapely.MultiPolygon()
    if cells.all():
        polygons = np.array([shapely.box(0, 0, width, height)])
    else:
        mask = np.ascontiguousarray(cells, np.uint8)
        if (min_size := min(MAX_SIEVED_CELLS, int(np.count_nonzero(cells)) // 1000)) > 1:
            mask = features.sieve(mask, min_size)
        polygons = np.array([shapely.geometry.shape(shape) for shape, _ in features.shapes(mask, mask > 0)], object)
        polygons = shapely.transform(
            shapely.simplify(polygons, 0.75), lambda points: np.minimum(points * cell_size, (width, height))
        )

    def convert_to_lonlat(pixels: np.ndarray) -> np.ndarray:
        lonlat = georeference.to_lonlat(pixels)
        lonlat[:, 0] = wrap_longitudes(lonlat[:, 0], wrap_longitudes(lonlat[:1, 0]))
        return lonlat

    polygons = shapely.transform(shapely.segmentize(polygons, FOOTPRINT_SEGMENT_PIXELS), convert_to_lonlat)
    footprint = shapely.multipolygons(polygons)
    if not footprint.is_valid:
        footprint = shapely.make_valid(footprint, method="structure", keep_collapsed=False)
    if footprint.bounds[0] < -180 or footprint.bounds[2] > 180:
        copies = [shapely.affinity.translate(footprint, shift) for shift in (-360, 0, 360)]
        footprint = shapely.intersection(copies, shapely.box(-180, -90, 180, 90))
    parts = shapely.get_parts(footprint)
    is_polygon = (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)
    return shapely.MultiPolygon(list(parts[is_polygon]))
