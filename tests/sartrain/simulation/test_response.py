import numpy as np
import pytest

from sartrain.simulation.response import compute_responses, simulate_speckle


@pytest.mark.parametrize(("resolution", "alpha"), [(2.0, 0.75), (2.3, 0.68)])
def test_response_matches_closed_form_of_hamming_window(resolution, alpha):
    u = (np.arange(41) - 20 - 3.3) / resolution
    expected = (alpha * np.sinc(u) + (1 - alpha) / 2 * (np.sinc(u - 1) + np.sinc(u + 1))) / alpha
    np.testing.assert_allclose(compute_responses(np.array([3.3]), 41, resolution, alpha)[:, 0], expected, atol=0.015)


def test_defocus_spreads_energy_over_its_length():
    focused, defocused = np.abs(compute_responses(np.zeros(2), 101, 2.2, 1, np.array([0, 30]))).T ** 2
    assert defocused.sum() == pytest.approx(focused.sum(), rel=0.02)
    assert np.ptp(np.flatnonzero(defocused > defocused.max() / 4)) == pytest.approx(30, abs=3)


@pytest.mark.parametrize("look_count", [1, 5])
def test_speckle_has_the_requested_equivalent_look_count(look_count):
    power = simulate_speckle(np.random.default_rng(0), 256, look_count, (2.2, 2.0), 0.75)
    assert power.mean() ** 2 / power.var() == pytest.approx(look_count, rel=0.06)
