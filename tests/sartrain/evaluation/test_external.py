"""Other tools' results."""

import json
import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import sarprep
import sartrain
from sarprep import UserError
from tests.sartrain.evaluation.support import (
    AP_NAMES,
    compute_pycocotools_aps,
    create_perfect_results,
    invoke_cli,
    load_coco,
    write_json,
)
from tests.support import create_speckled_image, format_coco, format_voc, write_file


def create_noisy_results(ground_truth, seed, image_ids=None):
    """Return results near the objects, with many tied scores and some wrong classes."""
    rng, categories = np.random.default_rng(seed), sorted(ground_truth.cats)
    return [
        {
            "image_id": row["image_id"],
            "category_id": row["category_id"] if rng.random() < 0.8 else int(rng.choice(categories)),
            "bbox": (row["bbox"] + rng.integers(-3, 4, 4)).tolist(),
            "score": round(rng.random(), 1),
        }
        for row in [*ground_truth.anns.values()] * 2
        if image_ids is None or row["image_id"] in image_ids
    ]


def compute_aps(*arguments):
    metrics = sartrain.evaluate(*arguments)
    return [metrics[name] for name in AP_NAMES]


def remove_fields(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def apply_remedy(path, cache, keyword):
    """Evaluate `path` with the options containing `keyword` that its error message suggests."""
    with pytest.raises(UserError, match="ambiguous") as error:
        sartrain.evaluate(path, cache)
    options = next(options for options in re.findall("`(.*?)`", str(error.value)) if keyword in options)
    return json.loads(invoke_cli("eval", path, "--cache", cache.url, "--json", *shlex.split(options)))


@pytest.fixture(scope="module")
def exported_ground_truth(demo_cache, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    sarprep.export(demo_cache, "coco", directory)
    return load_coco(json.loads((directory / "annotations/train.json").read_text()))


@pytest.fixture(scope="module")
def numbered_cache(tmp_path_factory):
    """A COCO dataset with category ids from 0, whose test images 0002 and 0001 have the ids 1 and 2."""
    directory = tmp_path_factory.mktemp("numbered")
    for split, numbers in (("test", (2, 1)), ("val", (3, 4)), ("train", (5, 6, 7))):
        objects = {}
        for number in numbers:
            image, objects[f"{number:04}.png"] = create_speckled_image(number)
            write_file(directory / f"data/{split}/{number:04}.png", image)
        document = json.loads(format_coco(objects))
        for rows, key in (("images", "id"), ("annotations", "image_id")):
            for row in document[rows]:
                row[key] += 1
        write_json(directory / f"data/annotations/{split}.json", document)
    return sarprep.build(source=directory / "data", cache=directory / "cache.zarr", features="none")


@pytest.fixture(scope="module")
def oriented_cache(tmp_path_factory):
    """A DOTA dataset with spaces in its names, and a ship that crosses the edge of each test image."""
    directory = tmp_path_factory.mktemp("oriented")
    for index, split in enumerate(["train", "train", "val", "test", "test"]):
        corners = cv2.boxPoints(((10 if split == "test" else 30, 24), (40, 12), 30)).ravel()
        write_file(directory / f"data/{split}/im {index}.png", create_speckled_image(index)[0])
        write_file(directory / f"data/{split}/im {index}.txt", f"{' '.join(map(str, corners))} cargo ship 0\n")
    return sarprep.build(source=directory / "data", cache=directory / "cache.zarr", features="none")


@pytest.mark.parametrize("seed", range(2))
def test_coco_and_yolo_results_of_an_export_equal_pycocotools(seed, exported_ground_truth, demo_cache):
    rows = create_noisy_results(exported_ground_truth, seed)
    expected = compute_pycocotools_aps(exported_ground_truth, rows)
    assert compute_aps(write_json("a.json", rows), demo_cache, "train") == pytest.approx(expected, abs=1e-6)
    Path("predict/labels").mkdir(parents=True)
    for row in rows:
        image = exported_ground_truth.imgs[row["image_id"]]
        box = np.array(row["bbox"]) / ([image["width"], image["height"]] * 2)
        with Path("predict/labels", image["file_name"]).with_suffix(".txt").open("a") as file:
            print(row["category_id"] - 1, *(box[:2] + box[2:] / 2), *box[2:], row["score"], file=file)
    # Normalized coordinates round IoUs that lie exactly on a threshold.
    assert compute_aps("predict", demo_cache, "train") == pytest.approx(expected, abs=3e-3)


def test_results_with_the_dataset_ids_equal_pycocotools(demo_cache):
    ground_truth = load_coco(json.loads(Path(demo_cache.manifest.source.folder, "annotations.json").read_text()))
    image_ids = [int(demo_cache.names[index]) for index in demo_cache.get_split_indices("train")]
    rows = create_noisy_results(ground_truth, 0, image_ids)
    expected = compute_pycocotools_aps(ground_truth, rows, image_ids)
    assert compute_aps(write_json("a.json", rows), demo_cache, "train") == pytest.approx(expected, abs=1e-6)
    assert sartrain.evaluate(write_json("empty.json", []), demo_cache)["ap"] == 0


def test_ambiguous_image_ids_need_names_or_an_option(numbered_cache):
    named_rows = [row | {"image_id": int(row["image_id"])} for row in create_perfect_results(numbered_cache)]
    assert sartrain.evaluate(write_json("named.json", named_rows), numbered_cache)["ap"] == 1
    stem_rows = remove_fields(named_rows, "file_name")
    assert apply_remedy(write_json("stems.json", stem_rows), numbered_cache, "stems")["ap"] == 1
    dataset_rows = [row | {"image_id": 3 - row["image_id"]} for row in remove_fields(stem_rows, "category_name")]
    assert apply_remedy(write_json("dataset.json", dataset_rows), numbered_cache, "test.json")["ap"] == 1
    padded_rows = remove_fields(create_perfect_results(numbered_cache), "file_name")
    assert sartrain.evaluate(write_json("padded.json", padded_rows), numbered_cache)["ap"] == 1


def test_ultralytics_ids_are_read_if_only_they_fit(numbered_cache):
    rows = [
        row | {"image_id": int(row["image_id"]), "category_id": row["category_id"] + 1}
        for row in remove_fields(create_perfect_results(numbered_cache, "val"), "file_name", "category_name")
    ]
    assert sartrain.evaluate(write_json("a.json", rows), numbered_cache, "val")["ap"] == 1


def test_integer_ids_are_ambiguous_without_the_dataset_file(numbered_cache, build_cache):
    cache = build_cache(shutil.copytree(numbered_cache.manifest.source.folder, "copy"))
    shutil.rmtree("copy")
    rows = [row | {"image_id": int(row["image_id"])} for row in create_perfect_results(cache)]
    assert apply_remedy(write_json("a.json", remove_fields(rows, "file_name")), cache, "stems")["ap"] == 1


@pytest.mark.parametrize("first_id", [0, 1])
def test_ambiguous_category_ids_need_a_class_map(first_id, demo_cache):
    label = 1 - first_id  # its id is 1, which is valid from 0 and from 1
    rows = [row for row in create_perfect_results(demo_cache, "test") if row["category_id"] == label]
    path = write_json("a.json", [row | {"category_id": 1} for row in remove_fields(rows, "category_name")])
    name = demo_cache.classes[label]
    assert apply_remedy(path, demo_cache, f"1={name}")["ap_by_class"][name] == 1


def test_oriented_results_in_every_format(oriented_cache):
    samples = [sample for sample in oriented_cache if sample.split == "test"]
    corners = samples[0].oriented_boxes[0].astype(float)
    rows = [{"image_id": sample.name, "category_id": 1, "score": 0.9} for sample in samples]
    for sample in samples:
        write_file(Path(f"yolo/{sample.name}.txt"), f"0 {' '.join(map(str, (corners / (64, 48)).ravel()))} 0.9\n")
    dota_text = "".join(f"{sample.name} 0.9 {' '.join(map(str, corners.ravel()))}\r\n" for sample in samples)
    write_file(Path("dota/Task1_plane.txt"), "")
    paths = [
        write_json("poly.json", [row | {"poly": corners.ravel().tolist()} for row in rows]),
        write_json("rbox.json", [row | {"rbox": [10, 24, 40, 12, np.pi / 6]} for row in rows]),
        write_file(Path("dota/Task1_cargo-ship.txt"), dota_text).parent,
        write_file(Path("single.txt"), dota_text.replace("im ", "im_")),
        "yolo",
    ]
    for path in paths:
        metrics = sartrain.evaluate(path, oriented_cache)
        assert (metrics["ap"], metrics["oriented_ap"]) == (1, 1), path


def test_dota_files_are_assigned_to_classes_by_name(demo_cache):
    rows = create_perfect_results(demo_cache, "train")
    for name in demo_cache.classes:
        boxes = [(row["image_id"], *row["bbox"]) for row in rows if row["category_name"] == name]
        lines = [f"{image} 0.9 {x} {y} {x + width} {y + height}\n" for image, x, y, width, height in boxes]
        write_file(Path(f"results/Task2_{name.replace('ship', 'vessel')}.txt"), "".join(lines))
    with pytest.raises(UserError, match=r"'vessel', which .* lacks"):
        sartrain.evaluate("results", demo_cache, "train")
    assert sartrain.evaluate("results", demo_cache, "train", class_map={"vessel": "ship"})["ap"] == 1


def test_results_on_a_source_file_are_distributed_over_its_tiles(build_cache):
    boxes = [(x, y, x + 20, y + 10) for x in range(10, 560, 90) for y in (20, 150, 260)]
    for index, split in enumerate(("train", "val", "test")):
        write_file(Path(f"data/{split}/s{index}.png"), create_speckled_image(index, 300, 600)[0])
        write_file(Path(f"data/{split}/s{index}.xml"), format_voc([("ship", box) for box in boxes]))
    rows = [{"image_id": "s2", "category_id": 1, "bbox": [x, y, 20, 10], "score": 0.9} for x, y, *_ in boxes]
    metrics = sartrain.evaluate(write_json("a.json", rows), build_cache("data", tile_size=256))
    assert metrics["images"] > 2 and metrics["ap"] == 1


@pytest.mark.parametrize(
    ("change", "split", "message"),
    [
        ({"image_id": 77777}, "train", "image id 77777, which is unknown"),
        ({}, "test", "in the train split and not in test"),
        ({"category_id": 0}, "train", "category_id 0"),
        ({"score": float("nan")}, "train", "finite"),
        ({"bbox": [0, 0, -1, 5]}, "train", "not x, y, width and height"),
        ({"bbox": None}, "train", "lacks a field 'bbox'"),
        ({"file_name": 5}, "train", "file_name 5 is not a string"),
        ({"image_id": [1]}, "train", "neither an integer nor a string"),
        ({"category_name": "plane"}, "train", "--class-map plane=ship"),
    ],
)
def test_invalid_coco_results_are_refused(change, split, message, exported_ground_truth, demo_cache):
    row = create_noisy_results(exported_ground_truth, 0)[0] | change
    path = write_json("a.json", [{name: value for name, value in row.items() if value is not None}])
    with pytest.raises(UserError, match=message):
        sartrain.evaluate(path, demo_cache, split)


def test_other_invalid_results_are_refused(demo_cache):
    name = demo_cache.names[demo_cache.get_split_indices("test")[0]]
    for path, message in (
        (write_json("a.json", {"images": []}), "are a list"),
        (write_file(Path("a/other.txt"), "0 .5 .5 .1 .1 .9").parent, "'other'"),
        (write_file(Path(f"b/{name}.txt"), "0 .5 .5 .1 .1").parent, "save_conf"),
        (write_file(Path(f"c/{name}.txt"), "7 .5 .5 .1 .1 .9").parent, "--class-map 7=NAME"),
        (write_file(Path("Task1_ship.txt"), f"{name} 0.9 1 2 3 4"), "a score and 8 coordinates"),
        ("absent.json", "does not exist"),
    ):
        with pytest.raises(UserError, match=message):
            sartrain.evaluate(path, demo_cache)
    with pytest.raises(UserError, match="--cache"):
        sartrain.evaluate("a.json")
