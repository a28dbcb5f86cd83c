from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sarprep import UserError
from sarprep.products.opening import open_raster
from sarprep.raster.names import parse_polarisation
from tests.sarprep.raster.support import (
    AMPLITUDE,
    ANGLE,
    COMPLEX,
    MASK,
    VH,
    VH_DB,
    VV,
    VV_DB,
    assert_grey_of,
    get_full_window,
    read_grey,
    write_bands,
)
from tests.support import create_speckled_image, write_file, write_tiff

CROSS_TERM = 0.5 * np.sqrt(VV * VH) * COMPLEX / abs(COMPLEX)
RGB = np.dstack([create_speckled_image(seed)[0] for seed in range(3)])


@pytest.mark.parametrize(
    ("bands", "names", "expected"),
    [
        ([ANGLE, MASK, VV_DB], (), {"band 3": VV}),
        ([VH_DB, VV_DB, ANGLE], (), {"band 2": VV, "band 1": VH}),
        ([VV_DB - VH_DB, VV_DB, VH_DB], (), {"band 2": VV, "band 3": VH}),
        ([VV_DB, VH_DB, VH_DB - VV_DB], ("b1", "b2", "b3"), {"b1": VV, "b2": VH}),
        ([VV_DB, VH_DB + 7], (), {"band 1": VV}),  # two dates
        ([VV_DB, VV], (), {"band 1": VV}),
        ([VH, CROSS_TERM.real, CROSS_TERM.imag, VV], (), {"band 4": VV, "band 1": VH}),
        ([VV, CROSS_TERM.real, CROSS_TERM.imag, VH], ("C11", "C12_real", "C12_imag", "C22"), {"C11": VV, "C22": VH}),
        ([VV_DB, VH_DB, VV_DB - VH_DB, ANGLE], ("VV", "VH", "VV/VH", "angle"), {"VV": VV, "VH": VH}),
        ([VH_DB, MASK, VV_DB], ("Sigma0_VH_db", "mask_VV", "Sigma0_VV_db"), {"VV": VV, "VH": VH}),
        ([VH_DB, VV_DB], ("HV", "HH"), {"HH": VV, "HV": VH}),
        ([np.sqrt(VV), VV], ("Amplitude_VV", "Intensity_VV"), {"VV": VV}),
        ([COMPLEX.real, COMPLEX.imag], (), {"band 1": abs(COMPLEX) ** 2}),
        ([COMPLEX.real, COMPLEX.imag, np.angle(COMPLEX)], ("i_VV", "q_VV", "Phase_VV"), {"VV": abs(COMPLEX) ** 2}),
    ],
)
def test_only_backscatter_is_read_with_the_co_polarised_band_first(bands, names, expected):
    with open_raster(write_bands(bands, names)) as raster:
        assert raster.band_names == tuple(expected)
        np.testing.assert_allclose(raster.read_power(get_full_window(raster)), list(expected.values()), rtol=1e-4)
        assert_grey_of(raster.read_grey(get_full_window(raster)), np.mean(list(expected.values()), axis=0))


def test_grey_bands_share_one_reference_and_a_selection_has_its_own():
    with open_raster(write_bands([VV_DB, VH_DB], ("VV", "VH"))) as raster:
        window = get_full_window(raster)
        assert_grey_of(raster.read_grey_bands(window), np.array([VV, VH]), reference=np.median(VV + VH) / 2)
        assert_grey_of(raster.select_bands(["VH"]).read_grey(window), VH)
        assert len(raster.read_values(window)) == 2
        with pytest.raises(UserError, match="VV, VH, not HH"):
            raster.select_bands(["HH"])


def test_conversion_key_that_caches_store_is_stable():
    with open_raster(write_bands([VH_DB, MASK, VV_DB], ("VH", "mask", "VV"))) as raster:
        assert raster.conversion_key == "Bands(positions=(0, 2), kind='backscatter') False"


def test_8_bit_bands_are_mixed_only_if_they_are_colours():
    bands = np.uint8([RGB[..., 0], MASK, ANGLE])
    assert np.array_equal(read_grey(write_tiff(Path("a.tif"), bands, photometric="MINISBLACK")), bands[0])
    assert np.array_equal(read_grey(write_file(Path("b.tif"), RGB)), Image.fromarray(RGB).convert("L"))


def test_band_option_takes_a_number_or_a_polarisation():
    path = write_bands([VV_DB, VH_DB], ("Gamma0_VV", "Gamma0_VH"))
    for band in (2, "2", "vh"):
        assert_grey_of(read_grey(path, band), VH)


@pytest.mark.parametrize(
    ("bands", "names", "band", "message"),
    [
        ([VV_DB, VH_DB], ("VV", "VH"), "HH", "has VV, VH, not HH"),
        ([VV_DB, VH_DB], (), 3, "out of range"),
        ([VV_DB, VH_DB], (), 0, "number from 1"),
        ([VV_DB, VH_DB], (), "red", "number from 1"),
        ([VV_DB, VH_DB], (), "VH", "No band"),
        ([-ANGLE, MASK], (), None, r"which band of stack\.tif.*--band"),
        ([VV_DB, VH_DB], ("S1A_20220612T173329_VV", "S1A_20220624T173330_VV"), None, "stacks 2 dates"),
        ([VV_DB] * 17, (), None, "17 bands"),
    ],
)
def test_invalid_band_selection_is_refused(bands, names, band, message):
    with pytest.raises(UserError, match=message):
        read_grey(write_bands(bands, names), band)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_band_option_selects_a_colour_channel(suffix):
    with Image.open(path := write_file(Path(f"a.{suffix}"), RGB)) as image:
        assert np.array_equal(read_grey(path, 2), np.asarray(image)[..., 1])


def test_tiff_pages_are_bands():
    pages = [Image.fromarray(values) for values in (AMPLITUDE, AMPLITUDE[::-1].copy(), AMPLITUDE[:9, :9].copy())]
    pages[0].save("pages.tif", save_all=True, append_images=pages[1:])
    assert_grey_of(read_grey("pages.tif", 2), AMPLITUDE[::-1].astype(float) ** 2)
    with pytest.raises(UserError, match="has 2 bands"):
        read_grey("pages.tif", 3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Sigma0_VH_db", "VH"),
        ("sigmaHH", "HH"),
        ("HVHV", "HV"),
        ("IW_VV+VH_VH_(Raw)", "VH"),
        ("VV/VH", None),
        ("vhf", None),
    ],
)
def test_parse_polarisation(name, expected):
    assert parse_polarisation(name) == expected
