import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from sartrain.monitoring.ais_matching import _compute_marginals, match_ais
from sartrain.monitoring.searched_scene import SearchedScene
from tests.sartrain.monitoring.ais_support import (
    NOAA_HEADER,
    SCENE_TIME,
    create_detections,
    create_scene,
    format_report,
    match_reports,
    to_lonlat,
)
from tests.support import write_file

KNOT = 1852 / 3600


class NorthboundGeometry:
    """A radar that flies north, looks east, and images every point 10 s after the scene's time."""

    def compute_zero_doppler_times(self, lonlat):
        return np.full(len(lonlat), SCENE_TIME + np.timedelta64(10, "s"))

    def compute_doppler_displacement(self, lonlat, velocity):
        return velocity[:, :1] * [0, -70]


def get_matches(result):
    return list(zip(result.columns["mmsi"].to_pylist(), result.columns["ais_status"].to_pylist(), strict=True))


@pytest.mark.parametrize("centre", [(4, 54), (179.99, -17), (30, 84)])
def test_ships_are_matched_dark_or_unmatched(centre):
    offsets = {1: (0, 0), 2: (5000, 0), 3: (30_000, 0)}  # the third is outside the footprint
    reports = [format_report(mmsi, offset, -60, length=120, centre=centre) for mmsi, offset in offsets.items()]

    result = match_reports(reports, [(30, 40), (0, 3000)], centre=centre)

    assert get_matches(result) == [(1, "matched"), (None, "dark")] and result.coverage == ["covered"]
    assert result.columns.to_pylist()[0] == {
        "mmsi": 1,
        "ais_distance_m": pytest.approx(50, abs=0.2),
        "ais_status": "matched",
        "ais_name": "SHIP 1",
        "ais_length_m": 120,
        "ais_time_gap_s": 60,
    }
    (missed,) = result.unmatched.to_pylist()
    assert (missed["mmsi"], missed["time"]) == (2, "2024-02-01T10:00:00Z")
    assert [missed["longitude"], missed["latitude"]] == pytest.approx(to_lonlat((5000, 0), centre)[0], abs=1e-5)


@pytest.mark.parametrize(
    ("times", "has_velocity"), [((-120,), True), ((200,), True), ((-300, 100), True), ((-300, 100), False)]
)
def test_moving_ship_is_predicted_at_line_time_with_doppler_displacement(times, has_velocity):
    velocity = (16, 90) if has_velocity else (102.3, 360)
    reports = [format_report(1, (16 * KNOT * time, 0), time, *velocity) for time in times]
    imaged_position = (16 * KNOT * 10, -70 * 16 * KNOT)

    result = match_reports(
        reports, [(0, 0), imaged_position], scene=create_scene(viewing_geometry=NorthboundGeometry())
    )

    assert result.columns["mmsi"].to_pylist() == [None, 1] and result.columns["ais_distance_m"][1].as_py() < 2


def test_turning_ship_is_interpolated_along_its_arc():
    radius, speed = 2000, 6
    angles = {time: speed * time / radius for time in (-200, 150)}
    reports = [
        format_report(
            1, (radius * np.sin(angle), radius * (np.cos(angle) - 1)), time, speed / KNOT, 90 + np.degrees(angle)
        )
        for time, angle in angles.items()
    ]

    assert match_reports(reports, [(0, 0)]).columns["ais_distance_m"][0].as_py() < 10  # the chord is 260 m away


@pytest.mark.parametrize(
    ("heading", "length", "to_bow", "expected_east_m"),
    [(90, 200, "", 50), (90, 200, 30, -70), (90, 50, "", 0), (511, 200, 30, 0)],
)
def test_distance_is_measured_from_ship_centre(heading, length, to_bow, expected_east_m):
    report = format_report(1, (0, 0), length=length).replace(",511,", f",{heading},")
    path = write_file(Path("ais.csv"), f"{NOAA_HEADER},to_bow\n{report},{to_bow}\n")

    result = match_ais(create_detections([(expected_east_m, 0)]), np.zeros(1, int), [create_scene()], [path])

    assert result.columns["ais_distance_m"][0].as_py() < 1


def test_assignment_is_optimal_where_nearest_neighbour_is_not():
    result = match_reports([format_report(1, (0, 0)), format_report(2, (150, 0))], [(-90, 0), (70, 0)])

    assert result.columns["mmsi"].to_pylist() == [1, 2]


def test_equidistant_ships_are_uncertain_unless_lengths_differ():
    reports = [format_report(1, (0, -40), length=60), format_report(2, (0, 40), length=250)]
    offsets = [(-40, 0), (40, 0)]

    assert match_reports(reports, offsets).columns["ais_status"].to_pylist() == ["uncertain"] * 2
    assert get_matches(match_reports(reports, offsets, [240, 55])) == [(2, "matched"), (1, "matched")]


def test_recent_report_outranks_stale_report_and_stale_match_is_uncertain():
    stale = format_report(1, (-1500 * 10 * KNOT, 0), -1500, 10, 90)

    assert get_matches(match_reports([stale, format_report(2, (50, 0))], [(0, 0)])) == [(2, "matched")]
    assert get_matches(match_reports([stale, format_report(2, (9000, 0))], [(0, 0)])) == [(1, "uncertain")]


def test_shared_mmsi_gives_one_track_per_ship_and_corrupt_position_gives_none():
    reports = [format_report(1, (x, 0), time + x / 1000) for x in (0, 9000) for time in (-200, -20, 160)]

    result = match_reports([*reports, format_report(1, (0, 15_000), 30)], [(0, 0), (9000, 0)])

    assert get_matches(result) == [(1, "matched")] * 2 and not len(result.unmatched)


@pytest.mark.parametrize(
    ("reports", "time", "expected"),
    [
        ([format_report(1, (0, 0), 86_400)], SCENE_TIME, "no_time"),
        ([format_report(1, (0, 0), -1800)], SCENE_TIME, "no_time"),
        ([], SCENE_TIME, "no_time"),
        ([format_report(1, (400_000, 0))], SCENE_TIME, "no_area"),
        ([format_report(1, (0, 0))], None, "unknown_time"),
        ([format_report(1, (0, 0))], np.datetime64("2024-02-01"), "unknown_time"),
    ],
)
def test_nothing_is_dark_without_coverage(reports, time, expected):
    result = match_reports(reports, [(0, 5000)], scene=create_scene(time))

    assert get_matches(result) == [(None, "no_coverage")] and result.coverage == [expected]


def test_nothing_is_dark_outside_a_file_clipped_to_a_bounding_box():
    positions = np.random.default_rng(0).uniform((-20_000, -20_000), (0, 20_000), (100, 2))

    result = match_reports([format_report(*item) for item in enumerate(positions, 1)], [(-9000, 900), (9000, 900)])

    assert get_matches(result) == [(None, "dark"), (None, "no_coverage")] and result.coverage == ["partial"]


def test_rows_stay_aligned_across_scenes_and_files():
    paths = [
        write_file(Path(f"{day}.csv"), f"{NOAA_HEADER}\n{format_report(day + 1, (0, 0), 86_400 * day)}\n")
        for day in range(2)
    ]
    scenes = [create_scene(SCENE_TIME + np.timedelta64(day, "D")) for day in (0, 1, 1)]
    detections = create_detections([(0, 0), (0, 0), (0, 4000), (0, 0)])
    detections = pa.concat_tables([detections, pa.Table.from_pylist([{}], detections.schema)])

    result = match_ais(detections, np.array([1, 0, 1, -1, 3]), [*scenes, SearchedScene("png", None, None)], paths)

    assert get_matches(result) == [(2, "matched"), (1, "matched"), (None, "dark"), *[(None, "no_coverage")] * 2]
    assert result.coverage == ["covered"] * 3 + ["no_georeference"] and result.unmatched["mmsi"].to_pylist() == [2]


@pytest.mark.parametrize("seed", range(3))
def test_simulated_traffic_is_matched_with_a_fifth_withheld(seed):
    rng, count = np.random.default_rng(seed), 200
    positions, lengths = rng.uniform(-19_000, 19_000, (count, 2)), rng.uniform(40, 300, count)
    speeds, courses = rng.uniform(4, 18, count) * (rng.random(count) < 0.5), rng.uniform(0, 360, count)
    velocities = KNOT * speeds[:, None] * np.column_stack([np.sin(np.radians(courses)), np.cos(np.radians(courses))])
    is_withheld = np.arange(count) % 5 == 0
    reports = [
        format_report(
            row + 1, positions[row] + (time - 10) * velocities[row], time, speeds[row], courses[row], lengths[row]
        )
        for row in np.flatnonzero(~is_withheld)
        for time in rng.integers(-300, 300, 2)
    ]
    imaged = positions + velocities[:, :1] * [0, -70] + rng.normal(0, 30, (count, 2))
    detected_lengths = (lengths * rng.lognormal(0, 0.2, count)).tolist()

    result = match_reports(reports, imaged, detected_lengths, create_scene(viewing_geometry=NorthboundGeometry()))

    assert (
        np.mean(result.columns["mmsi"].fill_null(0).to_numpy()[~is_withheld] == 1 + np.flatnonzero(~is_withheld)) > 0.98
    )
    assert np.mean(result.columns["ais_status"].to_numpy()[is_withheld] == "dark") >= 0.95


def test_marginals_equal_enumeration_on_a_tree():
    rows, columns, odds = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 2, 2]), np.array([3, 9, 0.5, 20, 4])
    subsets = np.array(list(itertools.product([False, True], repeat=len(odds))))
    weights = np.array([odds[s].prod() * (len(set(rows[s])) == len(set(columns[s])) == s.sum()) for s in subsets])

    assert _compute_marginals(rows, columns, odds) == pytest.approx(weights @ subsets / weights.sum())
