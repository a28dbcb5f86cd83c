import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from sartrain.scenes.clutter import compute_peak_power, convert_to_db, estimate_clutter


def simulate_speckle(seed=0, looks=4, side=320):
    return np.random.default_rng(seed).gamma(looks, 1 / looks, (1, side, side)).astype("f4")


def test_level_and_peaks_equal_scipy():
    power = simulate_speckle() * np.geomspace(1, 30, 320, dtype="f4")
    means = power[0].reshape(40, 8, 40, 8).mean(axis=(1, 3))
    expected = ndimage.maximum_filter(ndimage.median_filter(means, 9), 3)
    difference_db = convert_to_db(estimate_clutter(power).sea_level[0] / expected)
    assert np.abs(difference_db[5:-5, 5:-5]).max() < 0.13
    smoothed = sliding_window_view(np.pad(power[0], 1, "reflect"), (3, 3)).mean(axis=(2, 3))
    np.testing.assert_allclose(compute_peak_power(power)[0], smoothed.reshape(40, 8, 40, 8).max(axis=(1, 3)), 1e-5)


@pytest.mark.parametrize("gain", [0, 0.03, 1000], ids=["no-data", "slick", "ships"])
def test_outliers_in_a_quarter_of_the_cells_do_not_move_the_level(gain):
    is_outlier = np.random.default_rng(1).random((40, 40)) < 0.25
    power = simulate_speckle() * np.where(is_outlier, np.float32(gain), 1).repeat(8, 0).repeat(8, 1)
    offshore = np.zeros((40, 40), bool), np.ones((40, 40), bool)
    level_db = convert_to_db(estimate_clutter(power, *offshore).sea_level[0])
    assert np.abs(level_db[4:-4, 4:-4][~is_outlier[4:-4, 4:-4]]).max() < 0.8


@pytest.mark.parametrize("looks", [1, 4, 16])
def test_false_alarm_rate_is_low_on_any_speckle_and_at_a_front(looks):
    power = simulate_speckle(looks=looks, side=800) * np.where(np.arange(800) < 403, np.float32(1), 30)
    clutter = estimate_clutter(power)
    assert clutter.is_candidate.mean() < 1e-3 and clutter.is_water.mean() > 0.99


def test_statistics_do_not_depend_on_the_window():
    power = simulate_speckle(side=512) * np.geomspace(1, 10, 512, dtype="f4")
    whole, part = estimate_clutter(power), estimate_clutter(power[:, 96:416, 128:448])
    for name in ("sea_level", "peak_db", "is_candidate", "is_water"):
        np.testing.assert_array_equal(getattr(part, name)[..., 8:-8, 8:-8], getattr(whole, name)[..., 20:44, 24:48])


def test_textured_land_takes_the_level_of_the_water():
    fields = np.random.default_rng(1).lognormal(np.log(20), 0.8, (40, 40)).repeat(8, 0).repeat(8, 1)
    clutter = estimate_clutter(simulate_speckle() * np.where(np.arange(320) < 240, 1, fields).astype("f4"))
    assert (np.abs(convert_to_db(clutter.sea_level[..., 30:])) < 2).mean() > 0.9
    assert clutter.is_water[:, :30].all() and clutter.is_water[:, 30:].mean() < 0.1


def test_thermal_noise_bounds_the_level_in_a_dark_border():
    power = simulate_speckle() * 1e-3
    power[0, 100:103, 100:103] = 0.5
    assert estimate_clutter(power).is_candidate.any()
    assert not estimate_clutter(power, noise_power=np.ones((1, 40, 40), "f4")).is_candidate.any()
