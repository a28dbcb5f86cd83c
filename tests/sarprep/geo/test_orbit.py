import json

import numpy as np
import pytest

from sarprep.geo.geodesy import apply_offsets_m
from sarprep.geo.geoid import compute_geoid_heights
from sarprep.geo.orbit import SENTINEL_1_WAVELENGTH_M, Swath, ViewingGeometry
from tests.sarprep.geo.support import (
    FIRST_LINE_TIME,
    GEOD,
    TO_ECEF,
    compute_satellite_position,
    compute_satellite_velocity,
    create_state_vectors,
    solve_zero_doppler,
)

GEOMETRY = ViewingGeometry(FIRST_LINE_TIME, create_state_vectors())
LONLAT = np.array([[4.0, 53.0], [5.5, 54.0], [7.0, 53.5]])  # near, middle and far range


def test_zero_doppler_times_equal_the_oracle():
    elapsed = GEOMETRY.compute_zero_doppler_times(LONLAT) - np.datetime64(FIRST_LINE_TIME)
    assert elapsed / np.timedelta64(1, "s") == pytest.approx(
        [solve_zero_doppler(point)[0] for point in LONLAT], abs=1e-4
    )


@pytest.mark.parametrize("course", [0, 80, 200, 260])
def test_displaced_position_has_the_zero_doppler_time_of_the_moving_ship(course):
    velocities = np.tile(8 * np.array([np.sin(np.radians(course)), np.cos(np.radians(course))]), (3, 1))
    imaged_lonlat = apply_offsets_m(LONLAT, GEOMETRY.compute_doppler_displacement(LONLAT, velocities))
    for true_point, imaged_point in zip(LONLAT, imaged_lonlat, strict=True):
        next_point = GEOD.fwd(*true_point, course, 8)[:2]
        ecef_velocity = np.subtract(TO_ECEF.transform(*next_point, 0), TO_ECEF.transform(*true_point, 0))
        seconds, slant_range_m = solve_zero_doppler(true_point, target_velocity=ecef_velocity)
        imaged_seconds, imaged_range_m = solve_zero_doppler(imaged_point)
        assert imaged_seconds == pytest.approx(seconds, abs=5e-4)  # 3 m along the track
        assert imaged_range_m == pytest.approx(slant_range_m, abs=3)


@pytest.mark.parametrize("height_m", [-100, 45])
def test_height_displacement_preserves_time_and_slant_range(height_m):
    shifted_lonlat = apply_offsets_m(LONLAT, GEOMETRY.compute_height_displacement(LONLAT, np.full(3, height_m)))
    for point, shifted_point in zip(LONLAT, shifted_lonlat, strict=True):
        difference = np.subtract(solve_zero_doppler(shifted_point, height_m), solve_zero_doppler(point))
        assert (abs(difference) < (2e-4, 0.2)).all()


def test_ambiguity_has_a_doppler_frequency_of_one_prf():
    geometry = ViewingGeometry(FIRST_LINE_TIME, create_state_vectors(), (Swath(1600, 0, 90),))
    for point, offsets_m in zip(LONLAT, geometry.compute_ambiguity_offsets_m(LONLAT), strict=True):
        seconds, slant_range_m = solve_zero_doppler(point)
        source = TO_ECEF.transform(*apply_offsets_m(point, offsets_m)[0], 0)
        range_rate = (
            (source - compute_satellite_position(seconds)) @ compute_satellite_velocity(seconds) / slant_range_m
        )
        assert 2 * range_rate / SENTINEL_1_WAVELENGTH_M == pytest.approx(1600, rel=0.003)


def test_nominal_orbit_approximates_the_exact_one():
    nominal, velocities = ViewingGeometry(FIRST_LINE_TIME), np.tile([8.0, 0], (3, 1))
    exact_offsets_m = GEOMETRY.compute_ambiguity_offsets_m(LONLAT)[:, :1]
    errors_m = np.linalg.norm(nominal.compute_ambiguity_offsets_m(LONLAT) - exact_offsets_m, axis=2)
    assert errors_m.min(axis=1).max() < 30
    expected, actual = (each.compute_doppler_displacement(LONLAT, velocities) for each in (GEOMETRY, nominal))
    assert (np.linalg.norm(actual - expected, axis=1) < 0.35 * np.linalg.norm(expected, axis=1)).all()


def test_nominal_orbit_descends_at_dawn():
    offsets_m = ViewingGeometry(FIRST_LINE_TIME.replace(hour=5)).compute_ambiguity_offsets_m(LONLAT)
    assert (offsets_m < 0).all()  # to the south-south-west


def test_geometry_round_trips_through_json():
    assert ViewingGeometry.from_dict(json.loads(json.dumps(GEOMETRY.to_dict()))) == GEOMETRY


def test_geoid_heights_match_the_15_minute_grid():
    lonlat = np.array([[3.25, 53.5], [78.75, 4.75], [-118.25, 33.75], [179.75, -17.25], [-180.25, -17.25]])
    assert compute_geoid_heights(lonlat) == pytest.approx([41.87, -106.99, -36.28, 50.93, 50.93], abs=1.5)
