from pathlib import Path

import cv2
import numpy as np
import pytest

from sarprep import UserError
from sarprep.geometry.windows import Window
from sarprep.products.opening import open_raster
from sarprep.raster.radiometry import GreyRule, compute_grey, invert_grey
from tests.sarprep.raster.support import (
    AMPLITUDE,
    COMPLEX,
    VH,
    VV,
    VV_DB,
    assert_grey_of,
    get_full_window,
    read_grey,
    write_bands,
)
from tests.support import write_tiff

POWER = AMPLITUDE.astype(float) ** 2
DECIBELS = 10 * np.log10(POWER / 1e7)


@pytest.mark.parametrize(
    ("values", "units"),
    [
        (AMPLITUDE, None),
        (AMPLITUDE.astype("f4") / 1e4, "amplitude"),
        (POWER, "power"),
        (DECIBELS.astype("f4"), None),
        (DECIBELS.astype("f4") + 70, "db"),
        (np.rint(100 * DECIBELS).astype("i2"), None),
        (np.rint(100 * DECIBELS).astype("i2"), "db"),
        (np.rint(1000 * DECIBELS).astype("i4"), None),
        ((100 * DECIBELS).astype("f4"), None),
        ((AMPLITUDE * np.exp(1j * AMPLITUDE)).astype("c8"), None),
        (np.stack([AMPLITUDE, AMPLITUDE // 4]), None),
    ],
)
def test_all_units_and_dtypes_give_the_same_grey(values, units):
    assert_grey_of(read_grey(write_tiff(Path("a.tif"), values), units=units), POWER)


def test_16_bit_png_keeps_its_low_byte():
    amplitude = AMPLITUDE // 64 + 1
    cv2.imwrite("a.png", np.dstack([amplitude] * 3))
    assert_grey_of(read_grey("a.png"), amplitude.astype(float) ** 2)


@pytest.mark.parametrize(
    ("values", "units", "fill", "profile"),
    [
        (POWER, "power", np.nan, {}),
        (POWER, "power", 0, {}),
        (POWER, "power", 7e7, {"nodata": 7e7}),
        (POWER, "power", -9999, {}),
        (DECIBELS, None, -9999, {}),
        (DECIBELS, None, 0, {}),
        (np.rint(100 * DECIBELS).astype("i2"), None, -32768, {}),
        (np.rint(100 * DECIBELS).astype("i2"), None, 0, {}),
    ],
)
def test_nodata_is_black_and_does_not_change_the_reference(values, units, fill, profile):
    padded = np.pad(values, ((0, 0), (90, 0)), constant_values=fill)
    grey = read_grey(write_tiff(Path("a.tif"), padded, **profile), units=units)
    assert not grey[:, :90].any()
    assert_grey_of(grey[:, 90:], POWER)


def test_zero_decibels_inside_the_image_is_a_measurement():
    assert read_grey(np.where(VV_DB > 0, 0, VV_DB))[VV_DB > 0].min() > 180


def test_ambiguous_units_are_refused_unless_the_band_name_states_them():
    with pytest.raises(UserError, match=r"stack\.tif.*--units"):
        read_grey(write_bands([VV]))
    for name in ("Intensity_VV", "Sigma0_VV", "gamma0"):
        assert_grey_of(read_grey(write_bands([VV], [name])), VV)


def test_stated_units_take_precedence_over_the_option():
    assert_grey_of(read_grey(write_bands([VV_DB]), units="power"), VV)
    assert_grey_of(read_grey(write_bands([VV], ["Intensity_VV"]), units="amplitude"), VV)
    assert_grey_of(read_grey(write_bands([COMPLEX], dtype="c8"), units="db"), abs(COMPLEX) ** 2)


@pytest.mark.parametrize(
    ("bands", "names", "dtype", "units", "message"),
    [
        ([VV], (), "f4", "db", "cannot be --units db"),
        ([AMPLITUDE], (), "u2", "db", "cannot be --units db"),
        ([VV_DB], (), "i2", "power", "cannot be --units power"),
        ([AMPLITUDE], ["VV_dB"], "u2", None, "metadata states decibels"),
        ([AMPLITUDE, np.full(VV.shape, 65535)], (), "u2", None, "rescaled layers"),
        ([VV_DB, VH], ["VV", "VH"], "f4", None, "not all in the same units"),
    ],
)
def test_implausible_units_are_refused(bands, names, dtype, units, message):
    with pytest.raises(UserError, match=message):
        read_grey(write_bands(bands, names, dtype), units=units)


def test_recorded_reference_applies_only_to_the_same_calibration():
    rule = GreyRule(reference_db=-17, units="power", dtype="float32")
    with open_raster(write_bands([VV]), rule) as raster:
        assert_grey_of(raster.read_grey(get_full_window(raster)), VV, reference=10**-1.7)
    with open_raster(write_bands([1e5 * VV]), rule) as raster:
        assert_grey_of(raster.read_grey(get_full_window(raster)), VV)


def test_invert_grey_is_the_inverse_of_compute_grey():
    power = invert_grey(np.arange(255, dtype=np.uint8), GreyRule()) / 100
    assert compute_grey(power, GreyRule(), -20).tolist() == list(range(255))


@pytest.mark.parametrize("shape", [(8, 1_700_000), (40_000, 8)])
def test_level_of_a_very_thin_image(shape):
    with open_raster(np.resize(VV_DB.astype("f4"), shape)) as raster:
        assert raster.level_db == pytest.approx(np.median(VV_DB), abs=1)


@pytest.mark.parametrize(
    ("name", "units"),
    [("db-vv-vh-float32.tif", "db"), ("grd-gcps-uint16.tiff", "amplitude"), ("slc-complex-int16.tiff", "amplitude")],
)
def test_real_scenes_have_their_median_at_grey_32(name, units, real_data):
    with open_raster(real_data / f"scenes/s1-{name}") as raster:
        grey = raster.read_grey(Window(0, 0, raster.height, raster.width))
    assert raster.units == units and np.median(grey[grey > 0]) == pytest.approx(32, abs=2)
