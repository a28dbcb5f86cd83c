import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import sartrain
from sarprep import UserError
from sartrain.evaluation.classes import UNMAPPED, map_classes
from sartrain.evaluation.sources import evaluate_source
from tests.sartrain.evaluation.support import (
    AP_NAMES,
    compute_pycocotools_aps,
    create_perfect_results,
    invoke_cli,
    load_coco,
    write_json,
)
from tests.sartrain.scenes.support import simulate_sea
from tests.support import format_voc, hash_files, write_file


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def run_copy(oriented_run):
    return Path(shutil.copytree(oriented_run.folder, "run"))


def test_eval_scores_the_boxes_that_predict_reports(trained_run, demo_cache):
    result = evaluate_source(trained_run, demo_cache, "test", None)
    files = [Path(demo_cache.manifest.source.folder, file) for file in result.get_column("file")]
    for prediction, detections in zip(sartrain.predict(trained_run, files), result.detections, strict=True):
        assert prediction.boxes == pytest.approx(detections.boxes[detections.scores >= result.threshold], abs=0.1)
    assert result.is_above_threshold.any()


def test_coco_output_has_the_dataset_ids_and_the_reported_aps(oriented_run, demo_cache, build_cache):
    directory = Path(shutil.copytree(demo_cache.manifest.source.folder, "copy"))
    document = json.loads((directory / "annotations.json").read_text())
    for rows, keys in (("images", ["id"]), ("categories", ["id"]), ("annotations", ["image_id", "category_id"])):
        for row in document[rows]:
            row |= {key: 900 - row[key] for key in keys}
    ground_truth = load_coco(document)
    write_json(directory / "annotations.json", document)
    cache = build_cache(directory)
    metrics = sartrain.evaluate(oriented_run, cache, out="a.json")
    image_ids = [900 - int(cache.names[index]) for index in cache.get_split_indices("test")]
    expected = compute_pycocotools_aps(ground_truth, json.loads(Path("a.json").read_text()), image_ids)
    assert [metrics[name] for name in AP_NAMES] == pytest.approx(expected, abs=1e-3) and metrics["ap"] > 0.2
    assert metrics["oriented_ap50"] > 0.5 and metrics["axis_error_deg"] < 15
    assert sartrain.evaluate("a.json", cache)["oriented_ap"] == pytest.approx(metrics["oriented_ap"], abs=1e-3)
    shutil.rmtree(directory)
    with pytest.raises(UserError, match="--coco-ids"):
        sartrain.evaluate(oriented_run, cache, out="a.json")


def test_output_of_a_tiled_scene_is_in_scene_pixels(trained_run, demo_cache, build_cache):
    samples, true_boxes = [sample for sample in demo_cache if sample.image.shape == (192, 192)], {}
    for index in range(4):
        parts, file = samples[4 * index : 4 * index + 4], f"s{index}.png"
        true_boxes[file] = np.vstack([part.boxes + [192 * column, 0] * 2 for column, part in enumerate(parts)])
        names = [demo_cache.classes[label] for part in parts for label in part.labels]
        write_file(Path("scenes", file), np.hstack([part.image for part in parts]))
        write_file(Path(f"scenes/s{index}.xml"), format_voc(zip(names, true_boxes[file], strict=True)))
    sartrain.evaluate(trained_run, build_cache("scenes", tile_size=256), "train", out="a.csv")
    rows = [row for row in read_csv("a.csv") if row["outcome"] == "true_positive" and float(row["score"]) > 0.3]
    boxes = np.array([[row[name] for name in ("x0", "y0", "x1", "y1")] for row in rows], float)
    errors = [abs(true_boxes[row["file"]] - box).max(axis=1) for row, box in zip(rows, boxes, strict=True)]
    assert boxes.max() > 500 and np.mean([error.min() < 8 for error in errors]) > 0.8
    assert len({(row["file"], error.argmin()) for row, error in zip(rows, errors, strict=True)}) > 0.85 * len(rows)


def test_known_errors_appear_in_every_output(demo_cache):
    deleted, shifted, relabelled, faint, *rows = create_perfect_results(demo_cache, "train")
    x, y, width, height = shifted["bbox"]
    other_class = next(name for name in demo_cache.classes if name != relabelled["category_name"])
    errors = {
        "localization": shifted | {"bbox": [x + width / 2, y, width, height]},
        "classification": relabelled | {"category_name": other_class},
        "duplicate": rows[0] | {"score": 0.8},
        "background": rows[0] | {"bbox": [0, 0, 3, 3]},
    }
    path = write_json("results.json", [*rows, *errors.values(), faint | {"score": 0.3}])
    arguments = "eval", path, "--cache", demo_cache.url, "--split=train"
    metrics = json.loads(invoke_cli(*arguments, "--json", "--out=a.csv", "--per-image=images.csv"))
    assert metrics["errors"] == dict.fromkeys(errors, 1) | {"missed": 2, "classification_and_localization": 0}
    for breakdown in ("recall_by_size", "recall_by_contrast"):
        bins = [values for values in metrics[breakdown].values() if values["objects"]]
        assert sum(values["objects"] * values["recall"] for values in bins) == pytest.approx(len(rows))
    assert np.trace(metrics["confusion_matrix"]["counts"]) == len(rows)

    false_positives = {row["error"]: row["file"] for row in read_csv("a.csv") if row["outcome"] == "false_positive"}
    assert false_positives == {name: row["file_name"] for name, row in errors.items()}
    images = read_csv("images.csv")
    assert len(images) == metrics["images"] and sum(int(row["true_positives"]) for row in images) == len(rows)
    assert {row["image"] for row in images if row["missed"] != "0"} == {deleted["image_id"], faint["image_id"]}

    text = invoke_cli(*arguments, "--threshold=0.2")
    assert "score 0.200, from --threshold" in text and ["missed", "1"] in [
        line.split()[:2] for line in text.split("\n")
    ]
    with pytest.raises(UserError, match="from 0 to 1, not 50"):
        invoke_cli(*arguments, "--threshold=50")


def test_outputs_replace_only_unchanged_outputs(run_copy, demo_cache):
    results = write_json("results.json", create_perfect_results(demo_cache))
    for option, name in (("out", "a.csv"), ("per_image", "b.csv"), ("report", "c.html")):
        sartrain.evaluate(results, demo_cache, **{option: name})
        original = Path(name).read_text()
        Path(name).write_text(f"{original}an edit\n")
        with pytest.raises(UserError, match="--overwrite"):
            sartrain.evaluate(results, demo_cache, **{option: name})
        assert Path(name).read_text().endswith("an edit\n")
        sartrain.evaluate(results, demo_cache, overwrite=True, **{option: name})
        assert Path(name).read_text() == original
    sartrain.evaluate(results, demo_cache, out="a.csv")

    digests = hash_files(run_copy)
    for source, options in (
        (run_copy, {"out": run_copy / "run.json"}),
        (run_copy, {"report": run_copy / "best.safetensors"}),
        (results, {"out": results}),
    ):
        with pytest.raises(UserError, match="is an input"):
            sartrain.evaluate(source, demo_cache, overwrite=True, **options)
    assert hash_files(run_copy) == digests


def test_validation_images_of_another_cache_count_as_leaks(oriented_run, demo_cache, build_cache):
    other_cache = build_cache(demo_cache.manifest.source.folder, seed=3)
    splits = [demo_cache[other_cache.names[index]].split for index in other_cache.get_split_indices("val")]
    assert sartrain.evaluate(oriented_run, other_cache, "val")["leaked_images"] == splits.count("train") > 0
    assert sartrain.evaluate(oriented_run, demo_cache, "val")["leaked_images"] == 0


def test_image_that_overlaps_a_training_image_counts_as_a_leak(oriented_run, demo_cache, build_cache):
    training_samples = [sample for sample in demo_cache if sample.split == "train" and len(sample.boxes)][:4]
    images = {f"train/{sample.name}": sample.image for sample in training_samples}
    images["test/new"] = next(sample for sample in demo_cache if sample.split == "test").image
    images["test/cropped"] = training_samples[0].image[9:, 5:]
    for name, image in images.items():
        write_file(Path(f"data/{name}.png"), image)
        write_file(Path(f"data/{name}.xml"), format_voc([("ship", (10, 10, 30, 30))]))
    assert sartrain.evaluate(oriented_run, build_cache("data"))["leaked_images"] == 1


def test_truncated_run_files(run_copy, oriented_run):
    expected_ap = sartrain.evaluate(run_copy)["ap"]
    for path in (run_copy / "log.jsonl", *run_copy.glob("scores/*")):
        os.truncate(path, path.stat().st_size - 9)
    assert sartrain.compare([run_copy])["rows"][0]["ap"]["mean"] == expected_ap
    assert sartrain.open_run(run_copy).log() == oriented_run.log()[:-1]
    os.truncate(run_copy / "trained-on.jsonl", 100)
    with pytest.raises(UserError, match=r"trained-on\.jsonl"):
        sartrain.evaluate(run_copy)


def test_run_without_a_threshold_uses_the_default(run_copy):
    record = json.loads((run_copy / "run.json").read_text())
    record["outcome"]["threshold"] = None
    write_json(run_copy / "run.json", record)
    metrics = sartrain.evaluate(run_copy)
    assert (metrics["threshold"], metrics["threshold_source"]) == (0.5, "default")


def test_single_classes_match_only_if_compatible(build_cache):
    source, box = Path("source"), (50, 54, 80, 74)
    for seed in range(10):  # a hull, which the pretrained model detects
        write_file(
            source / f"{seed}.png", simulate_sea(128, 128, [(64, 64)], level=20, seed=seed).clip(0, 255).astype("u1")
        )
        write_file(source / f"{seed}.xml", format_voc([("ship", box)]))
    caches = {name: build_cache(source, name, rename={"ship": name}) for name in ("aircraft", "0")}
    assert sartrain.evaluate("ships", caches["0"], "train")["recall"] is not None
    with pytest.raises(UserError, match="--class-map ship=aircraft"):
        sartrain.evaluate("ships", caches["aircraft"])
    mapped = sartrain.evaluate("ships", caches["aircraft"], "train", class_map={"ship": "aircraft"})
    assert mapped["ap"] == sartrain.evaluate("ships", caches["0"], "train")["ap"] > 0
    for class_map, message in (({"ship": "plane"}, "has no class 'plane'"), ({"boat": "aircraft"}, "classes are ship")):
        with pytest.raises(UserError, match=message):
            sartrain.evaluate("ships", caches["aircraft"], class_map=class_map)
    labels = [map_classes([name], caches["aircraft"], {})[0] for name in ("Aircraft", "0", "tank", "vessel")]
    assert labels == [0, 0, UNMAPPED, UNMAPPED]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--truth=a.csv"], "--truth requires --scenes"),
        (["--scenes", "a.tif"], "requires --truth"),
        (["--scenes", "a.tif", "--truth=a.csv", "--split=val"], "--split applies to a cache"),
        (["other-run"], "takes one run"),
        (["--class-map=ship"], "FROM=TO"),
    ],
)
def test_eval_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        invoke_cli("eval", "ships", *arguments)
