"""`detect_scene` with the pretrained model: inputs, masks, pixel sizes and positions."""

import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

import sartrain
from sarprep import UserError
from sarprep.raster.gdal import GdalRaster
from sartrain.inference.engine import Engine
from sartrain.inference.tiling import ArraySource
from sartrain.runs.backends import create_backend
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.demo import SHIP_COUNT, write_demo_scene
from sartrain.scenes.detection import detect_scene, detect_scenes
from tests.sartrain.scenes.support import (
    DOVER,
    OPEN_SEA,
    TO_LONLAT,
    UTM,
    convert_to_lonlat,
    create_hull,
    detect,
    match_ships,
    open_ships,
    simulate_sea,
    write_rectangle,
    write_scene,
)
from tests.support import write_file, write_tiff

GEOD = pyproj.Geod(ellps="WGS84")
CENTRES = [(100, 100), (300, 100), (500, 100)]


def test_config_and_result_survive_pickling():
    path = write_scene(simulate_sea(200, 600, CENTRES))
    area = write_rectangle("area.geojson", 0, 0, 400, 200)
    config = SceneConfig(open_ships(), area=area, device="cpu", keep_overview=True, keep_chips=True)
    expected = detect_scene(config, path)
    result = pickle.loads(pickle.dumps(detect_scene(pickle.loads(pickle.dumps(config)), path)))
    assert match_ships(result, CENTRES) == [0, 1] and result.footprint.equals(expected.footprint)
    np.testing.assert_equal(result.columns, expected.columns)
    assert json.loads(json.dumps(result.search)) == expected.search


def test_plain_image_gives_the_detections_that_eval_scores():
    image = simulate_sea(300, 600, CENTRES, level=25).clip(0, 255).astype(np.uint8)
    config = SceneConfig(open_ships(), threshold=0.02, device="cpu")
    (expected,) = Engine(create_backend(config.run, "cpu"), config.tiler).detect([ArraySource(image)], 0.02)
    assert len(expected) >= len(CENTRES)
    np.testing.assert_equal(detect_scene(config, image).instances.get_fields(), expected.get_fields())


def test_any_exception_costs_only_its_own_input(monkeypatch):
    read_values = GdalRaster.read_values

    def fail_on_narrow_raster(raster, window):
        return 1 / 0 if raster.width == 64 else read_values(raster, window)

    monkeypatch.setattr(GdalRaster, "read_values", fail_on_narrow_raster)
    sources = ["missing.tif", write_scene(simulate_sea(64, 64)), simulate_sea(200, 200, CENTRES[:1])]
    results = dict(detect_scenes(SceneConfig(open_ships(), device="cpu"), sources))
    assert isinstance(results[0], UserError) and "missing.tif" in str(results[0])
    assert isinstance(results[1], UserError) and "scene.tif: ZeroDivisionError" in str(results[1])
    assert match_ships(results[2], CENTRES) == [0]


def test_overview_and_chips_map_to_file_pixels():
    values = cv2.resize(simulate_sea(200, 400, CENTRES[:2]), None, fx=2, fy=2)
    result = detect(write_scene(values, OPEN_SEA @ Affine.scale(0.5)), keep_overview=True, keep_chips=True)
    assert match_ships(result, 2 * np.array(CENTRES), 8) == [0, 1]
    for centre, chip in zip(result.instances.centres, result.chips, strict=True):
        for view in (chip, result.overview):
            column, row = ((centre - view.origin) * view.scale).astype(int)
            assert view.pixels[row, column] > 3 * np.median(view.pixels)


def test_coastline_keeps_ships_at_sea_and_in_port():
    centres = [(100, 100), (550, 200), (700, 700)]  # inland, in a dock, and at sea
    path = write_scene(simulate_sea(800, 800, centres), DOVER)
    result = detect(path)
    in_port, offshore = result.columns["shore_distance_m"][np.argsort(result.instances.boxes[:, 1])]
    assert match_ships(result, centres) == [1, 2] and in_port < 300 and 2500 < offshore < 4500
    is_covered = shapely.contains_xy(result.footprint, convert_to_lonlat(DOVER, centres))
    assert is_covered.tolist() == [False, True, True] and result.search["searched_km2"] < 50
    area_km2 = abs(GEOD.geometry_area_perimeter(result.footprint)[0]) / 1e6
    assert area_km2 == pytest.approx(result.search["searched_km2"], rel=0.03)
    unmasked = detect(path, land="none")
    assert match_ships(unmasked, centres) == [0, 1, 2] and "shore_distance_m" not in unmasked.columns


def test_demo_scene_gives_its_ships(tmp_path):
    assert len(detect(write_demo_scene(tmp_path)).instances) == SHIP_COUNT


def test_only_a_maritime_run_or_a_mask_file_masks_land():
    run = sartrain.open_run("ships")
    run.settings = run.settings.model_copy(update={"maritime": False})
    path = write_scene(simulate_sea(300, 300, CENTRES[:1]), DOVER)
    assert len(detect(path, run).instances) == 1 and len(detect(path).instances) == 0
    land = write_rectangle("land.geojson", -50, -50, 200, 250)
    assert match_ships(detect(write_scene(simulate_sea(200, 400, CENTRES[:2])), run, land=land), CENTRES) == [1]


@pytest.mark.parametrize(
    ("longitude", "latitude", "expected_km"),
    [(-123.39, -48.88, 2688), (179.99, -30, 140), (0, 89.99, 710)],
    ids=["Point Nemo", "antimeridian", "North Pole"],
)
def test_shore_distance_far_from_land(longitude, latitude, expected_km):
    crs = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    result = detect(write_scene(simulate_sea(400, 400, [(200, 200)]), Affine(10, 0, -2000, 0, -10, 2000), crs))
    assert result.columns["shore_distance_m"] / 1000 == pytest.approx([expected_km], rel=0.01, abs=12)


@pytest.mark.parametrize("mask_format", ["polygons", "raster"])
def test_land_mask_file(mask_format):
    if mask_format == "raster":
        mask = np.tile(np.arange(60) < 20, (20, 1)).astype("u1")
        land = write_scene(mask, OPEN_SEA @ Affine.scale(10), name="land.tif")
    else:
        land = write_rectangle("land.geojson", -50, -50, 200, 250)
    result = detect(write_scene(simulate_sea(200, 600, CENTRES)), land=land)
    assert match_ships(result, CENTRES) == [1, 2]
    assert sorted(result.columns["shore_distance_m"]) == pytest.approx([1000, 3000], abs=30)


def test_ship_centred_just_inside_the_shoreline_is_kept():
    land = write_rectangle("land.geojson", -50, -50, 302, 250)
    result = detect(write_scene(simulate_sea(200, 600, CENTRES[:2])), land=land)
    assert match_ships(result, CENTRES) == [1] and result.columns["shore_distance_m"].tolist() == [0]


@pytest.mark.parametrize("area_format", ["bounds", "file"])
def test_area_reads_only_the_windows_that_it_touches(area_format, monkeypatch):
    centres, windows, read_values = [(300, 100), (600, 100), (5000, 100)], [], GdalRaster.read_values
    path = write_scene(simulate_sea(200, 6000, centres))
    monkeypatch.setattr(GdalRaster, "read_values", lambda *args: windows.append(args[1]) or read_values(*args))
    bounds = ",".join(map(str, convert_to_lonlat(OPEN_SEA, [(200, 190), (450, 10)]).ravel()))
    area = bounds if area_format == "bounds" else write_rectangle("area.geojson", 200, 10, 450, 190)
    assert match_ships(detect(path, area=area, keep_overview=True), centres) == [0]
    assert max(window.left + window.width for window in windows) <= 1024


def test_invalid_options_are_rejected():
    line = json.dumps({"type": "LineString", "coordinates": [[0, 0], [1, 1]]})
    for options, message in (
        ({"area": "3,52,4"}, "west,south,east,north"),
        ({"area": "3,53,4,52"}, "west,south,east,north"),
        ({"land": "coast.shp"}, "coast.shp"),
        ({"land": write_file(Path("line.geojson"), line)}, "no polygons"),
        ({"land": write_file(Path("bad.gpkg"), "text")}, "Cannot read"),
        ({"pixel_size": 0}, "takes metres"),
        ({"threshold": 1.5}, "from 0 to 1"),
        ({"area": (3, 52, 4, 53)}, "--area requires a georeferenced input"),
    ):
        with pytest.raises(UserError, match=message):
            detect(simulate_sea(64, 64), **options)


def test_scores_do_not_depend_on_wind_or_on_land_in_the_frame():
    centres = [(x, 150) for x in range(300, 5000, 1100)]
    calm, windy = (detect(simulate_sea(300, 5000, centres, level)) for level in (60, np.geomspace(20, 200, 5000)))
    assert match_ships(windy, centres) == match_ships(calm, centres) == list(range(5))
    assert np.abs(windy.instances.scores - calm.instances.scores).max() < 0.05
    levels = (60, np.where(np.arange(900) < 250, 60, 300))
    alone, beside_land = (detect(simulate_sea(300, 900, CENTRES[:1], level), dense=True) for level in levels)
    assert alone.instances.scores[0] == pytest.approx(beside_land.instances.scores[0], abs=0.02)


def create_control_points(transform, height, width):
    pixels = np.array([(x, y) for x in np.linspace(0, width, 5) for y in np.linspace(0, height, 5)])
    pairs = zip(pixels, convert_to_lonlat(transform, pixels), strict=True)
    return {"gcps": [GroundControlPoint(y, x, *lonlat, 0) for (x, y), lonlat in pairs], "crs": "EPSG:4326"}


GRIDS = {
    "north up": OPEN_SEA,
    "rotated": OPEN_SEA @ Affine.rotation(37),
    "mirrored": OPEN_SEA @ Affine.rotation(-100) @ Affine.scale(-1, 1),
    "not square": OPEN_SEA @ Affine.scale(0.5, 1),
    "far from the meridian": Affine.translation(-330_000, 1_300_000) @ OPEN_SEA,
}


@pytest.mark.parametrize("has_control_points", [False, True])
@pytest.mark.parametrize("grid", GRIDS)
def test_axis_and_length_on_any_grid(grid, has_control_points):
    transform = GRIDS[grid]
    profile = create_control_points(transform, 200, 200) if has_control_points else {"crs": UTM, "transform": transform}
    for bearing in (20, 65, 125):
        north, east = create_hull(360, 60, bearing).T
        centre = np.tile(convert_to_lonlat(transform, [(100, 100)]), (5, 1))
        outline = GEOD.fwd(*centre.T, np.degrees(np.arctan2(east, north)), np.hypot(east, north))[:2]
        hull = np.column_stack(~transform @ np.array(TO_LONLAT.transform(*outline, direction="INVERSE")))
        path = write_tiff(Path("a.tif"), simulate_sea(200, 200, [(0, 0)], hull=hull), **profile)
        columns = detect(path, land="none").columns
        assert columns["axis_deg"] == pytest.approx([bearing], abs=3)
        assert columns["length_m"] == pytest.approx([360], rel=0.15) and 30 < columns["beam_m"][0] < 140


@pytest.fixture(scope="module")
def real_sample(real_data):
    """The power of the real Sentinel-1 sample, and the centres of its ships."""
    with rasterio.open(real_data / "scenes/s1-grd-ships-uint16.tiff") as file:
        power = file.read(1).astype("f4") ** 2
    return power, detect(power, units="power").instances.centres


@pytest.mark.parametrize(("pixel_size", "units"), [(2.5, "power"), (10, "db"), (20, "amplitude"), (20, "db")])
def test_real_sample_gives_its_ships_at_any_pixel_size(pixel_size, units, real_sample):
    power, centres = real_sample
    if units == "db":  # beside a surface that is 10 dB brighter
        land = 10 * np.median(power) * np.random.default_rng(0).gamma(2, 1 / 2, (1000, 1500)).astype("f4")
        power = np.hstack([power, land])
    zoom = 10 / pixel_size
    power = cv2.resize(power, None, None, zoom, zoom, cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)
    values = {"amplitude": np.sqrt, "power": np.asarray, "db": lambda power: 10 * np.log10(power / 1e5)}[units](power)
    result = detect(values, units=units, pixel_size=pixel_size)
    assert len(centres) == 16 and match_ships(result, centres * zoom, 8 * zoom) == list(range(16))


def test_bright_block_in_open_water_is_reported():
    power = np.random.default_rng(0).gamma(4, 1 / 4, (200, 600))
    for x, y in CENTRES:
        power[y - 4 : y + 4, x - 12 : x + 12] *= 100
    assert match_ships(detect(power, units="power"), CENTRES) == [0, 1, 2]
