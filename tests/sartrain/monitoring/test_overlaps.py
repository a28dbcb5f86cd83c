from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.transform import Affine

import sarprep
from tests.sartrain.monitoring.support import FIRST_TIME, edit_geopackage, read_layer, write_ais
from tests.sartrain.scenes.support import OPEN_SEA, UTM, convert_to_lonlat, create_hull, simulate_sea
from tests.support import write_tiff

SHIPS = [(60, 60), (200, 150), (340, 240)]  # the second is at the centre of the sea
SEA = simulate_sea(300, 400, SHIPS, hull=create_hull(length=32, degrees=20))


def write_part(name, x0, y0, x1, y1, seconds=None):
    transform = OPEN_SEA @ Affine.translation(x0, y0)
    path = write_tiff(Path(f"in/{name}.tif"), SEA[y0:y1, x0:x1], crs=UTM, transform=transform)
    if seconds is not None:
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(ACQUISITION_START_TIME=(FIRST_TIME + timedelta(seconds=seconds)).isoformat())
    return path


def sort_rows(predictions):
    return sorted((row for prediction in predictions for row in prediction.rows()), key=lambda row: row["longitude"])


def assert_same_ships(rows, expected_rows):
    assert len(rows) == len(expected_rows) == len(SHIPS)
    for row, expected in zip(rows, expected_rows, strict=True):
        assert (row["longitude"], row["latitude"]) == pytest.approx(
            (expected["longitude"], expected["latitude"]), abs=4e-4
        )
        assert row["length_m"] == pytest.approx(expected["length_m"], rel=0.2)


@pytest.fixture
def whole_rows(predict):
    return sort_rows(predict(write_tiff(Path("whole.tif"), SEA, crs=UTM, transform=OPEN_SEA)))


@pytest.mark.parametrize("seed", range(4))
def test_overlapping_bursts_report_each_ship_once_and_whole(predict, whole_rows, seed):
    first_end, second_start = 200 + np.random.default_rng(seed).integers(0, 40, 2) * (1, -1)
    write_part("first", 0, 0, first_end, 300, seconds=0)
    write_part("second", second_start, 0, 400, 300, seconds=3)
    assert_same_ships(sort_rows(predict("in", "o.gpkg", report="o.html")), whole_rows)
    assert sum(scene["detection_count"] for scene in read_layer("o.gpkg", "scenes")) == len(SHIPS)


def test_abutting_tiles_without_a_time_join_a_ship_on_their_seam(predict, whole_rows):
    write_part("west", 0, 0, 200, 300)
    write_part("east", 200, 0, 400, 300)
    predictions = predict("in", "coco.json")  # for which they are searched separately
    assert len(predictions) == 2
    assert_same_ships(sort_rows(predictions), whole_rows)


def test_abutting_tiles_are_one_scene_whose_verdicts_build_a_cache(predict, whole_rows):
    for name, bounds in {
        "a": (200, 150, 400, 300),
        "b": (0, 0, 200, 150),
        "c": (200, 0, 400, 150),
        "d": (0, 150, 200, 300),
    }.items():
        write_part(name, *bounds)
    rows = sort_rows(predict("in", "o.gpkg"))
    assert [(row["x0"], row["length_m"]) for row in rows] == [(row["x0"], row["length_m"]) for row in whole_rows]
    edit_geopackage("o.gpkg", "UPDATE detections SET verdict = 'ship'")
    cache = sarprep.build(source="o.gpkg", features="none", eps=2, min_pts=3)
    centres = [(sample, (box[:2] + box[2:]).astype(int) // 2) for sample in cache for box in sample.boxes]
    assert len(centres) >= len(SHIPS) and all(sample.image[y, x] > 120 for sample, (x, y) in centres)


@pytest.mark.parametrize("times", [(0, 86_400), (None, None)])
def test_scenes_that_may_be_two_acquisitions_keep_their_detections(predict, times):
    write_part("first", 0, 0, 250, 300, times[0])
    write_part("second", 150, 0, 400, 300, times[1])
    assert list(map(len, predict("in"))) == [2, 2]


def test_copies_of_a_scene_keep_their_detections(predict):
    paths = [write_part(name, 0, 0, 400, 300, seconds=0) for name in "ab"]
    assert list(map(len, predict(paths))) == [3, 3]


@pytest.mark.parametrize("is_appended", [False, True])
def test_ship_in_an_overlap_has_one_row_and_is_not_listed_as_undetected(predict, is_appended):
    ais = write_ais("ais.csv", {211000001: SHIPS[1], 211000002: (200, 40)})
    write_part("first", 0, 0, 250, 300, seconds=0)
    if is_appended:
        predict("in", "o.gpkg", append=True, ais=ais)
    write_part("second", 150, 0, 400, 300, seconds=25)
    predict("in", "o.gpkg", append=True, ais=ais)
    rows = sorted(read_layer("o.gpkg"), key=lambda row: row["longitude"])
    assert [row["mmsi"] for row in rows] == [None, 211000001, None]
    assert [row["longitude"] for row in rows] == pytest.approx(convert_to_lonlat(OPEN_SEA, SHIPS)[:, 0], abs=4e-4)
    assert [row["mmsi"] for row in read_layer("o.gpkg", "ais_unmatched")] == [211000002]
