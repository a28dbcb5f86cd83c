import numpy as np
import pytest

from sartrain.simulation.chips import PATCH_SIZE, create_classifier_examples, create_hull_example, find_peaks
from sartrain.simulation.networks import compute_ship_logits, estimate_hull_dimensions
from sartrain.simulation.sea import SeaSimulator
from sartrain.simulation.ships import sample_length, simulate_ship


@pytest.fixture(scope="module")
def ships():
    rng = np.random.default_rng(1)
    return [simulate_ship(rng, sample_length(rng, large_fraction=0.3)) for _ in range(150)]


def test_ship_image_has_the_hull_length_and_heading():
    rng, errors = np.random.default_rng(0), []
    for ship in (simulate_ship(rng, 250) for _ in range(20)):
        points = np.argwhere(ship.amplitude[1] > 0.2)[:, ::-1]
        direction = np.linalg.eigh(np.cov(points.T)).eigenvectors[:, 1]
        cosine = abs(direction @ [np.cos(ship.heading), np.sin(ship.heading)])
        errors.append([np.degrees(np.arccos(cosine)), abs(10 * np.ptp(points @ direction) - 250)])
    assert (np.median(errors, axis=0) < [8, 35]).all()


def test_sea_patches_are_normalized_by_their_local_mean():
    sea = SeaSimulator(np.random.default_rng(0), other_sensor_fraction=0.5, field_count=4)
    assert np.median([sea.simulate_patch(128).mean(axis=(1, 2)) for _ in range(15)]) == pytest.approx(1, abs=0.06)


def test_find_peaks_returns_one_candidate_for_each_bright_spot_in_any_band():
    power = np.ones((2, 64, 64), np.float32)
    power[0, 19:22, 29:32], power[1, 39:42, 39:42], power[0, 29:32, 49:52], power[0, :3, :3] = 100, 10, 4, 100
    rows, columns, contrasts_db = find_peaks(power, margin=8)
    assert (rows.tolist(), columns.tolist()) == ([20, 40], [30, 40]) and contrasts_db == pytest.approx([20, 10])


def test_packaged_classifier_is_calibrated_on_new_simulated_candidates(ships):
    sea = SeaSimulator(np.random.default_rng(2), other_sensor_fraction=0.25, field_count=12)
    chips, is_ship, offsets = create_classifier_examples(sea, ships, patch_count=200, ship_count=1000)
    probabilities = 1 / (1 + np.exp(-compute_ship_logits(chips) - offsets))
    assert 0.2 < is_ship.mean() < 0.8 and ((probabilities > 0.5) == is_ship).mean() > 0.94
    assert probabilities.sum() == pytest.approx(is_ship.sum(), rel=0.05)


def test_packaged_length_interval_covers_new_simulated_ships(ships):
    rng = np.random.default_rng(3)
    sea = SeaSimulator(rng, other_sensor_fraction=0, field_count=2)
    patches = [sea.simulate_patch(PATCH_SIZE) for _ in range(10)]
    chips, targets = map(np.stack, zip(*(create_hull_example(rng, ships, patches) for _ in range(300)), strict=True))
    hulls, lengths_m = estimate_hull_dimensions(chips), np.exp(targets[:, 0])
    assert 0.82 < ((hulls.length_low_m < lengths_m) & (lengths_m < hulls.length_high_m)).mean() < 0.97
    is_large = lengths_m > 100
    axis_errors = (hulls.axis_deg - np.degrees(np.arctan2(targets[:, 3], targets[:, 2])) / 2 + 90) % 180 - 90
    assert np.median(abs(axis_errors[is_large])) < 8
    assert np.median(abs(hulls.centre_offset - targets[:, 4:])[is_large]) < 1
