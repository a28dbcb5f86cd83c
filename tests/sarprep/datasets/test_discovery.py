"""Unrecognised files raise an error or are counted as problems; they never become labels."""

import json
import os
import shutil

import numpy as np
import pytest

import sarprep
from sarprep import UserError
from sarprep.datasets.presets import Preset
from sarprep.datasets.records import ReadOptions
from tests.sarprep.datasets import label_writers
from tests.support import (
    create_speckled_image,
    format_coco,
    format_voc,
    format_yolo,
    make_dataset,
    run_command,
    write_file,
    write_tiff,
)


def read_objects(root, **options):
    """Return each image's (class, box) objects, and the set of problem kinds."""
    dataset = Preset().read(str(root), ReadOptions(**options))
    actual = {}
    for entry in dataset.entries:
        scale = (64, 48, 64, 48) if entry.labels.is_normalized else 1
        actual[entry.name] = [
            (annotation.name, tuple(np.multiply(annotation.box, scale).round(2))) for annotation in entry.labels.objects
        ]
    return actual, {problem.kind for problem in dataset.problems}


EXPECTED_OBJECTS = {f"im{seed}": create_speckled_image(seed)[1] for seed in range(10)}


@pytest.fixture
def yolo_source(tmp_path):
    return make_dataset(tmp_path / "yolo", "yolo")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels/notes.txt", "second pass to do: 3 4 5"),
        ("labels/counts.txt", "12 40 7"),
        ("coco128.yaml", "train: images/train2017\nnames: [person, bicycle]"),
        ("other/data.yaml", "train: frames\nnames: [person, bicycle]"),
        ("mkdocs.yml", "nav: [a"),
        ("runs/train/results.csv", "epoch,loss\n1,0.5"),
        ("predictions.json", json.dumps([{"image_id": "im1", "bbox": [1, 1, 5, 5], "score": 0.5}])),
        ("ships.csv", "file,class,score,x0,y0,x1,y1\n" + "images/im1.png,ship,0.9,1,1,5,5\n" * 5),
        ("runs/detect/predict/labels/im1.txt", "0 .5 .5 .1 .1\n" * 5),
        ("old/im1.txt", "0 .5 .5 .1 .1 .9\n" * 5),
    ],
)
def test_unrelated_files_are_reported_and_not_read(file, text, yolo_source):
    write_file(yolo_source / file, text)
    actual, problems = read_objects(yolo_source)
    assert actual == EXPECTED_OBJECTS and problems


def test_prediction_overlays_are_not_dataset_images(yolo_source):
    write_file(yolo_source / "runs/detect/predict/im1.jpg", create_speckled_image(30)[0])
    write_file(yolo_source / "runs/detect/predict/labels/im1.txt", "0 .5 .5 .1 .1 .9")
    assert read_objects(yolo_source)[0] == EXPECTED_OBJECTS


@pytest.mark.parametrize(("file", "text"), [("im1.txt", "two ships"), ("im1.json", "[1]"), ("im1.geojson", "{}")])
def test_image_with_unread_labels_is_not_kept_as_empty(file, text, yolo_source):
    (yolo_source / "labels/im1.txt").unlink()
    write_file(yolo_source / "labels" / file, text)
    actual, problems = read_objects(yolo_source, unlabelled="empty")
    assert "im1" not in actual and problems == {"file not read", "image with unread labels"}


def test_masks_and_second_polarisations_are_not_kept_as_empty(yolo_source):
    for directory, suffix in (("images", "png"), ("labels", "txt")):
        (yolo_source / f"{directory}/im1.{suffix}").rename(yolo_source / f"{directory}/im1_VH.{suffix}")
    for name in ("im1_VV", "im2_mask", "sea"):
        write_file(yolo_source / f"images/{name}.png", create_speckled_image(30)[0])
    assert read_objects(yolo_source)[0].keys() - EXPECTED_OBJECTS.keys() == {"im1_VH", "sea"}


def test_label_version_with_more_objects_is_selected(yolo_source):
    write_file(yolo_source / "labels/im1.txt", "")
    write_file(yolo_source / "labels/im1.xml", format_voc(EXPECTED_OBJECTS["im1"]))
    assert read_objects(yolo_source) == (EXPECTED_OBJECTS, {"labels disagree"})


def test_upright_boxes_get_corners_from_rotated_labels(source, build_cache):
    corners = np.array([[8, 10], [23, 7], [24, 14], [9, 17]])
    write_file(
        source / "rotated/im0.xml",
        label_writers.make_xml_formatter(label_writers.format_numbered_corners)([("harbor", corners)], None),
    )
    cache = build_cache(source)
    assert cache["im0"].boxes.tolist() == [[8, 8, 24, 16]]
    assert cache.objects.get_outline(0)[0].tolist() == corners.ravel().tolist()


@pytest.mark.parametrize("parts", [("train", "val"), ("bay", "strait")])
@pytest.mark.parametrize("listed", [False, True])
def test_orphan_label_does_not_match_image_in_other_directory(parts, listed, tmp_path):
    for offset, part in enumerate(parts):
        labelled = {f"{index}.png": create_speckled_image(3 * offset + index) for index in range(3)}
        for name, (image, objects) in labelled.items():
            write_file(tmp_path / part / "images" / name, image)
            if not listed:
                write_file(tmp_path / part / f"labels/{name[0]}.xml", format_voc(objects))
        if listed:
            write_file(
                tmp_path / part / "all.json", format_coco({name: objects for name, (_, objects) in labelled.items()})
            )
    (tmp_path / parts[1] / "images/0.png").unlink()
    actual, problems = read_objects(tmp_path)
    assert actual["0"] == EXPECTED_OBJECTS["im0"] and problems == {"label without image"}


def test_stale_declared_filename_matches_no_image(source):
    write_file(source / "images/wrong.png", create_speckled_image(30)[0])
    (source / "images/im1.png").unlink()
    assert "wrong" not in read_objects(source)[0]


def test_mostly_unlabelled_yolo_directory_requires_option(yolo_source, build_cache):
    for seed in range(6):
        (yolo_source / f"labels/im{seed}.txt").unlink()
    with pytest.raises(UserError, match=r"6 of the 10 .*--keep-unlabelled.*--skip-unlabelled"):
        build_cache(yolo_source)
    assert len(build_cache(yolo_source, skip_unlabelled=True)) == len(build_cache(yolo_source)) == 4
    assert build_cache(yolo_source, keep_unlabelled=True).manifest.counts["empty_images"] == 6


def test_class_list_applies_per_directory(tmp_path):
    for seed, names in enumerate(("harbor\nship", "ship\nharbor")):
        write_file(tmp_path / f"{seed}/{seed}.png", create_speckled_image(0)[0])
        write_file(tmp_path / f"{seed}/{seed}.txt", "0 .5 .5 .25 .25")
        write_file(tmp_path / f"{seed}/classes.txt", names)
    assert [objects[0][0] for objects in read_objects(tmp_path)[0].values()] == ["harbor", "ship"]


def test_numbered_classes_mixed_with_named_require_rename(yolo_source):
    (yolo_source / "data.yaml").unlink()
    (yolo_source / "labels/im1.txt").unlink()
    write_file(yolo_source / "labels/im1.xml", format_voc(EXPECTED_OBJECTS["im1"]))
    with pytest.raises(UserError, match="--rename 0=harbor"):
        read_objects(yolo_source)
    assert read_objects(yolo_source, rename={"0": "harbor", "1": "ship"})[0] == EXPECTED_OBJECTS


def test_rename_option_renames_and_merges_classes(source):
    run_command(
        "sarprep", "build", "--source", source, "--features=none", "--rename", "harbor=boat", "--rename=SHIP=boat"
    )
    cache = sarprep.build(source=source)
    assert cache.manifest.counts["boxes_by_class"] == {"boat": 15}
    assert sarprep.build(source=source, rename={"ship": "harbor", "harbor": "ship"}).classes == ["ship", "harbor"]
    for text, message in (("plane=jet", "no class plane"), ("ship", "OLD=NEW")):
        with pytest.raises(UserError, match=message):
            sarprep.build(source=source, rename=text)


@pytest.mark.parametrize(("name", "encoding"), [("舰船", "gbk"), ("pétrolier", "cp1252"), ("корабль", "utf-16")])
def test_legacy_encodings_are_decoded(name, encoding, source):
    write_file(source / "labels/im0.xml", format_voc([(name, (1, 1, 9, 9))]).encode(encoding))
    (source / "labels/im1.xml").unlink()
    write_file(source / "labels/im1.txt", f"1 1 9 1 9 9 1 9 {name} 0".encode(encoding))
    actual, _ = read_objects(source)
    assert actual["im0"] == actual["im1"] == [(name, (1, 1, 9, 9))]


def test_non_utf8_label_filename_is_escaped_in_problems(source, build_cache):
    shutil.copy(source / "labels/im1.xml", source / "labels" / os.fsdecode(b"\xb4\xac.xml"))
    assert build_cache(source).read_table("problems")["file"].to_pylist() == [r"labels/\udcb4\udcac.xml"]


def test_xview3_layout_is_read(tmp_path, build_cache):
    rows = ["scene_id,detect_scene_row,detect_scene_column,is_vessel,vessel_length_m,confidence,top,left,bottom,right"]
    for seed in range(3):
        for index, name in enumerate(("VV_dB", "VH_dB", "bathymetry")):
            values = 20 * np.log10((create_speckled_image(10 * index + seed)[0] + 1.0) / 300)
            write_tiff(tmp_path / f"set/validation/s{seed}v/{name}.tif", values.astype("f4"))
        kinds = ("True,80,HIGH,8,8,16,24", "False,,HIGH,20,8,28,24", ",,LOW,30,8,38,24", "True,100,HIGH,,,,")
        rows += [f"s{seed}v,20,40,{label_format}" for label_format in kinds]
    write_file(tmp_path / "set/validation.csv", "\n".join(rows))
    for band in ("VV", "VH"):
        cache = build_cache(tmp_path / "set", band, band=None if band == "VV" else band)
        sample = cache[f"validation/s1v/{band}_dB"]
        assert len(cache) == 3 and [cache.classes[label] for label in sample.labels] == ["ship", "non-vessel"]
        assert sample.boxes.tolist() == [[8, 8, 24, 16], [8, 20, 24, 28]]
        assert sample.ignored_boxes.tolist() == [[8, 30, 24, 38], [25, 5, 55, 35]]
        assert cache.manifest.counts["problems"]["object without a box"] == 3


def test_labels_on_dark_pixels_produce_summary_note(yolo_source, build_cache):
    assert not build_cache(yolo_source).manifest.counts["notes"]
    for name, objects in EXPECTED_OBJECTS.items():
        write_file(
            yolo_source / f"labels/{name}.txt", format_yolo([(n, (x, 36, r, 44)) for n, (x, _, r, _) in objects])
        )
    assert "miss the bright pixels" in build_cache(yolo_source).manifest.counts["notes"][0]


def test_sarfish_labels_match_safe_products(tmp_path):
    header = (
        "partition,product_type,scene_id,is_vessel,left,top,right,bottom,SLC_product_identifier,GRD_product_identifier"
    )
    for index, partition in enumerate(("train", "validation")):
        product = f"S1A_IW_GRDH_1SDV_2020011{index}T054512_AB0{index}"
        directory = tmp_path / f"GRD/{partition}/{product}.SAFE"
        for number, polarisation in enumerate(("vv", "vh"), 1):
            stem = f"s1a-iw-grd-{polarisation}-2020011{index}t054512-00{number}"
            write_tiff(directory / f"measurement/{stem}.tiff", create_speckled_image(index)[0].astype("u2"))
            write_file(directory / f"annotation/{stem}.xml", "<product/>")
        row = f"{partition},GRD,0a1b{index}t,True,8,8,24,{16 + index},S1A_IW_SLC_{index},{product}"
        write_file(tmp_path / f"GRD/{partition}/labels.csv", f"{header}\n{row}\n")

    dataset = Preset().read(str(tmp_path), ReadOptions())

    assert [(entry.name[:21], entry.declared_split, entry.labels.objects[0].box) for entry in dataset.entries] == [
        ("s1a-iw-grd-vv-2020011", "train", (8, 8, 24, 16)),
        ("s1a-iw-grd-vv-2020011", "val", (8, 8, 24, 17)),
    ]
    assert {problem.kind for problem in dataset.problems} == {"preview, mask or second polarisation"}


@pytest.mark.parametrize("names", ["\n  0:\n  1: ship", "['', ship]", "[null, ship]", "{0: ~, 1: ship}"])
def test_blank_yaml_class_is_named_by_its_index(names, yolo_source):
    write_file(yolo_source / "data.yaml", f"names: {names}")

    assert Preset().read(str(yolo_source), ReadOptions()).classes == ["0", "ship"]


MASK = {"iscrowd": 1, "segmentation": {"counts": [9, 9], "size": [48, 64]}}


@pytest.mark.parametrize(
    ("fields", "expected_roles"),
    [
        ([MASK | {"attributes": {"occluded": False}}, {}], ["object", "object"]),  # CVAT
        ([MASK | {"attributes": {"is_crowd": True}}, {}], ["crowd", "object"]),
        ([MASK, MASK], ["object", "object"]),
        ([MASK, {}], ["crowd", "object"]),
        ([{"iscrowd": 1}] * 2, None),
    ],
)
def test_iscrowd_on_instance_masks_does_not_ignore_them(fields, expected_roles, tmp_path):
    image, objects = create_speckled_image(1)
    document = json.loads(format_coco({"a.png": objects}))
    document["annotations"] = [row | extra for row, extra in zip(document["annotations"], fields, strict=True)]
    write_file(tmp_path / "a.png", image)
    write_file(tmp_path / "instances.json", json.dumps(document))

    if expected_roles is None:
        with pytest.raises(UserError, match="marked iscrowd"):
            read_objects(tmp_path)
    else:
        (entry,) = Preset().read(str(tmp_path), ReadOptions()).entries
        assert [annotation.role for annotation in entry.labels.objects] == expected_roles
