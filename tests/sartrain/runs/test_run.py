import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sartrain
from sarprep import UserError
from tests.support import ROOT, flip_byte, write_file


def test_damaged_and_newer_runs_are_rejected(trained_run):
    copy = Path(shutil.copytree(trained_run.folder, "copy"))
    flip_byte(copy / "best.safetensors", offset=-5)
    with pytest.raises(UserError, match=r"best\.safetensors is missing or damaged"):
        sartrain.evaluate(copy)
    write_file(copy / "run.json", json.dumps({"format_version": 4}))
    with pytest.raises(UserError, match="format version 4"):
        sartrain.open_run(copy)


@pytest.mark.parametrize(("version", "other_version"), [("1", "2"), ("2", "1")], ids=["torch", "onnx"])
def test_weights_of_another_run_are_rejected(version, other_version):
    shutil.copytree(ROOT / "tests/formats" / version / "run", "run")
    shutil.copy(ROOT / "tests/formats" / other_version / "run/best.safetensors", "run")
    with pytest.raises(UserError, match=r"run/best\.safetensors does not match the model.*another run"):
        sartrain.predict("run", np.full((64, 64), 30, np.uint8))


def test_loaded_run_pickles_without_its_weights_and_reopens_in_another_directory():
    run = sartrain.open_run(shutil.copytree(ROOT / "tests/formats/2/run", "run"))
    assert run.onnx_backend is not None
    pickled = pickle.dumps([run, sartrain.open_run("ships")])
    os.chdir("run")
    reopened, pretrained = pickle.loads(pickled)
    assert len(pickled) < 20_000 and (reopened.name, reopened.record) == ("run", run.record)
    assert reopened.onnx_backend is not None and pretrained.is_pretrained and pretrained.name == "ships"


@pytest.mark.parametrize("is_shared", [True, False])
def test_concurrent_predictions_equal_sequential_ones(is_shared, trained_run, demo_cache):
    images = [sample.image for sample in list(demo_cache)[:6]]
    expected = [sartrain.predict(trained_run, image, threshold=0.1)[0].boxes for image in images]
    run = trained_run if is_shared else trained_run.folder  # otherwise threads load while others predict
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda image: sartrain.predict(run, image, threshold=0.1)[0].boxes, images))
    assert sum(map(len, expected)) > 6 and all(map(np.array_equal, actual, expected))


def test_run_scores_a_cache_with_another_prior_class_order_or_split(trained_run, demo_cache, small_cache, build_cache):
    with pytest.raises(UserError, match="not trained on: harbor"):
        sartrain.evaluate(trained_run, small_cache)
    directory = Path(shutil.copytree(Path(demo_cache.url).with_name("source"), "reordered"))
    document = json.loads((directory / "annotations.json").read_text())
    for rows, key in ((document["categories"], "id"), (document["annotations"], "category_id")):
        for row in rows:
            row[key] = 9 - row[key]
    write_file(directory / "annotations.json", json.dumps(document))
    other = build_cache(directory, "other", eps=1, min_pts=50)
    assert other.classes == demo_cache.classes[::-1]
    assert sartrain.evaluate(trained_run, other)["ap_by_class"] == sartrain.evaluate(trained_run)["ap_by_class"]
    assert sartrain.evaluate(trained_run, build_cache(directory, "other", seed=1))["leaked_images"] > 0
