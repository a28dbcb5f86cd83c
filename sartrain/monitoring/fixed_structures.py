"""Mark the detections that are fixed structures: those at a known structure, or at one position on most passes."""

import os
from collections.abc import Sequence

import cv2
import numpy as np
import pyarrow as pa
import shapely
from shapely.affinity import translate

from sarprep.geo.geodesy import METRES_PER_DEGREE, convert_to_ecef
from sarprep.utils.errors import UserError
from sartrain.monitoring.searched_scene import SearchedScene, get_lonlat, group_into_passes

POSITION_TOLERANCE_M = 75  # between two detections of one object
POSITION_CELL_M = 25  # detections are merged on this grid before the neighbour search
CELL_KEY_STRIDES = (1 << 40, 1 << 20, 1)
MIN_DETECTED_PASSES = 3
MIN_DURATION_DAYS = 21  # from the first detection to the last
STRUCTURE_TOLERANCE_M = 100
STRUCTURE_SAMPLING_DEG = 0.0002  # about 20 m
MAX_STRUCTURE_AREA_M2 = 250_000
COVERAGE_GRID_SIDE, COVERAGE_GRID_MARGIN = 512, 4
OUTSIDE, INSIDE, BOUNDARY = range(3)
COORDINATE_COLUMNS = (("longitude", "latitude"), ("lon", "lat"), ("long", "lat"), ("lng", "lat"), ("x", "y"))


def _parse_position(cells: dict[str, str]) -> tuple[float, float]:
    from sarprep.datasets.records import parse_number

    names = next(names for names in COORDINATE_COLUMNS if cells.keys() >= set(names))
    longitude, latitude = (parse_number(cells[name].replace(",", ".")) for name in names)
    if abs(longitude) > 360 or abs(latitude) > 90:
        raise ValueError(f"{longitude:.9g}, {latitude:.9g} is not a longitude and a latitude in degrees")
    return longitude, latitude


def _read_csv_points(path: str) -> np.ndarray:
    from sarprep.datasets.files import open_label_file
    from sarprep.datasets.formats.parsers import map_records, parse_csv

    with open_label_file("", path) as data:
        rows = parse_csv(data)
        lonlat = map_records(rows, lambda columns: any(map(columns.issuperset, COORDINATE_COLUMNS)), _parse_position)
        if lonlat is None:
            raise ValueError("it has no header with the columns longitude and latitude")
    return shapely.points(np.reshape(lonlat, (-1, 2)))


def read_structures(path: str | os.PathLike[str]) -> np.ndarray:
    """Return the geometries, in longitude and latitude, of the structures in a CSV or a vector file."""
    from sarprep.datasets.vector_files import SIGNATURES, read_vector_layers

    path = os.fspath(path)
    suffixes = (".csv", ".geojson", ".json", *SIGNATURES)
    if not os.path.isfile(path) or not path.lower().endswith(suffixes):
        raise UserError(f"--structures takes an existing {', '.join(suffixes)} file; got {path}.")
    if path.lower().endswith(".csv"):
        geometries = _read_csv_points(path)
    else:
        geometries = np.array([geometry for layer in read_vector_layers(path) for geometry in layer.geometries], object)
    geometries = shapely.get_parts(geometries)
    geometries = geometries[~shapely.is_empty(geometries)]
    if not len(geometries):
        raise UserError(f"{path} contains no structures. --structures takes points, lines or outlines.")
    areas_m2 = shapely.area(geometries) * METRES_PER_DEGREE**2 * np.cos(np.radians(shapely.bounds(geometries)[:, 1]))
    if areas_m2.max() > MAX_STRUCTURE_AREA_M2:
        raise UserError(
            f"{path} has a polygon of {areas_m2.max() / 1e6:.3g} km², which would mark every ship inside it as fixed. "
            "--structures takes the position or outline of each platform or turbine, not the boundary of a site."
        )
    return geometries


def _find_near_structures(lonlat: np.ndarray, points: np.ndarray, structures: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    vertices = shapely.get_coordinates(shapely.segmentize(structures, STRUCTURE_SAMPLING_DEG))
    distances, _ = KDTree(convert_to_ecef(vertices)).query(points, distance_upper_bound=STRUCTURE_TOLERANCE_M)
    is_near = np.isfinite(distances)
    if len(polygons := structures[shapely.area(structures) > 0]):
        is_near[shapely.STRtree(polygons).query(shapely.points(lonlat), "intersects")[0]] = True
    return is_near


def _find_close_pairs(points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs of the (n, 3) `points` within `radius`, in at least one order.

    This is a grid search, because importing SciPy's KD-tree takes longer than the whole of it.
    """
    keys = np.floor(points / radius).astype(np.int64) @ CELL_KEY_STRIDES
    order = keys.argsort()
    keys, pairs = keys[order], []
    for x_step, y_step in ((0, 0), (0, 1), (1, -1), (1, 0), (1, 1)):
        shifted = keys + np.dot((x_step, y_step, 0), CELL_KEY_STRIDES)
        starts, stops = keys.searchsorted(shifted - 1), keys.searchsorted(shifted + 1, "right")  # three cells along z
        counts = stops - starts
        first = np.arange(len(keys)).repeat(counts)
        pairs.append(order[np.stack([first, np.arange(len(first)) + (stops - counts.cumsum())[first]])])
    first, second = np.hstack(pairs)
    is_close = sum((axis[first] - axis[second]) ** 2 for axis in points.T) <= radius**2
    return first[is_close], second[is_close]


def _find_detected_passes(points: np.ndarray, pass_indices: np.ndarray, pass_count: int) -> np.ndarray:
    """Return, for each point, the set of passes with a detection near it, as a row of 64-bit words."""
    cell_keys = np.floor(points / POSITION_CELL_M).astype(np.int64) @ CELL_KEY_STRIDES
    _, cells, counts = np.unique(cell_keys, return_inverse=True, return_counts=True)
    centres = np.column_stack([np.bincount(cells, axis) for axis in points.T]) / counts[:, None]
    detected = np.zeros((-(-pass_count // 64), len(centres)), "<u8")
    np.bitwise_or.at(detected, (pass_indices // 64, cells), 1 << (pass_indices % 64).astype(np.uint64))
    first, second = _find_close_pairs(centres, POSITION_TOLERANCE_M)
    nearby = detected.copy()
    for detected_words, nearby_words in zip(detected, nearby, strict=True):
        np.bitwise_or.at(nearby_words, first, detected_words[second])
        np.bitwise_or.at(nearby_words, second, detected_words[first])
    return np.ascontiguousarray(nearby.T[cells])


class _CoverageGrid:
    """Tests many points against many footprints: on a raster, and exactly only in the cells on a boundary."""

    def __init__(self, lonlat: np.ndarray) -> None:
        self._lonlat = lonlat
        self._scale = (COVERAGE_GRID_SIDE - 1 - 2 * COVERAGE_GRID_MARGIN) / np.maximum(np.ptp(lonlat, axis=0), 1)
        self._origin = lonlat.min(axis=0) - COVERAGE_GRID_MARGIN / self._scale
        self._cells = np.rint((lonlat - self._origin) * self._scale).astype(np.intp) @ (1, COVERAGE_GRID_SIDE)

    def find_covered(self, footprint: shapely.Geometry) -> np.ndarray:
        coordinates, ring_indices = shapely.get_coordinates(
            shapely.get_rings(shapely.get_parts(footprint)), return_index=True
        )
        vertices = np.rint((coordinates - self._origin) * self._scale).astype(np.int32)
        rings = np.split(vertices, np.flatnonzero(np.diff(ring_indices)) + 1)
        states = np.full((COVERAGE_GRID_SIDE, COVERAGE_GRID_SIDE), OUTSIDE, np.uint8)
        cv2.fillPoly(states, rings, INSIDE)
        cv2.polylines(states, rings, isClosed=True, color=BOUNDARY)
        point_states = cv2.dilate(states, np.ones((3, 3), np.uint8)).take(self._cells)  # allows for rounding
        is_covered, rows = point_states == INSIDE, np.flatnonzero(point_states == BOUNDARY)
        shapely.prepare(footprint)
        is_covered[rows] = shapely.contains_xy(footprint, *self._lonlat[rows].T)
        return is_covered


def _find_covered_passes(
    lonlat: np.ndarray, scenes: Sequence[SearchedScene], pass_indices: np.ndarray, word_count: int
) -> np.ndarray:
    """Return, for each point, the set of passes whose footprint contains it, as a row of 64-bit words."""
    grid = _CoverageGrid(np.column_stack([(lonlat[:, 0] + 180) % 360 - 180, lonlat[:, 1]]))
    bits = np.zeros((8 * word_count, len(lonlat)), np.uint8)
    for scene, index in zip(scenes, pass_indices.tolist(), strict=True):
        if scene.footprint is None or not scene.footprint.area:
            continue
        west, _, east, _ = scene.footprint.bounds
        turns = [360] * (west < -180) + [-360] * (east > 180)  # for a footprint that extends past the antimeridian
        for footprint in (scene.footprint, *(translate(scene.footprint, turn) for turn in turns)):
            bits[index // 8] |= grid.find_covered(footprint).view(np.uint8) * np.uint8(1 << index % 8)
    return np.ascontiguousarray(bits.T).view("<u8")


def _compute_durations(detected: np.ndarray, pass_times: np.ndarray) -> np.ndarray:
    """Return the time from the first to the last dated pass in each row of `detected`."""
    dated_count = np.count_nonzero(~np.isnat(pass_times))  # undated passes sort last
    if not dated_count:
        return np.zeros(len(detected), "timedelta64[s]")
    mask = np.unpackbits(detected.view(np.uint8), axis=1, count=dated_count, bitorder="little").view(bool)
    first, last = mask.argmax(axis=1), dated_count - 1 - mask[:, ::-1].argmax(axis=1)
    return (pass_times[last] - pass_times[first]) * mask.any(axis=1)


def find_fixed_objects(
    detections: pa.Table,
    scene_indices: np.ndarray,
    scenes: Sequence[SearchedScene],
    structures: np.ndarray | None = None,
) -> pa.Table:
    """Return `is_fixed`, `passes_detected` and `passes_covered` per detection; null without a position or scene.

    Args:
        detections: A table with `longitude` and `latitude`.
        scene_indices: The index in `scenes` of each detection, or -1.
        scenes: All searched scenes, including those without detections.
        structures: Known structures, from `read_structures`.
    """
    lonlat, scene_indices = get_lonlat(detections), np.asarray(scene_indices)
    is_valid = np.isfinite(lonlat).all(axis=1) & (scene_indices >= 0)
    is_fixed = np.zeros(len(lonlat), bool)
    detected_counts, covered_counts = np.zeros((2, len(lonlat)), np.int32)
    if is_valid.any():
        lonlat, rows = lonlat[is_valid], np.flatnonzero(is_valid)
        points = convert_to_ecef(lonlat)
        pass_indices, pass_times = group_into_passes([scene.time for scene in scenes])
        detected = _find_detected_passes(points, pass_indices[scene_indices[rows]], len(pass_times))
        covered = detected | _find_covered_passes(lonlat, scenes, pass_indices, detected.shape[1])
        detected_counts[rows], covered_counts[rows] = (
            np.bitwise_count(sets).sum(axis=1) for sets in (detected, covered)
        )
        is_persistent = ((detected_counts >= MIN_DETECTED_PASSES) & (2 * detected_counts > covered_counts))[rows]
        durations = _compute_durations(detected[is_persistent], pass_times)
        is_fixed[rows[is_persistent]] = durations >= np.timedelta64(MIN_DURATION_DAYS, "D")
        if structures is not None:
            is_fixed[rows] |= _find_near_structures(lonlat, points, structures)
    columns = {"is_fixed": is_fixed, "passes_detected": detected_counts, "passes_covered": covered_counts}
    return pa.table({name: pa.array(values, mask=~is_valid) for name, values in columns.items()})
