import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import sarprep
from sarprep import UserError
from sarprep.exports import staging
from sarprep.exports.labels import compute_dota_class_names, compute_export_ids, compute_export_stems
from tests.sarprep.support import invoke_cli
from tests.support import create_speckled_image, format_voc, hash_files, write_file

KILLED_EXPORT_SCRIPT = """
import os, shutil, signal, sys
from pathlib import Path
from sarprep.exports.staging import replace_directory

with replace_directory(Path("out").resolve()) as directory:
    (directory / "new.txt").touch()
    shutil.rmtree = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    if sys.argv[1] == "writing":
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("label_format", ["coco", "yolo", "yolo-obb", "dota"])
def test_export_round_trips_through_build(label_format, demo_cache, build_cache):
    sarprep.export(demo_cache, label_format, "out", layers="prior,contrast")
    rebuilt = build_cache("out", "rebuilt", eps=2, min_pts=3)
    assert (rebuilt.names, rebuilt.classes) == (demo_cache.names, demo_cache.classes)
    assert rebuilt.get_column("split") == demo_cache.get_column("split")
    assert rebuilt.manifest.counts["problems"].keys() <= {"box clipped"}
    for expected, actual in zip(demo_cache, rebuilt, strict=True):
        assert np.array_equal(expected.image, actual.image) and np.array_equal(expected.labels, actual.labels)
        if label_format in ("coco", "yolo"):
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
        if label_format != "yolo":
            distances = np.linalg.norm(expected.oriented_boxes[:, :, None] - actual.oriented_boxes[:, None], axis=3)
            assert (distances.min(axis=2) < 0.05).all()


def test_layers_are_read_from_the_cache_or_computed(demo_cache):
    options = "--format=coco", "--out=out", "--layers=bands,prior,hog,haar", "--json"
    result = json.loads(invoke_cli("export", demo_cache.url, *options))
    sample, coco = demo_cache[3], COCO("out/annotations/train.json")
    file = f"{sample.split}/{sample.name}"
    assert np.array_equal(np.array(Image.open(f"out/layers/prior/{file}.png")) > 0, sample.prior)
    assert np.array_equal(np.load(f"out/layers/hog/{file}.npy"), sample.feature("hog"))
    assert np.array_equal(np.load(f"out/layers/bands/{file}.npy"), sample.bands)
    assert np.load(f"out/layers/haar/{file}.npy").shape[0] == 5
    assert len(coco.imgs) == result["splits"]["train"] and len(coco.anns) == len(demo_cache.get_box_rows("train"))


@pytest.mark.parametrize("label_format", ["coco", "dota", "yolo"])
def test_tags_and_ignored_objects_round_trip(label_format, build_cache):
    for seed in range(12):
        image, objects = create_speckled_image(seed)
        write_file(Path(f"set/{seed}.png"), image)
        write_file(Path(f"set/{seed}.xml"), format_voc(objects, "<difficult>1</difficult>" * (seed == 0)))
    write_file(Path("set/inshore.txt"), "1\n2\n")
    cache = build_cache("set")
    notes = sarprep.export(cache, label_format, "out")["notes"]
    rebuilt = build_cache("out", "rebuilt")
    assert rebuilt.get_column("tag") == cache.get_column("tag") and not len(rebuilt["0"].boxes)
    assert len(rebuilt["0"].ignored_boxes) == (label_format != "yolo") != any("left out" in note for note in notes)
    assert not rebuilt.objects.crowd.any()


def test_dota_export_keeps_classes_that_differ_only_in_whitespace(source, build_cache):
    cache = build_cache(source, rename=["ship=cargo ship", "harbor=cargo-ship"])
    assert "'cargo ship' is written as 'cargo-ship_'" in sarprep.export(cache, "dota", "out")["notes"][-1]
    rebuilt = build_cache("out", "rebuilt")
    assert sorted(rebuilt.classes) == ["cargo-ship", "cargo-ship_"]
    assert all(np.array_equal(sample.labels, rebuilt[sample.name].labels) for sample in cache)
    assert compute_dota_class_names(["a b", "a\tb", "A-B", "c d"]) == ["a-b_", "a-b__", "A-B", "c-d"]


@pytest.mark.parametrize("method", ["exchange", "two_renames", "working_directory", "symbolic_link"])
def test_overwrite_replaces_an_export_and_leaves_nothing_else(method, source, build_cache, tmp_path, monkeypatch):
    cache, out = build_cache(source), tmp_path / "exports/out"
    sarprep.export(cache, "coco", tmp_path / "expected")
    out.mkdir(parents=True)
    if method == "two_renames":
        monkeypatch.setattr(staging, "_try_exchange", lambda *_: False)
    elif method == "working_directory":
        monkeypatch.chdir(out)
    elif method == "symbolic_link":
        (tmp_path / "link").symlink_to(out)
    path = {"working_directory": ".", "symbolic_link": "link"}.get(method, out)
    sarprep.export(cache, "yolo", path, layers="prior")
    with pytest.raises(UserError, match="--overwrite"):
        sarprep.export(cache, "coco", path)
    sarprep.export(cache, "coco", path, overwrite=True)
    assert hash_files(path) == hash_files(out) == hash_files(tmp_path / "expected")
    assert os.listdir(out.parent) == ["out"] and sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "expected"))


def test_export_never_replaces_other_files(source, build_cache):
    cache = build_cache(source)
    write_file(Path("notes/notes.txt"), "notes")
    sarprep.export(cache, "yolo", "out")
    write_file(Path("out/runs/best.pt"), "weights")
    for out, message in (("notes", "not an earlier export"), (source / "sub", "inside"), ("out", r"runs/best\.pt")):
        with pytest.raises(UserError, match=message):
            sarprep.export(cache, "coco", out, overwrite=True)


@pytest.mark.parametrize(("stage", "expected"), [("writing", "old.txt"), ("cleanup", "new.txt")])
def test_kill_leaves_one_complete_directory_and_the_next_run_cleans_up(stage, expected, tmp_path):
    write_file(Path("out/old.txt"), "")
    assert subprocess.call([sys.executable, "-c", KILLED_EXPORT_SCRIPT, stage]) == -signal.SIGKILL
    assert os.listdir("out") == [expected] and not list(tmp_path.rglob(".*"))
    with staging.replace_directory(tmp_path / "out") as directory:
        assert os.listdir(directory) == []
    assert os.listdir() == ["out"]


def test_stems_are_safe_and_ids_are_stable():
    stems = compute_export_stems(["a/1", "a_1", "A_1", "../x", ".hidden"])
    assert stems == ["a_1", "a_1_", "A_1__", "_._x", "_hidden"]
    assert compute_export_ids(["a", "b", "c"])[1:] == compute_export_ids(["b", "c"])
    assert len(set(compute_export_ids(["a", "a"]))) == 2
