import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio.transform import Affine

import sartrain
from sarprep import UserError
from sartrain.inference.onnx_backend import OnnxBackend
from sartrain.monitoring import previews
from sartrain.monitoring.predictor import FailedInputsError
from tests.sartrain.monitoring.support import (
    HEIGHT,
    PLATFORM,
    SHIPS,
    WIDTH,
    find_row,
    read_csv,
    read_layer,
    write_ais,
    write_passes,
    write_scene,
)
from tests.sartrain.scenes.support import DOVER, OPEN_SEA, UTM, convert_to_lonlat, simulate_sea
from tests.support import run_command, start_command, write_file, write_tiff


def create_image():
    return (simulate_sea(HEIGHT, WIDTH, SHIPS) // 2).clip(max=255).astype(np.uint8)


def list_ids(predictions):
    return [row["id"] for prediction in predictions for row in prediction.rows()]


def test_ids_depend_on_the_scene_and_not_on_its_path_or_the_threshold(predict):
    (prediction,) = predict(write_scene("a/scene.tif"))
    ids = list_ids([prediction])
    assert len(set(ids)) == len(SHIPS) and {row["verdict"] for row in prediction.rows()} == {None}
    assert list_ids(predict(Path(shutil.copytree("a", "moved")).resolve())) == ids
    assert list_ids(predict("a", threshold=float(prediction.scores.mean()))) == ids[:1]
    other_date = list_ids(predict(write_scene("b/scene.tif", day=12)))
    assert len(other_date) == len(SHIPS) and not set(other_date) & set(ids)


def test_identical_images_get_distinct_ids(predict):
    image = create_image()
    ids = list_ids(predict([write_file(Path("a/1.png"), image), write_file(Path("b/1.png"), image), image, image]))
    assert len(set(ids)) == len(ids) == 4 * len(SHIPS)


def test_scenes_layer_has_searched_empty_half_covered_and_failed_scenes(predict):
    write_scene("in/a.tif")
    write_scene("in/b.tif", [], day=12)
    half = simulate_sea(HEIGHT, WIDTH, SHIPS[:1]) * (np.arange(WIDTH) < WIDTH // 2)
    write_tiff(Path("in/c.tif"), half, crs=UTM, transform=OPEN_SEA, nodata=0)
    write_file(Path("in/d.tif"), "not an image")
    with pytest.raises(FailedInputsError, match=r"d\.tif") as error:
        predict("in", "a.gpkg")
    scenes = read_layer("a.gpkg", "scenes")
    assert [(row["file"], row["status"], row["detection_count"], row["time"]) for row in scenes] == [
        ("in/a.tif", "searched", 2, "2022-06-12T17:33:29Z"),
        ("in/b.tif", "searched", 0, "2022-06-24T17:33:29Z"),
        ("in/c.tif", "searched", 1, None),
        ("in/d.tif", "failed", None, None),
    ]
    assert scenes[3]["error"] == error.value.failures[0] and scenes[0]["path"] == os.path.abspath("in/a.tif")
    assert [row["searched_km2"] for row in scenes[:3]] == pytest.approx([8, 8, 4], rel=0.1)
    frame = shapely.Polygon(convert_to_lonlat(OPEN_SEA, [(0, 0), (WIDTH, 0), (WIDTH, HEIGHT), (0, HEIGHT)]))
    footprints = shapely.from_wkb([row["geom"] for row in scenes[:3]])
    assert shapely.area(shapely.intersection(footprints, frame)) / frame.area == pytest.approx([1, 1, 0.5], abs=0.05)
    assert [row["scene_id"] for row in read_layer("a.gpkg")] == [scenes[index]["scene_id"] for index in (0, 0, 2)]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"area": (10, 10, 11, 11)}, "outside_area", "outside --area"),
        ({"land": "auto"}, "land", "all land"),
    ],
)
def test_summary_and_status_give_the_reason_why_nothing_was_searched(predict, caplog, options, status, message):
    caplog.set_level("INFO", "sartrain")
    predict(
        write_scene("a.tif", transform=DOVER @ Affine.translation(-1500, -500)), "a.gpkg", report="a.html", **options
    )
    assert read_layer("a.gpkg", "scenes")[0]["status"] == status
    assert "nothing was searched" in caplog.text and message in caplog.text


def test_bad_inputs_do_not_affect_the_others(predict):
    write_scene("in/good.tif")
    write_scene("in/zero-pixel.tif", transform=Affine(0, 0, 480_000, 0, 0, 5_900_000))
    write_scene("in/degrees.tif", transform=Affine(1e-4, 0, 3, 0, -1e-4, 54))
    write_file(Path("in/broken.vrt"), "<VRTDataset><SourceFilename>gone.tif</SourceFilename></VRTDataset>")
    write_file(Path("in/plain.png"), create_image())
    os.mkfifo("pipe.tif")
    with pytest.raises(FailedInputsError) as error:
        predict(["in", "pipe.tif", "missing.tif"], "a.geojson", picture="pictures")
    for name in ("zero-pixel.tif", "degrees.tif", "broken.vrt", "plain.png", "pipe.tif", "missing.tif"):
        assert sum(name in failure for failure in error.value.failures) == 1, name
    assert len(json.loads(Path("a.geojson").read_text())["features"]) == len(SHIPS)
    assert os.listdir("pictures") == ["good-detections.png"]


def test_unexpected_exception_fails_only_its_scene(predict, monkeypatch):
    create_preview = previews.create_preview
    monkeypatch.setattr(
        previews,
        "create_preview",
        lambda result, *rest: create_preview(result, *rest) if len(result.instances) else 1 / 0,
    )
    with pytest.raises(FailedInputsError, match=r"b\.tif: ZeroDivisionError"):
        predict([write_scene("a.tif"), write_scene("b.tif", [], day=1)], "a.gpkg")
    assert len(read_layer("a.gpkg")) == len(SHIPS)


def test_inference_error_fails_only_its_scene(predict, monkeypatch):
    detect = OnnxBackend.detect

    def fail_on_tall_tiles(self, tiles, *arguments):
        if any(tile.window_shape[0] > HEIGHT for tile in tiles):
            raise RuntimeError("the kernel failed")
        return detect(self, tiles, *arguments)

    monkeypatch.setattr(OnnxBackend, "detect", fail_on_tall_tiles)
    image = create_image()
    with pytest.raises(FailedInputsError, match=r"array 1.*the kernel failed") as error:
        predict([image, image.T, image, image])
    assert [len(prediction) for prediction in error.value.predictions] == [len(SHIPS)] * 3


def test_summary_states_why_land_is_not_masked(caplog):
    caplog.set_level("INFO", "sartrain")
    run = sartrain.open_run("ships")
    run.settings = run.settings.model_copy(update={"maritime": False})
    sartrain.predict(run, write_scene("a.tif", transform=DOVER), device="cpu")
    assert "land is not masked: the run is not maritime" in caplog.text


def test_earlier_output_stays_if_every_input_fails(predict):
    predict(write_scene("a.tif"), "a.csv")
    with pytest.raises(UserError, match=r"(?s)No input could be searched.*b\.tif.*c\.tif"):
        predict(["b.tif", "c.tif"], "a.csv")
    assert len(read_csv("a.csv")) == len(SHIPS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "a.geojson"}, r"a\.png has no georeference"),
        ({"out": "a.xml"}, "Unknown output format"),
        ({"out": ["a.csv", "./a.csv"]}, "named for two outputs"),
        ({"out": "a.csv", "append": True}, "--append requires"),
        ({"out": "a.csv", "coco_ids": "ids.json"}, "--coco-ids"),
        ({"report": "a.pdf"}, r"must end in \.html"),
        ({"picture": "a.png", "overwrite": True}, "is an input"),
        ({"ais": "ais.csv"}, "which --ais requires"),
        ({"ais": "missing.csv"}, r"missing\.csv"),
        ({"structures": "missing.csv"}, r"missing\.csv"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_search(predict, searched_files, options, message):
    write_ais("ais.csv", {211000001: SHIPS[0]})
    with pytest.raises(UserError, match=message):
        predict(write_file(Path("a.png"), create_image()), **options)
    assert not searched_files and sorted(os.listdir()) == ["a.png", "ais.csv"]


def test_pictures_in_the_input_directory_are_not_searched(predict):
    write_scene("in/a.tif")
    first, second = (predict("in", picture="in/pictures") for _ in range(2))
    assert list_ids(first) == list_ids(second) == list_ids(predict("in"))
    pixels = np.array(Image.open("in/pictures/a-detections.png")).astype(int)
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 200)
    distances = np.linalg.norm(np.column_stack([columns, rows])[:, None] - np.array(SHIPS), axis=2)
    assert set(distances.argmin(axis=1)) == {0, 1} and distances.min(axis=1).max() < 40


def test_ais_columns_and_unmatched_layer(predict, caplog):
    ais = write_ais("ais.csv", {211000001: SHIPS[0], 211000002: (350, 30), 211000003: (30, 30), 211000004: (380, 190)})
    first, _ = predict([write_scene("a.tif"), write_scene("b.tif", day=12)], ["a.gpkg", "a.csv"], ais=ais)
    rows = read_layer("a.gpkg")
    matched, dark = (find_row(rows[:2], pixel) for pixel in SHIPS)
    assert (matched["mmsi"], matched["ais_status"]) == (211000001, "matched") and matched["ais_distance_m"] < 50
    assert (dark["mmsi"], dark["ais_status"], dark["ais_distance_m"]) == (None, "dark", None)
    assert {row["ais_status"] for row in rows[2:]} == {"no_coverage"} and "the time of b.tif" in caplog.text
    assert sorted(row["mmsi"] for row in read_csv("a.csv")) == ["", "", "", "211000001"]
    assert find_row(first.rows(), SHIPS[0])["mmsi"] == 211000001
    assert [row["ais_coverage"] for row in read_layer("a.gpkg", "scenes")] == ["covered", "no_time"]
    unmatched = {row["mmsi"]: shapely.from_wkb(row["geom"]) for row in read_layer("a.gpkg", "ais_unmatched")}
    assert unmatched.keys() == {211000002, 211000003, 211000004}
    assert unmatched[211000002].distance(shapely.Point(convert_to_lonlat(OPEN_SEA, [(350, 30)]))) < 1e-4


def test_is_fixed_requires_several_dates_or_known_structures(predict):
    paths = write_passes("in", range(5))
    predict("in", "a.csv")
    fixed = [row for row in read_csv("a.csv") if row["is_fixed"] == "True"]
    assert [find_row([row], PLATFORM)["passes_detected"] for row in fixed] == ["5"] * 5
    assert "is_fixed" not in predict(paths[0])[0].rows()[0]
    structures = write_file(
        Path("rigs.csv"), "longitude,latitude\n{},{}\n".format(*convert_to_lonlat(OPEN_SEA, [PLATFORM])[0])
    )
    rows = predict(paths[0], structures=structures)[0].rows()
    assert [row["is_fixed"] for row in sorted(rows, key=lambda row: row["x0"])] == [True, False]


def test_command_writes_each_output_prints_json_and_exits_with_the_failures():
    image = create_image()
    for name in ("a.png", os.fsdecode(b"caf\xe9.png")):
        write_file(Path("in", name), image)
    write_file(Path("in/cut.png"), Path("in/a.png").read_bytes()[:5000])
    outputs = "--out", "a.csv", "--out", "a.parquet", "--report", "a.html"
    process = start_command("sartrain", "predict", "ships", "in", *outputs, "--json")
    output, messages = process.communicate()
    summary = json.loads(output)
    assert process.returncode == 1 and "cut.png" in messages and "Traceback" not in messages
    assert (summary["images"], summary["detections"], len(summary["failures"])) == (2, 2 * len(SHIPS), 1)
    assert {row["file"] for row in read_csv("a.csv")} == {"in/a.png", r"in/caf\xe9.png"}
    assert all(map(os.path.exists, outputs[1::2]))


def test_cpu_prediction_imports_only_what_its_inputs_need():
    for index in range(2):
        Image.fromarray(create_image()).save(f"{index}.jpg")
    program = (
        "import sys, sartrain; sartrain.predict('ships', '.', 'a.csv', device='cpu'); print(*sys.modules);"
        "print(len(sartrain.predict('ships', 'demo', device='cpu')[0]), 'torch' in sys.modules)"
    )
    modules, demo_result = run_command("python", "-c", program).splitlines()
    assert not {"rasterio", "pyproj", "pyogrio", "torch"} & set(modules.split()) and demo_result == "24 False"
