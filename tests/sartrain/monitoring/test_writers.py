import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import shapely

import sartrain
from sarprep import UserError
from sartrain.monitoring.prediction import Prediction
from sartrain.monitoring.writers import write_predictions
from sartrain.structures.instances import Instances
from tests.sartrain.monitoring.support import SHIPS, read_csv, read_layer, write_scene
from tests.sartrain.scenes.support import OPEN_SEA, convert_to_lonlat
from tests.support import write_file


def create_prediction(file, classes=("ship",), labels=(0,), **attributes):
    boxes = np.array([[10, 20, 30, 25]] * len(labels), np.float32)
    instances = Instances(boxes, np.full(len(labels), 0.5, np.float32), np.array(labels))
    return Prediction(file, Path(file).stem, instances, list(classes), attributes)


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_all_formats_hold_the_same_rows(predict, is_mirrored):
    transform = OPEN_SEA @ OPEN_SEA.scale(1, -1 if is_mirrored else 1)
    outputs = [f"a.{suffix}" for suffix in ("geojson", "gpkg", "parquet", "csv", "json", "txt")]
    (prediction,) = predict(write_scene("a.tif", transform=transform), outputs)
    features = read_json("a.geojson")["features"]
    rows, layer = [feature["properties"] for feature in features], read_layer("a.gpkg")
    polygons = shapely.from_wkb([row.pop("geom") for row in layer])
    assert len(rows) == len(SHIPS) and layer == pq.read_table("a.parquet").to_pylist() == rows
    assert read_csv("a.csv") == [
        {key: "" if value is None else str(value) for key, value in row.items()} for row in rows
    ]
    assert [(row["detection_id"], row["score"]) for row in read_json("a.json")] == [
        (row["id"], row["score"]) for row in rows
    ]
    np.testing.assert_allclose(
        np.loadtxt("a.txt", usecols=range(2, 10)), prediction.oriented_boxes.reshape(-1, 8), atol=0.01
    )
    for feature, polygon, corners in zip(features, polygons, prediction.oriented_boxes, strict=True):
        assert polygon == shapely.geometry.shape(feature["geometry"]) and polygon.exterior.is_ccw
        assert shapely.hausdorff_distance(polygon, shapely.Polygon(convert_to_lonlat(transform, corners))) < 1e-5


def test_empty_result_keeps_its_columns(predict):
    scene = write_scene("a.tif")
    predict(scene, ["full.csv"])
    predict(scene, ["a.gpkg", "a.parquet", "a.json"], threshold=1)
    assert pq.read_schema("a.parquet").names == list(read_csv("full.csv")[0])
    assert read_layer("a.gpkg") == read_json("a.json") == []


def test_columns_that_some_predictions_lack_are_null():
    extra = {"count": np.array([3]), "is_true": np.array([True]), "size": np.array([np.nan])}
    predictions = [create_prediction("a.png"), create_prediction("b.png", **extra)]
    for name in ("a.parquet", "a.csv"):
        write_predictions(Path(name), predictions)
    assert pq.read_table("a.parquet").select(list(extra)).to_pydict() == {
        "count": [None, 3],
        "is_true": [None, True],
        "size": [None, None],
    }
    assert [[row[name] for name in extra] for row in read_csv("a.csv")] == [["", "", ""], ["3", "True", ""]]


def test_csv_escapes_formulas():
    for name in ("a.csv", "a.parquet"):
        write_predictions(Path(name), [create_prediction("a.png", ["=1+1"])])
    assert read_csv("a.csv")[0]["class"] == "'=1+1" and pq.read_table("a.parquet")["class"].to_pylist() == ["=1+1"]


def test_dota_results_have_one_file_for_each_class():
    write_predictions(Path("a.txt"), [create_prediction("my 1.png", ["cargo ship", "../A320/321", "tank"], [0, 1, 0])])
    line = "my_1 0.50000 10.00 20.00 30.00 20.00 30.00 25.00 10.00 25.00\n"
    expected = {"Task1_cargo-ship.txt": 2 * line, "Task1_..-A320-321.txt": line, "Task1_tank.txt": ""}
    assert {path.name: path.read_text() for path in Path("a").iterdir()} == expected
    write_predictions(Path("b.txt"), [create_prediction("1.png", ["cargo ship", "cargo-ship"])])
    assert len(list(Path("b").iterdir())) == 2
    with pytest.raises(UserError, match="would share the DOTA file"):
        write_predictions(Path("c.txt"), [create_prediction("1.png", ["A/B", "a:b"])])


@pytest.mark.parametrize(
    ("files", "expected"),
    [(["d/7.png", "d/8.png"], [7, 8]), (["a/1.png", "b/1.png"], None), (["c/01.png", "c/1.png"], None)],
)
def test_different_images_get_different_coco_ids(files, expected):
    write_predictions(Path("a.json"), list(map(create_prediction, files)))
    assert [row["image_id"] for row in read_json("a.json")] == (expected or files)


def test_coco_ids_come_from_an_annotation_file(predict):
    document = {
        "images": [{"id": 5, "file_name": "1.tif"}],
        "categories": [{"id": 9, "name": "boat"}],
        "annotations": [],
    }
    ids = write_file(Path("ids.json"), json.dumps(document))
    predict(write_scene("a/1.tif"), "a.json", coco_ids=ids)
    assert {(row["image_id"], row["category_id"]) for row in read_json("a.json")} == {(5, 9)}
    with pytest.raises(UserError, match="would get the same id"):
        predict(["a/1.tif", write_scene("b/1.tif", SHIPS[:1], day=1)], "a.json", coco_ids=ids)
    with pytest.raises(UserError, match="does not list the image"):
        predict(write_scene("2.tif"), "a.json", coco_ids=ids)


def test_run_directory_is_sufficient_and_is_never_overwritten(ships_run):
    run = Path(shutil.copytree(ships_run.folder, "run"))
    assert len(sartrain.predict(run, write_scene("a.tif"), land="none")[0]) == len(SHIPS)
    with pytest.raises(UserError, match="is an input"):
        sartrain.predict(run, "a.tif", run / "run.json", overwrite=True)
