import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
from lxml import etree

from sarprep import UserError
from sarprep.geo.geoid import compute_geoid_heights
from sarprep.geo.polygons import parse_area
from sarprep.products.discovery import find_product, find_products
from sarprep.products.opening import open_product, open_raster, require_applicable_options
from tests.sarprep.geo.support import FIRST_LINE_TIME, solve_zero_doppler
from tests.sarprep.products.layouts import (
    BROWSER_NAME,
    LINE_INTERVAL_S,
    MAP_GRID,
    compute_lonlat,
    format_elements,
    write_annotations,
    write_ceos_image,
    write_dimap,
    write_earth_engine_tiles,
    write_geotiff,
    write_netcdf,
    write_safe,
)
from tests.sarprep.raster.support import (
    AMPLITUDE,
    ANGLE,
    SHIP_GAIN,
    VH,
    VV,
    VV_DB,
    assert_grey_of,
    get_full_window,
    read_grey,
    write_bands,
)
from tests.support import create_speckled_image, write_file, write_tiff

BROWSER_PREFIX = BROWSER_NAME.format("VV", "VH")


def read_power(source, **options):
    with open_raster(source, **options) as raster:
        return raster.read_power(get_full_window(raster))


def test_array_gives_what_a_file_gives():
    for dtype in ("f2", ">f4", ">f8", np.longdouble):
        assert_grey_of(read_grey(VV_DB.astype(dtype)), VV)
    for dtype in (">u2", ">i4", "i8"):
        assert_grey_of(read_grey(AMPLITUDE.astype(dtype)), AMPLITUDE.astype(float) ** 2)
    assert_grey_of(read_grey(np.dstack([ANGLE, VV_DB])), VV)
    assert not read_grey(np.ma.masked_where(SHIP_GAIN > 1, VV_DB))[SHIP_GAIN > 1].any()
    rgba = np.dstack([*(create_speckled_image(seed)[0] for seed in range(3)), np.uint8(255 * (SHIP_GAIN == 1))])
    for array in (rgba, rgba[..., :3]):
        assert np.array_equal(read_grey(array), read_grey(write_file(Path("a.png"), array)))


@pytest.mark.parametrize("array", [VV[:3], VV[0], VV[:0], VV > 0, VV.astype(str)])
def test_invalid_array_is_refused(array):
    with pytest.raises(UserError, match="array"):
        read_grey(array)


def test_area_determines_the_level():
    decibels = np.hstack([np.tile(VV_DB, 3), np.tile(VV_DB + 10, 9)])
    area = parse_area(compute_lonlat([(10, 40), (60, 5)]).ravel())
    with open_product(write_bands([decibels], **MAP_GRID), area=area) as product:
        assert product.raster.level_db == pytest.approx(np.median(VV_DB), abs=0.2)


def test_option_that_applies_to_no_input_is_refused():
    decibels, linear = write_bands([VV_DB], path="a.tif"), write_bands([VV, VH], path="b.tif")
    picture = write_file(Path("c.png"), create_speckled_image(0)[0])
    require_applicable_options([decibels, picture, linear], 2, "power")
    require_applicable_options([decibels], 1, "db")
    require_applicable_options(["missing.tif"], 2, "db")
    for source, band, units, message in (
        (decibels, None, "power", r"--units power applies to no input: a\.tif holds db"),
        (picture, None, "db", "8-bit"),
        (decibels, 2, None, "--band 2 applies to no input"),
        (picture, "VH", None, "--band VH applies to no input"),
    ):
        with pytest.raises(UserError, match=message):
            require_applicable_options([source], band, units)


@pytest.mark.parametrize(("dtype", "full_scale"), [("u2", 65535), ("f4", 1)])
def test_browser_layers_are_decoded(dtype, full_scale):
    def write_layer(name, values):
        bands = np.array([values.clip(0, 1), np.arange(64) >= np.full((48, 1), 9)]) * full_scale
        return write_bands(bands, dtype=dtype, path=f"{BROWSER_PREFIX}_{name}.tiff")

    (power,) = read_power(write_layer("VV_-_decibel_gamma0", 1 + VV_DB / 20))
    assert not power[:, :9].any()
    np.testing.assert_allclose(power[:, 9:], VV.clip(0.01, 1)[:, 9:], rtol=1e-3)
    (power,) = read_power(write_layer("VV_(Raw)", VV))
    np.testing.assert_allclose(power[:, 9:] / full_scale, VV.clip(0, 1)[:, 9:], atol=2e-5)
    with pytest.raises(UserError, match="visualisation"):
        read_power(write_layer("SAR_urban", VV))


def test_dimap_header_supplies_nodata_and_scale():
    band_info = format_elements(NO_DATA_VALUE_USED="true", NO_DATA_VALUE=7.0, SCALING_FACTOR=0.5)
    header_path = write_dimap(Path(), {"VV": np.where(SHIP_GAIN > 1, 7, VV)}, "power", extra_band_info=band_info)
    np.testing.assert_allclose(read_power(header_path)[0], np.where(SHIP_GAIN > 1, 0, VV / 2), rtol=1e-6)


def test_missing_tile_of_a_split_export_is_nodata():
    write_earth_engine_tiles(Path("set"), {"VV": VV}, None, tile_side=32)
    min(Path("set").iterdir()).unlink()
    with open_product("set") as product:
        (power,) = product.raster.read_power(get_full_window(product.raster))
        assert product.transform == tuple(MAP_GRID["transform"])[:6] and not power[:32, :32].any()
    np.testing.assert_allclose(power[32:], VV[32:], rtol=2e-3)


def test_truncated_classic_netcdf_is_refused():
    path = write_netcdf(Path("set"), {"VV": VV, "VH": VH}, "power")
    os.truncate(path, path.stat().st_size * 8 // 10)
    with pytest.raises(UserError, match=r"openEO\.nc is truncated"):
        read_power("set")


def test_alos2_ceos_image_is_read():
    write_ceos_image(Path("set/IMG-HH-ALOS2434561080-220612-FBDR1.5GUA"), AMPLITUDE)
    with open_product("set") as product:
        assert (product.product_type, product.raster.band_names) == ("ALOS-2", ("HH",))
        assert np.array_equal(product.raster.read_values(get_full_window(product.raster))[0], AMPLITUDE)


def test_dssdd_bands_are_named():
    path = write_bands([VH, VV - VH, VH - VV, VV], path="originalTIF/test/000001.tif")
    with open_raster(path) as raster:
        assert raster.band_names == ("VV", "VH")
        np.testing.assert_allclose(raster.read_power(get_full_window(raster)), [VV, VH], rtol=1e-6)


def test_burst_slc_is_refused_for_search():
    header_path = write_dimap(Path("dimap"), {"VV": VV}, "power")
    bursts = '<MDElem name="burstList"><MDElem name="burst"/><MDElem name="burst"/></MDElem></Dimap_Document>'
    header_path.write_text(header_path.read_text().replace("</Dimap_Document>", bursts))
    with rasterio.open(renamed_path := write_bands([AMPLITUDE], dtype="c8"), "r+") as dataset:
        dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION="Sentinel-1A IW SLC L1")
    for path in (write_safe(Path(), {"VV": VV}, level="iw1-slc"), header_path, renamed_path):
        with open_product(path) as product, pytest.raises(UserError, match=r"burst SLC.*GRD"):
            product.validate_for_search()
    with open_product(write_safe(Path("stripmap"), {"VV": VV}, level="s3-slc")) as product:
        product.validate_for_search()


def test_each_line_has_its_own_time_if_the_product_is_annotated():
    safe, pixels = write_safe(Path(), {"VV": VV}), np.array([[3, 0.5], [9, 40.5]])
    with open_product(safe) as product:
        assert product.compute_times(pixels).tolist() == [FIRST_LINE_TIME.replace(microsecond=0)] * 2
        assert not product.viewing_geometry.is_exact
    with open_product(write_annotations(safe)) as product:
        elapsed = product.compute_times(pixels) - np.datetime64(FIRST_LINE_TIME)
        assert elapsed / np.timedelta64(1, "s") == pytest.approx([0, 40 * LINE_INTERVAL_S])
        assert product.viewing_geometry.is_exact


def test_annotated_product_is_placed_on_the_geoid():
    safe, pixels = write_safe(Path(), {"VV": VV}), np.array([[20.0, 30]])
    with open_product(safe) as product:
        (ellipsoid_point,) = product.georeference.to_lonlat(pixels)
    with open_product(write_annotations(safe)) as product:
        (sea_point,) = product.georeference.to_lonlat(pixels + 0.5)
    (geoid_height_m,) = compute_geoid_heights(sea_point[None])
    difference = np.subtract(solve_zero_doppler(sea_point, geoid_height_m), solve_zero_doppler(ellipsoid_point))
    assert geoid_height_m > 35 and (abs(difference) < (2e-4, 0.2)).all()  # the same time and slant range


def test_polarisation_files_on_different_grids_are_refused_unless_one_is_selected():
    write_bands([VV_DB], path="set/a_VV.tif")
    write_bands([VV_DB[:30]], path="set/a_VH.tif")
    with pytest.raises(UserError, match=r"different pixel grids.*--band"):
        read_power("set")
    assert read_power(*find_products("set", "VH")).shape == (1, 30, 64)


def test_truncated_annotation_is_refused():
    safe = write_annotations(write_safe(Path(), {"VV": VV}))
    os.truncate(next(safe.glob("annotation/*")), 900)
    with open_product(safe) as product, pytest.raises(UserError, match=r"Cannot read .*annotation/s1a"):
        product.compute_times(np.zeros((1, 2)))


def test_ambiguity_offsets_follow_the_track():
    pixels = np.array([[5.0, 5]])
    with open_product(write_safe(Path(), {"VV": VV})) as product:
        columns, rows = product.compute_ambiguity_offsets(pixels)[0].T
        assert not columns.any() and 440 < rows.min() < 460 and 580 < rows.max() < 610
    write_geotiff(Path("map"), {"VV": VV}, "db")
    with open_product("map") as product:
        columns, rows = product.compute_ambiguity_offsets(pixels)[0].T
        assert np.degrees(np.arctan2(columns, -rows)) == pytest.approx(-11.5, abs=2)  # from grid north
    with open_product(write_bands([VV_DB], **MAP_GRID)) as product:
        assert product.compute_ambiguity_offsets(pixels) is None


@pytest.fixture(scope="module")
def real_safe(real_data, tmp_path_factory):
    """The metadata of a real GRD product, with small images."""
    safe = tmp_path_factory.mktemp("real") / "product.SAFE"
    with tarfile.open(real_data / "scenes/s1-grd-north-sea-metadata.tar.xz") as archive:
        archive.extractall(safe, filter="data")
    for path in safe.glob("annotation/*.xml"):
        write_tiff(safe / f"measurement/{path.stem}.tiff", AMPLITUDE)
    return safe


def test_real_orbit_reproduces_the_times_of_the_geolocation_grid(real_safe):
    points = etree.parse(next(real_safe.glob("annotation/*vv*"))).findall(".//geolocationGridPoint")
    lonlat = np.array([[float(point.findtext(tag)) for tag in ("longitude", "latitude")] for point in points])
    expected = np.array([point.findtext("azimuthTime") for point in points], "datetime64[us]")
    with open_product(real_safe) as product:
        geometry = product.viewing_geometry
    assert abs(geometry.compute_zero_doppler_times(lonlat) - expected).max() < np.timedelta64(1, "ms")
    assert [round(swath.prf_hz) for swath in geometry.swaths] == [1717, 1452, 1686]
    lengths_m = np.linalg.norm(geometry.compute_ambiguity_offsets_m(lonlat), axis=2)
    assert lengths_m.min() > 4400 and lengths_m.max() < 6000


def test_real_calibration_and_noise_tables(real_safe):
    (product,) = find_products(real_safe, "VH")
    vector = etree.parse(next(real_safe.glob("annotation/calibration/calibration*vh*"))).find(".//calibrationVector")
    amplitudes = np.array(vector.findtext("sigmaNought").split(), float)
    with open_product(product) as opened:
        calibration = opened.calibration["VH"]
    gains = calibration.interpolate_gain(np.array([0]), np.array([0, 20, 40]))
    assert gains[0] == pytest.approx(np.array([amplitudes[0], amplitudes[:2].mean(), amplitudes[1]]) ** -2, rel=1e-5)
    noise = calibration.interpolate_noise(np.array([0]), np.array([0, 40]))
    assert noise[0] == pytest.approx(np.array([3111.956, 3054.187]) * 1.024329, rel=1e-5)  # as the file has them
    rows, columns = np.arange(0, 16683, 500), np.arange(500, 25600, 500)
    nesz_db = 10 * np.log10(calibration.interpolate_noise(rows, columns) * calibration.interpolate_gain(rows, columns))
    assert nesz_db.min() > -31 and nesz_db.max() < -20  # the mission's specification is -22 dB
    assert len(product.list_files()) == 4 and find_product(product.path) == product
