"""Assign AIS tracks to detections one to one, and decide where an unmatched detection may be called dark."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from scipy.spatial import KDTree

from sarprep.geo.geodesy import convert_to_ecef, estimate_offsets_m
from sarprep.geometry.assignment import solve_assignment
from sartrain.monitoring.ais_reader import MAX_REPORT_AGE_S, AisQuery, read_ais
from sartrain.monitoring.ais_tracks import ShipStates, estimate_ship_states
from sartrain.monitoring.searched_scene import SearchedScene, convert_ecef_to_lonlat, get_float_column, get_lonlat

# Coverage
MAX_TIME_GAP_S = 600  # from the scene to the nearest report, unless there are reports both before and after
RECEPTION_RANGE_M = 75_000  # a report is evidence of reception within this distance
MIN_EXTENT_MARGIN_M = 2000
EXTENT_RANK = 5
# Assignment
DETECTION_ODDS = 4  # that a ship with AIS is detected
DARK_FRACTION = 0.2  # prior fraction of the detections that have no AIS
MIN_DARK_DENSITY_PER_M2 = 0.01e-6
DENSITY_RADIUS_M = 2000
DEGREES_OF_FREEDOM = 4  # position errors have heavy tails, so they follow Student's t
MAX_DISTANCE_SIGMAS = 10
MAX_SIGMA_M = 3000  # a less certain track is not used
LENGTH_SIGMA, UNRELATED_LENGTH_SIGMA = 0.3, 0.8  # of the log ratio of lengths, for the same ship and for two ships
LENGTH_OUTLIER_FRACTION = 0.1
MIN_CERTAIN_PROBABILITY = 0.8
MAX_CERTAIN_SIGMA_M = 600
MAX_CERTAIN_DISTANCE_SIGMAS = 6
BELIEF_PROPAGATION_STEPS = 50

MATCH_SCHEMA = pa.schema(
    {
        "mmsi": pa.int64(),
        "ais_distance_m": pa.float64(),
        "ais_status": pa.string(),
        "ais_name": pa.string(),
        "ais_length_m": pa.float64(),
        "ais_time_gap_s": pa.float64(),
    }
)
UNMATCHED_SCHEMA = pa.schema(
    {"scene": pa.string(), "mmsi": pa.int64(), "name": pa.string()}
    | {"longitude": pa.float64(), "latitude": pa.float64(), "time": pa.string()}
    | dict.fromkeys(["length_m", "speed_kn", "course_deg", "time_gap_s"], pa.float64())
)


@dataclass
class AisResult:
    columns: pa.Table  # MATCH_SCHEMA, one row per detection
    unmatched: pa.Table  # UNMATCHED_SCHEMA: ships with AIS, inside a searched footprint, that were not detected
    # Per scene: covered, partial, no_area, no_time, unknown_time or no_georeference.
    coverage: list[str]
    warnings: list[str]


class Assignment(NamedTuple):
    """One row per detection."""

    track_indices: np.ndarray  # -1 if unmatched
    probabilities: np.ndarray  # that the match, or the absence of one, is correct


def _compute_length_ratios(detected_m: np.ndarray, reported_m: np.ndarray) -> np.ndarray:
    """Return the likelihood ratio of each pair's lengths, for one ship against two. It is 1 if either is unknown."""
    squared_error = np.log(np.maximum(detected_m, 1) / reported_m) ** 2
    exponent = -squared_error / 2 * (LENGTH_SIGMA**-2 - UNRELATED_LENGTH_SIGMA**-2)
    ratios = UNRELATED_LENGTH_SIGMA / LENGTH_SIGMA * np.exp(exponent)
    return np.nan_to_num(LENGTH_OUTLIER_FRACTION + (1 - LENGTH_OUTLIER_FRACTION) * ratios, nan=1)


def _compute_marginals(rows: np.ndarray, columns: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return each pair's probability over all one-to-one assignments, by belief propagation (Williams and Lau 2014)."""
    to_rows = np.ones(len(odds))
    for _ in range(BELIEF_PROPAGATION_STEPS):
        weights = odds * to_rows
        to_columns = odds / (1 + np.bincount(rows, weights)[rows] - weights)
        to_rows = 1 / (1 + np.bincount(columns, to_columns)[columns] - to_columns)
    weights = odds * to_rows
    return weights / (1 + np.bincount(rows, weights)[rows])


def assign_tracks(points: np.ndarray, lengths_m: np.ndarray, states: ShipStates) -> Assignment:
    """Return the most probable one-to-one assignment of `states` to detections at the Earth-centred `points`."""
    count, tree = len(points), KDTree(points)
    usable = np.flatnonzero(states.sigmas_m <= MAX_SIGMA_M)
    neighbours = tree.query_ball_point(states.imaged_points[usable], MAX_DISTANCE_SIGMAS * states.sigmas_m[usable])
    rows = np.array([row for track_rows in neighbours for row in track_rows], int)
    columns = usable.repeat([len(track_rows) for track_rows in neighbours])
    if not len(rows):
        return Assignment(np.full(count, -1), np.ones(count))

    # The odds compare "this detection is this track" with "the detection is dark and the track was missed".
    variances = states.sigmas_m[columns] ** 2
    squared_distances = ((points[rows] - states.imaged_points[columns]) ** 2).sum(axis=1)
    densities = (1 + squared_distances / variances / DEGREES_OF_FREEDOM) ** (-1 - DEGREES_OF_FREEDOM / 2)
    densities /= 2 * np.pi * variances
    neighbour_counts = tree.query_ball_point(points, DENSITY_RADIUS_M, return_length=True) - 1
    dark_densities = MIN_DARK_DENSITY_PER_M2 + DARK_FRACTION * neighbour_counts / (np.pi * DENSITY_RADIUS_M**2)
    odds = DETECTION_ODDS * densities / dark_densities[rows]
    odds *= _compute_length_ratios(lengths_m[rows], states.reports["length_m"][columns])

    assigned = solve_assignment(rows, columns, -np.log(odds), count, unassigned_cost=0)
    marginals = _compute_marginals(rows, columns, odds)
    probabilities = 1 - np.bincount(rows, marginals, count)
    is_assigned = assigned[rows] == columns
    probabilities[rows[is_assigned]] = marginals[is_assigned]
    return Assignment(assigned, probabilities)


def _covers_time(offsets_s: np.ndarray) -> bool:
    """Return True if reports at `offsets_s` from a scene's time show that AIS was being recorded at that time."""
    return bool(len(offsets_s) and (abs(offsets_s).min() <= MAX_TIME_GAP_S or offsets_s.min() < 0 < offsets_s.max()))


def _find_covered_points(points: np.ndarray, reports: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` that are within reception range of a report, and inside the reports' extent.

    The extent detects a file that was clipped to a bounding box. Each side is extended by twice the spread of the
    EXTENT_RANK outermost stations, which is small at a clipped edge and large where traffic thins out.
    """
    is_in_range = KDTree(convert_to_ecef(reports["lonlat"])).query(points)[0] <= RECEPTION_RANGE_M
    stations, station_indices = np.unique(reports["mmsi"], return_inverse=True)
    if len(stations) <= 2 * EXTENT_RANK:
        return is_in_range
    origin = convert_ecef_to_lonlat(centre[None])[0]

    def project(lonlat: np.ndarray) -> np.ndarray:
        """Return (n, 4) metres east, north, west and south of the scene's centre."""
        offsets = estimate_offsets_m(origin, lonlat)
        return np.hstack([offsets, -offsets])

    extremes = np.full((len(stations), 4), -np.inf)
    np.maximum.at(extremes, station_indices, project(reports["lonlat"]))
    extremes.sort(axis=0)
    limits = extremes[-1] + np.maximum(2 * (extremes[-1] - extremes[-EXTENT_RANK]), MIN_EXTENT_MARGIN_M)
    return is_in_range & (project(convert_ecef_to_lonlat(points)) <= limits).all(axis=1)


def _format_times(seconds: Any) -> list[str]:
    return np.datetime_as_string(np.round(seconds).astype(np.int64).astype("datetime64[s]"), timezone="UTC").tolist()


def _make_table(columns: Sequence[Any], schema: pa.Schema) -> pa.Table:
    """Return a table in which NaN and masked values are null."""
    arrays = [pa.array(values, field.type, from_pandas=True) for values, field in zip(columns, schema, strict=True)]
    return pa.table(arrays, schema=schema)


def _make_unmatched_table(scene: SearchedScene, states: ShipStates, matched: np.ndarray) -> pa.Table:
    longitude, latitude = convert_ecef_to_lonlat(states.imaged_points).T
    is_missed = np.any([shapely.contains_xy(scene.footprint, longitude + turn, latitude) for turn in (-360, 0, 360)], 0)
    is_missed &= states.sigmas_m <= MAX_SIGMA_M
    is_missed[matched] = False
    reports, times = states.reports[is_missed], states.times[is_missed]
    columns = [[scene.name] * len(reports), reports["mmsi"], reports["name"], *states.lonlat[is_missed].round(6).T]
    columns += [_format_times(times)]
    columns += [reports[name].astype(float).round(1) for name in ("length_m", "speed_kn", "course_deg")]
    return _make_table([*columns, abs(reports["time"] - times).round()], UNMATCHED_SCHEMA)


def _make_status_table(statuses: Sequence[str] | np.ndarray) -> pa.Table:
    nulls = [None] * len(statuses)
    return _make_table([statuses if name == "ais_status" else nulls for name in MATCH_SCHEMA.names], MATCH_SCHEMA)


def _match_scene(
    scene: SearchedScene, query: AisQuery, reports: np.ndarray, points: np.ndarray, lengths_m: np.ndarray
) -> tuple[pa.Table, pa.Table, str]:
    """Return the match columns, the unmatched ships and the coverage of a scene whose time `reports` cover."""
    is_covered = _find_covered_points(points, reports, query.centre)
    probes = is_covered if len(points) else _find_covered_points(_sample_footprint(scene), reports, query.centre)
    coverage = "covered" if probes.all() else "partial" if probes.any() else "no_area"
    if not reports["is_ship"].any():
        return _make_status_table(np.where(is_covered, "dark", "no_coverage")), UNMATCHED_SCHEMA.empty_table(), coverage

    states = estimate_ship_states(reports[reports["is_ship"]], scene, query.time)
    tracks, probabilities = assign_tracks(points, lengths_m, states)
    is_unmatched, matched_reports = tracks < 0, states.reports[tracks]
    is_uncertain = probabilities < MIN_CERTAIN_PROBABILITY
    distances_m, sigmas_m = np.linalg.norm(points - states.imaged_points[tracks], axis=1), states.sigmas_m[tracks]
    is_imprecise = (sigmas_m > MAX_CERTAIN_SIGMA_M) | (distances_m > MAX_CERTAIN_DISTANCE_SIGMAS * sigmas_m)
    is_uncertain |= ~is_unmatched & is_imprecise
    statuses = np.select([is_uncertain, ~is_unmatched, is_covered], ["uncertain", "matched", "dark"], "no_coverage")
    missing = np.where(is_unmatched, np.nan, 0)
    columns = [
        np.ma.masked_array(matched_reports["mmsi"], is_unmatched),
        missing + distances_m.round(1),
        statuses,
        np.where(is_unmatched, None, matched_reports["name"]),
        missing + matched_reports["length_m"].astype(float).round(1),
        missing + abs(matched_reports["time"] - states.times[tracks]).round(),
    ]
    return _make_table(columns, MATCH_SCHEMA), _make_unmatched_table(scene, states, tracks[~is_unmatched]), coverage


def _sample_footprint(scene: SearchedScene) -> np.ndarray:
    return convert_to_ecef(shapely.get_coordinates(scene.footprint))


def _get_unix_time(scene: SearchedScene) -> float | None:
    """Return None for an unknown time, and for exactly midnight, which is how a bare date is stored."""
    if scene.time is None or np.isnat(scene.time):
        return None
    seconds = float(scene.time.astype("datetime64[us]").astype(np.int64) / 1e6)
    return seconds if seconds % 86_400 else None


def match_ais(
    detections: pa.Table,
    scene_indices: np.ndarray,
    scenes: Sequence[SearchedScene],
    paths: Sequence[str | os.PathLike[str]],
) -> AisResult:
    """Match the AIS reports in `paths` to `detections`.

    Args:
        detections: A table with `longitude`, `latitude` and optionally `length_m`.
        scene_indices: The index in `scenes` of each detection, or -1.
        scenes: The searched scenes, including those without detections.
        paths: AIS files. Each is read once.
    """
    points = convert_to_ecef(get_lonlat(detections))
    lengths_m = get_float_column(detections, "length_m")
    scene_indices = np.where(np.isfinite(points).all(axis=1), scene_indices, -1)
    scene_rows = [np.flatnonzero(scene_indices == index) for index in range(len(scenes))]
    coverage = [""] * len(scenes)
    queries = {}
    for index, (scene, rows) in enumerate(zip(scenes, scene_rows, strict=True)):
        extent = np.vstack([_sample_footprint(scene), points[rows]])
        if not len(extent):
            coverage[index] = "no_georeference"
        elif (time := _get_unix_time(scene)) is None:
            coverage[index] = "unknown_time"
        else:
            centre = (extent.min(axis=0) + extent.max(axis=0)) / 2
            queries[index] = AisQuery(time, centre, np.linalg.norm(extent - centre, axis=1).max() + RECEPTION_RANGE_M)

    ais = read_ais(paths, list(queries.values()))
    tables, unmatched = [_make_status_table(["no_coverage"] * len(points))], [UNMATCHED_SCHEMA.empty_table()]
    source_rows = np.arange(len(points))  # each detection's row in the concatenation of `tables`
    for (index, query), reports in zip(queries.items(), ais.reports, strict=True):
        if not _covers_time(reports["time"] - query.time):
            offsets_s = 60 * ais.active_minutes + 30 - query.time
            coverage[index] = "no_area" if _covers_time(offsets_s[abs(offsets_s) <= MAX_REPORT_AGE_S]) else "no_time"
            continue
        rows = scene_rows[index]
        table, missed, coverage[index] = _match_scene(scenes[index], query, reports, points[rows], lengths_m[rows])
        source_rows[rows] = sum(map(len, tables)) + np.arange(len(rows))
        tables.append(table)
        unmatched.append(missed)
    if "no_time" in coverage and np.isfinite(ais.time_range).all():
        ais.warnings.append("The AIS reports run from {} to {}.".format(*_format_times(ais.time_range)))
    return AisResult(pa.concat_tables(tables).take(source_rows), pa.concat_tables(unmatched), coverage, ais.warnings)
