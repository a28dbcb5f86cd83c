"""A resumed batch equals an uninterrupted one, and no stale result is reused."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio.shutil
import shapely
from rasterio.crs import CRS

import sartrain
from sartrain.monitoring.checkpoint import Checkpoint
from sartrain.monitoring.predictor import FailedInputsError
from tests.sartrain.monitoring.support import (
    HEIGHT,
    SHIPS,
    WIDTH,
    connect_as_editor,
    read_csv,
    read_layer,
    write_ais,
    write_passes,
    write_scene,
)
from tests.sartrain.scenes.support import OPEN_SEA, UTM, convert_to_lonlat, simulate_sea
from tests.support import write_file, write_tiff


@pytest.fixture
def predict_batch(predict, searched_files):
    """Predict a scene beside a missing file, which keeps the checkpoint. Return whether the scene was searched."""

    def run(scene, function=predict, **options):
        searched_files.clear()
        with pytest.raises(FailedInputsError):
            function(inputs=[scene, "missing.tif"], out="a.csv", **options)
        return bool(searched_files)

    return run


def test_interrupted_batch_resumes_with_the_same_outputs(predict, searched_files, monkeypatch):
    write_passes("in", range(3))
    options = {"ais": write_ais("ais.csv", {211000001: (130, 140)}), "picture": "pictures"}
    predict("in", ["whole.gpkg", "whole.geojson"], report="whole.html", **options)
    add_records = Checkpoint.add_records

    def interrupt_at_the_third(self, scene_input, *arguments):
        if scene_input.file == "in/pass2.tif":
            raise KeyboardInterrupt
        add_records(self, scene_input, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "add_records", interrupt_at_the_third)
        predict("in", ["a.gpkg", "a.geojson"], report="a.html", **options)
    with open(".a.gpkg.progress", "a") as file:
        file.write('{"key": "truncated by the kill')
    searched_files.clear()
    predictions = predict("in", ["a.gpkg", "a.geojson"], report="a.html", **options)
    assert searched_files == ["in/pass2.tif"] and not os.path.exists(".a.gpkg.progress")
    assert all(prediction.georeference and prediction.footprint.area for prediction in predictions)
    assert all(
        Path(f"a.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes() for suffix in ("geojson", "html")
    )
    assert all(read_layer("a.gpkg", name) == read_layer("whole.gpkg", name) for name in ("detections", "scenes"))


def test_changed_option_is_searched_again(predict_batch):
    scene = write_scene("a.tif")
    assert predict_batch(scene) and not predict_batch(scene)
    area = tuple(convert_to_lonlat(OPEN_SEA, [(0, HEIGHT), (200, 0)]).ravel())
    for options in ({"threshold": 0.6}, {"pixel_size": 11}, {"dense": True}, {"area": area}, {"report": "a.html"}):
        assert predict_batch(scene, **options), options


def test_corrected_world_file_is_searched_again(predict_batch):
    scene = write_tiff(Path("a.tif"), simulate_sea(HEIGHT, WIDTH, SHIPS))
    write_file(Path("a.prj"), CRS.from_string(UTM).to_wkt())
    write_file(Path("a.tfw"), "10\n0\n0\n-10\n480000\n5900000\n")
    assert predict_batch(scene)
    latitude, status = float(read_csv("a.csv")[0]["latitude"]), os.stat("a.tfw")
    write_file(Path("a.tfw"), "10\n0\n0\n-10\n480000\n5911120\n")
    os.utime("a.tfw", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert predict_batch(scene) and float(read_csv("a.csv")[0]["latitude"]) == pytest.approx(latitude + 0.1, abs=1e-3)


def test_replaced_vrt_source_is_searched_again(predict_batch):
    rasterio.shutil.copy(write_scene("source.tif"), "a.vrt", driver="VRT")
    assert predict_batch("a.vrt") and not predict_batch("a.vrt")
    write_scene("source.tif", SHIPS[:1])
    assert predict_batch("a.vrt") and len(read_csv("a.csv")) == 1


def test_edit_of_an_open_land_mask_is_searched_again(predict_batch):
    scene = write_scene("a.tif")
    polygons = [
        shapely.box(*convert_to_lonlat(OPEN_SEA, [(x - 40, y + 40), (x + 40, y - 40)]).ravel()) for x, y in SHIPS
    ]
    layer = {"driver": "GPKG", "geometry_type": "Polygon", "crs": "EPSG:4326"}
    pyogrio.raw.write("land.gpkg", shapely.to_wkb(np.array(polygons)), [], [], **layer)
    with closing(connect_as_editor("land.gpkg")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        assert predict_batch(scene, land="land.gpkg") and read_csv("a.csv") == []
        connection.execute("DELETE FROM land WHERE fid = 1")
        assert predict_batch(scene, land="land.gpkg") and len(read_csv("a.csv")) == 1


def test_picture_that_another_call_replaced_is_drawn_again(predict, predict_batch):
    scene, picture = write_scene("a.tif"), Path("pictures/a-detections.png")
    assert predict_batch(scene, picture="pictures") and not predict_batch(scene, picture="pictures")
    expected = picture.read_bytes()
    predict(scene, picture="pictures", threshold=1)
    assert predict_batch(scene, picture="pictures") and picture.read_bytes() == expected
    picture.unlink()
    assert predict_batch(scene, picture="pictures") and picture.read_bytes() == expected


def test_other_weights_are_searched_again(ships_run, predict_batch):
    scene, run = write_scene("a.tif"), sartrain.open_run(shutil.copytree(ships_run.folder, "run"))
    options = {"function": sartrain.predict, "run": run, "land": "none"}
    assert predict_batch(scene, **options) and not predict_batch(scene, **options)
    run.weights_digest = "retrained"
    assert predict_batch(scene, **options)
