"""The search of radar measurements: any sea, both polarisations, ambiguities, hulls and times."""

import tarfile
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from rasterio.transform import Affine

import sartrain
from sarprep.products.discovery import find_product
from sartrain.inference.onnx_backend import OnnxBackend
from sartrain.simulation.ships import simulate_ship
from tests.sarprep.geo.support import FIRST_LINE_TIME
from tests.sarprep.products import layouts
from tests.sartrain.scenes.support import (
    DOVER,
    OPEN_SEA,
    detect,
    match_ships,
    open_ships,
    simulate_sea,
    write_rectangle,
    write_scene,
)
from tests.support import write_file, write_tiff

CENTRES = [(100, 100), (300, 100), (500, 100)]


def simulate_power(rng, height, width):
    """Return speckle with a mean of 1 and the correlation of a Sentinel-1 GRD."""
    amplitude = cv2.GaussianBlur(np.sqrt(rng.standard_gamma(1.3, (height, width), np.float32)), (0, 0), 0.6)
    return amplitude**2 / np.mean(amplitude**2)


def add_ship(power, ship, centre, contrast_db, band=0):
    radius = ship.amplitude.shape[1] // 2
    padded = np.zeros(np.add(power.shape, 2 * radius), np.float32)
    padded[centre[1] : centre[1] + 2 * radius, centre[0] : centre[0] + 2 * radius] = ship.amplitude[band]
    power += padded[radius:-radius, radius:-radius] ** 2 * 10 ** (contrast_db / 10)


def write_polarisations(*bands, transform=OPEN_SEA):
    path = write_scene(np.stack(bands), transform)
    with rasterio.open(path, "r+") as dataset:
        dataset.descriptions = ("VV", "VH")[: len(bands)]
    return path


@pytest.mark.parametrize("seed", range(12))
def test_every_ship_once_at_any_density_among_fronts_and_slicks(seed):
    rng, side = np.random.default_rng(seed), 640
    spacing = (56, 70, 128, 256)[seed % 4]
    grid = np.arange(spacing // 2 + 16, side - 40, spacing)
    centres = np.stack(np.meshgrid(grid, grid), axis=2).reshape(-1, 2)
    centres = centres + rng.integers(-6, 7, centres.shape)
    rows, columns = np.indices((side, side)) - side / 2
    angle, front_width = rng.uniform(0, 2 * np.pi), rng.choice([0.1, 8, 30])
    distances = columns * np.cos(angle) + rows * np.sin(angle) - rng.uniform(-150, 150)
    sea_db = rng.uniform(3, 12) * (distances / front_width).clip(0, 1)
    slick = np.zeros((side, side), np.float32)
    for _ in range(seed % 3):
        axes = rng.integers(80, 300), rng.integers(10, 100)
        cv2.ellipse(slick, rng.integers(side, size=2).tolist(), axes, rng.uniform(0, 180), 0, 360, 1, cv2.FILLED)
    level = 300 * 10 ** ((sea_db - 15 * cv2.blur(slick, (5, 5))) / 20)
    ships = simulate_sea(side, side, centres, 1000, gains=rng.uniform(8, 20, len(centres)), seed=seed) / 1000
    is_ship = cv2.dilate((ships > 3).view(np.uint8), np.ones((3, 3), np.uint8))
    values = ships * np.where(is_ship, cv2.dilate(level, np.ones((41, 41), np.uint8)), level)
    path = write_scene(values.clip(1, 65535).astype(np.uint16))
    assert match_ships(detect(path, land="none" if seed % 2 else "auto"), centres) == list(range(len(centres)))


@pytest.mark.parametrize("case", ["busy anchorage", "wind front", "dark slick", "calm half"])
def test_real_ships_on_a_difficult_sea(case, real_data):
    with rasterio.open(real_data / "scenes/s1-grd-ships-uint16.tiff") as file:
        amplitude = file.read(1).astype("f4")
    centres, columns = detect(amplitude, units="amplitude").instances.centres, np.arange(1000)
    if case == "busy anchorage":
        chips = [cv2.getRectSubPix(amplitude, (50, 50), centre.round() - 0.5) for centre in centres[:8]]
        amplitude, centres = amplitude[:300, :300], [(45 + 70 * (i % 4), 45 + 70 * (i // 4)) for i in range(16)]
        for (x, y), chip in zip(centres, 2 * chips, strict=True):
            amplitude[y - 25 : y + 25, x - 25 : x + 25] = chip
    else:
        limits, gains = {
            "wind front": ((620, 680), (1, 2)),
            "dark slick": ((120, 121), (0.18, 1)),
            "calm half": ((470, 471), (0.18, 1)),
        }[case]
        amplitude *= np.interp(columns, limits, gains)
    result = detect(write_scene(amplitude.clip(1).astype(np.uint16)))
    assert len(centres) == 16 and match_ships(result, centres) == list(range(16))


@pytest.fixture(scope="module")
def mixed_fleet():
    """Power with ships from faint to bright, and their centres."""
    rng = np.random.default_rng(0)
    power, centres = simulate_power(rng, 640, 640), [(x, y) for y in (120, 322, 520) for x in (110, 318, 530)]
    for centre, contrast_db in zip(centres, np.linspace(16, 32, 9), strict=True):
        add_ship(power, simulate_ship(rng, 4 * contrast_db), centre, contrast_db)
    return power, centres


def get_scores(result, centres):
    return result.instances.scores[
        np.linalg.norm(result.instances.centres - np.array(centres)[:, None], axis=2).argmin(1)
    ]


def test_scores_do_not_depend_on_screening_windows_or_neighbours(mixed_fleet):
    power, centres = mixed_fleet
    options = {"units": "power", "pixel_size": 10}
    result = detect(power, **options)
    assert match_ships(result, centres) == list(range(9))
    expected = get_scores(result, centres)
    for other_options, tolerance in (({"dense": True}, 0.03), ({"tile_size": 384, "overlap": 64}, 1e-3)):
        other = detect(power, **options, **other_options)
        assert match_ships(other, centres) == list(range(9))
        np.testing.assert_allclose(get_scores(other, centres), expected, atol=tolerance)
    alone = simulate_power(np.random.default_rng(1), 640, 640)
    alone[430:610, 440:620] = power[430:610, 440:620]
    assert detect(alone, **options).instances.scores == pytest.approx(expected[-1:], abs=1e-3)


def test_threshold_only_filters_by_score(mixed_fleet):
    low, default = (detect(mixed_fleet[0], units="power", pixel_size=10, threshold=t).instances for t in (0.05, None))
    np.testing.assert_array_equal(low.boxes[low.scores >= open_ships().threshold], default.boxes)
    threshold = float(np.median(default.scores))
    high = detect(mixed_fleet[0], units="power", pixel_size=10, threshold=threshold).instances
    np.testing.assert_array_equal(high.boxes, default.boxes[default.scores >= threshold])


def test_hull_dimensions_describe_the_hull():
    rng, lengths_m = np.random.default_rng(0), np.array([120, 200, 280])
    power, ships = simulate_power(rng, 200, 600), [simulate_ship(rng, length_m) for length_m in lengths_m]
    for ship, centre in zip(ships, CENTRES, strict=True):
        add_ship(power, ship, centre, 32)
    result = detect(power, units="power", pixel_size=10)
    columns = {name: values[np.argsort(result.instances.boxes[:, 0])] for name, values in result.columns.items()}
    assert columns["length_m"] == pytest.approx(lengths_m, rel=0.15)
    assert columns["beam_m"] == pytest.approx([ship.beam_m for ship in ships], rel=0.3)
    assert ((columns["length_low_m"] < columns["length_m"]) & (columns["length_m"] < columns["length_high_m"])).all()


def test_both_polarisations_give_one_row_for_each_ship():
    rng = np.random.default_rng(0)
    vv, vh = simulate_power(rng, 200, 600), simulate_power(rng, 200, 600)
    for centre, bands in zip(CENTRES, ([0], [1], [0, 1]), strict=True):
        ship = simulate_ship(rng, 100)
        for band in bands:
            add_ship((vv, vh)[band], ship, centre, 20, band)
    path = write_polarisations(0.05 * vv, 0.003 * vh)
    result = detect(path, units="power")
    assert match_ships(result, CENTRES) == [0, 1, 2] and result.search["band"] == "VV + VH"
    assert match_ships(detect(path, units="power", band="VV"), CENTRES) == [0, 2]


def test_point_targets_score_higher_on_coarse_pixels():
    power = simulate_power(np.random.default_rng(0), 200, 600)
    rows, columns = np.indices(power.shape) + 0.5
    for x, y in CENTRES:
        power += 100 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 1.2)
    extra_wide = detect(write_scene(power, OPEN_SEA @ Affine.scale(4)), units="power")
    assert match_ships(extra_wide, CENTRES, 2) == [0, 1, 2] and "length_low_m" not in extra_wide.columns
    fine_scores = detect(write_scene(power), units="power").instances.scores
    assert fine_scores.sum() < 0.7 * extra_wide.instances.scores.sum()


def test_network_can_reject_a_bright_object_but_not_a_faint_one(mixed_fleet, monkeypatch):
    detect_tiles = OnnxBackend.detect
    monkeypatch.setattr(OnnxBackend, "detect", lambda *args: [boxes[:0] for boxes in detect_tiles(*args)])
    matches = match_ships(detect(mixed_fleet[0], units="power", pixel_size=10), mixed_fleet[1])
    assert 0 in matches and 8 not in matches


@pytest.mark.parametrize("is_source_masked", [False, True])
def test_ambiguities_are_left_out_and_counted(is_source_masked):
    centres = [(100, 680), (100, 1200), (300, 1200)]  # a source, its copy, and a ship as faint as the copy
    power = (simulate_sea(2000, 400, centres, gains=[90, 9, 9]) / 3000) ** 2
    product, options = find_product(layouts.write_safe(Path(), {"VV": power})), {"tile_size": 512}
    if is_source_masked:
        land = shapely.Polygon(layouts.compute_lonlat([(-50, -50), (450, -50), (450, 1000), (-50, 1000)]))
        options["land"] = write_file(Path("land.geojson"), shapely.to_geojson(land))
    result = detect(product, **options)
    assert match_ships(result, centres) == [0, 2][is_source_masked:] and result.search["ambiguity_count"] == 1
    kept = detect(product, keep_ambiguities=True, **options)
    assert kept.instances.centres[kept.columns["likely_ambiguity"]] == pytest.approx(np.array(centres[1:2]), abs=4)


def test_each_detection_has_the_time_of_its_line():
    centres = [(100, 100), (100, 400)]
    safe = layouts.write_annotations(layouts.write_safe(Path(), {"VV": (simulate_sea(500, 200, centres) / 3000) ** 2}))
    result = detect(find_product(safe))
    times = np.array([text.removesuffix("Z") for text in result.columns["time"]], "datetime64[us]")
    seconds = (times - np.datetime64(FIRST_LINE_TIME)) / np.timedelta64(1, "s")
    assert len(times) == 2
    assert seconds == pytest.approx(result.instances.centres[:, 1] * layouts.LINE_INTERVAL_S, abs=0.003)


def test_reason_and_area_when_no_sea_is_searched():
    values, distant_area = simulate_sea(300, 300), write_rectangle("area.geojson", 900, 900, 999, 999)
    for reason, transform, gain, options in (
        ("land", DOVER @ Affine.translation(-200, -200), 1, {}),
        ("outside_area", OPEN_SEA, 1, {"area": distant_area}),
        ("no_data", OPEN_SEA, 0, {}),
    ):
        result = detect(write_scene(gain * values, transform), **options)
        assert result.search["unsearched_reason"] == reason and result.footprint.is_empty
        assert result.search["masked_km2"] == pytest.approx(
            {"land": 0, "outside_area": 0, "no_data": 0} | {reason: 9}, abs=0.02
        )
    values[:, 160:] = 0
    search = detect(write_scene(values)).search
    assert search["unsearched_reason"] is None and search["masked_km2"]["no_data"] == pytest.approx(4.2, abs=0.1)


def test_run_without_the_classifier_reports_its_own_scores():
    run = sartrain.open_run("ships")
    run.settings = run.settings.model_copy(update={"open_water_threshold": None})
    values = simulate_sea(300, 600, CENTRES)
    plain, combined = detect(values, run), detect(values)
    assert match_ships(plain, CENTRES) == match_ships(combined, CENTRES) == [0, 1, 2]
    assert (get_scores(plain, CENTRES) < get_scores(combined, CENTRES)).all()


def test_sigma0_follows_the_calibration_table(real_data):
    with tarfile.open(real_data / "scenes/s1-grd-north-sea-metadata.tar.xz") as archive:
        archive.extractall(safe := Path("product.SAFE"), filter="data")
    amplitude = simulate_sea(200, 200, CENTRES[:1])
    write_tiff(safe / f"measurement/{next(safe.glob('annotation/*vv*')).stem}.tiff", amplitude)
    vector = ElementTree.parse(next(safe.glob("annotation/calibration/calibration*vv*"))).find(".//calibrationVector")
    table = (np.array(vector.findtext(tag).split(), float) for tag in ("pixel", "sigmaNought"))
    expected = cv2.blur(amplitude.astype(float) ** 2, (3, 3)).max() / np.interp(100, *table) ** 2
    result = detect(find_product(next(safe.glob("measurement/*"))))
    assert result.columns["sigma0_db"] == pytest.approx([10 * np.log10(expected)], abs=0.1)
