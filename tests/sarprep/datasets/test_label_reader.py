import json
import os
import re
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from sarprep import UserError
from tests.support import (
    create_speckled_image,
    format_coco,
    format_voc,
    format_yolo,
    make_dataset,
    read_cache_content,
    write_file,
)

LABEL_FORMATS = ("voc", "coco", "yolo", "dota")


def get_problem_counts(cache):
    return cache.manifest.counts["problems"]


def summarize_samples(cache):
    return {
        sample.name: (
            sample.split,
            sample.boxes.tolist(),
            [cache.classes[n] for n in sample.labels],
            sample.image.tobytes(),
        )
        for sample in cache
    }


def edit_labels(root, transform):
    for path in (root / "labels").iterdir():
        write_file(path, transform(path.read_text()))


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_formats_are_detected_and_give_identical_caches(label_format, source, build_cache, tmp_path):
    cache = build_cache(make_dataset(tmp_path / label_format, label_format), label_format)
    assert cache.manifest.label_format == label_format and not get_problem_counts(cache)
    assert summarize_samples(cache) == summarize_samples(build_cache(source))
    image, objects = create_speckled_image(3)
    assert np.array_equal(cache["im3"].image, image)
    assert cache["im3"].boxes.tolist() == [list(box) for _, box in objects]
    assert [cache.classes[label] for label in cache["im3"].labels] == [name for name, _ in objects]


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_bom_crlf_case_and_metadata_files_do_not_change_cache(label_format, build_cache, tmp_path):
    root = make_dataset(tmp_path / "données 船", label_format)
    clean = read_cache_content(build_cache(root, "clean"))
    if label_format == "voc":
        edit_labels(root, lambda text: re.sub(r"</?\w+", lambda tag: tag[0].title(), text))
        edit_labels(root, lambda text: text.replace("<Filename>", "<size><width>1</width><height/></size><Filename>"))
    if label_format == "coco":
        edit_labels(root, lambda text: re.sub(r'(image_id|category_id)": (\d+)', r'\1": "\2"', text))
        edit_labels(root, lambda text: text.replace('"im', r'"C:\\data\\IM').replace(r'"C:\\data\\IMage', '"image'))
    edit_labels(root, lambda text: "\ufeff" + text.replace("\n", " \r\n") + "\r\n")
    for path in [*root.glob("labels/*"), *root.glob("images/*")]:
        path.rename(path.with_suffix(path.suffix.upper()))
        write_file(path.with_name(f"._{path.name}"), b"\0\5\x16\7")
    for auxiliary_file in (
        "images/Thumbs.db",
        ".DS_Store",
        "__MACOSX/images/im1.png",
        "labels/desktop.ini",
        "README.txt",
    ):
        write_file(root / auxiliary_file, b"\xff metadata")
    variant = build_cache(root, "messy")
    assert read_cache_content(variant) == clean and not get_problem_counts(variant)


def test_names_match_across_unicode_forms_and_legacy_encodings(source, build_cache):
    (source / "images/im1.png").rename(source / "images" / unicodedata.normalize("NFD", "é船.png"))
    (source / "labels/im1.xml").unlink()
    write_file(
        source / "labels/é船.xml",
        ('<?xml version="1.0" encoding="gb2312"?>' + format_voc([("船", (1, 1, 9, 9))])).encode("gb2312"),
    )
    cache = build_cache(source)
    assert cache.classes[cache["é船"].labels[0]] == "船"


def test_non_utf8_image_name_is_rejected(source, build_cache):
    (source / "images/im1.png").rename(source / "images" / os.fsdecode("船.png".encode("gbk")))
    with pytest.raises(UserError, match="not UTF-8"):
        build_cache(source)


def test_repairs_are_counted_and_listed(source, build_cache):
    boxes = [("ship", (-5, 2, 9, 99)), ("ship", (4, 4, 4, 9)), ("Ship", (20, 20, 10, 10)), ("ship", (70, 1, 80, 9))]
    write_file(
        source / "labels/im0.xml",
        format_voc(boxes).replace("<file", "<size><width>9</width><height>9</height></size><file"),
    )
    write_file(source / "labels/gone.xml", format_voc([]))
    write_file(source / "labels/im1.xml", format_voc([]))
    (source / "labels/im2.xml").unlink()
    cache = build_cache(source)
    assert cache["im0"].boxes.tolist() == [[0, 2, 9, 48], [10, 10, 20, 20]]
    assert len(cache["im1"].boxes) == 0 and "im2" not in cache
    single_problems = ["box clipped", "box corners swapped", "class respelled", "wrong size stated"]
    single_problems += ["label without image", "image without labels"]
    assert get_problem_counts(cache) == dict.fromkeys(single_problems, 1) | {"box of no area dropped": 2}
    assert {"labels/gone.xml", "images/im2.png"} < set(cache.read_table("problems")["file"].to_pylist())
    assert "im2" in build_cache(source, keep_unlabelled=True)


def test_difficult_and_crowd_objects_are_ignored(source, build_cache, tmp_path):
    write_file(source / "labels/im0.xml", format_voc([("ship", (1, 1, 9, 9))], "<Difficult>1</Difficult>"))
    sample = build_cache(source)["im0"]
    assert len(sample.boxes) == 0 and sample.ignored_boxes.tolist() == [[1, 1, 9, 9]]
    root = make_dataset(tmp_path / "coco", "coco")
    crowd = '"iscrowd": 1, "segmentation": {"counts": "x", "size": [48, 64]}, "bbox"'
    edit_labels(root, lambda text: text.replace('"bbox"', crowd, 1))
    assert build_cache(root, "coco").objects.crowd.sum() == 1


def test_ultralytics_layout_with_repeated_names_and_background_images(build_cache, tmp_path):
    root = tmp_path / "yolo"
    for seed, (directory, name) in enumerate([("a", "1"), ("a", "2"), ("b", "1"), ("c", "1")]):
        image, objects = create_speckled_image(seed)
        write_file(root / f"{directory}/images/{name}.png", image)
        write_file(root / f"{directory}/labels/{name}.txt", format_yolo(objects) if seed else "1 .25 .25 .5 .25 .5 .75")
    write_file(root / "a/images/sea.png", create_speckled_image(9)[0])
    write_file(
        root / "data.yaml",
        "train: ../A/Images\nval: D:\\sets\\b\\images\ntest: [c/images]\nnames:\n  0: no\n  1: ship\n",
    )
    cache = build_cache(root)
    assert cache.classes == ["no", "ship"]
    splits = {"2": "train", "sea": "train", "a/images/1": "train", "b/images/1": "val", "c/images/1": "test"}
    assert {sample.name: sample.split for sample in cache} == splits
    assert cache["a/images/1"].boxes.tolist() == [[16, 12, 32, 36]]
    assert cache["c/images/1"].boxes.tolist() == [list(box) for _, box in create_speckled_image(3)[1]]


def test_declared_splits_are_kept_and_val_is_taken_from_train(source, build_cache):
    write_file(source / "ImageSets/Main/trainval.txt", "".join(f"im{n}\r\n" for n in range(7)))
    write_file(source / "ImageSets/Main/test.txt", "images\\im7.png\nim8\n")
    write_file(source / "ImageSets/Main/test_inshore.txt", "im8\n")
    assert build_cache(source).manifest.counts["splits"] == {"train": 6, "val": 1, "test": 2}
    write_file(source / "ImageSets/Main/val.txt", "im0\nim1\n")
    cache = build_cache(source)
    assert cache.manifest.counts["splits"] == {"train": 5, "val": 2, "test": 2}
    assert (cache["im7"].split, cache["im8"].tag, get_problem_counts(cache)) == (
        "test",
        "inshore",
        {"image in no split": 1},
    )


def test_random_splits_group_copies_and_scenes(build_cache, tmp_path):
    for seed in range(60):
        image, objects = create_speckled_image(seed if seed < 30 else seed // 2 + 100)
        name = f"S{seed // 3}_0_800_{seed * 600}_{seed * 600 + 800}" if seed < 30 else f"copy{seed}"
        write_file(tmp_path / f"set/{name}.png", image)
        write_file(tmp_path / f"set/{name}.xml", format_voc(objects))
    for seed in range(3):
        counts = build_cache(tmp_path / "set", seed=seed).manifest.counts
        assert not counts["leaks"] and 5 <= counts["splits"]["test"] <= 7 and 5 <= counts["splits"]["val"] <= 7


XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY a "ship"><!ENTITY b "&a;&a;&a;">]>' + format_voc([("&b;", (1, 1, 5, 5))])


@pytest.mark.parametrize(
    ("label_format", "file", "text", "cause"),
    [
        ("voc", "labels/im1.xml", "<annotation><object>", "line 1"),
        ("voc", "labels/im1.xml", format_voc([("ship", (1, "1,5", 5, 5))]), "'1,5' is not a number"),
        ("voc", "labels/im1.xml", format_voc([("ship", (1, "nan", 5, 5))]), "not a number"),
        ("voc", "labels/im1.xml", XML_WITH_ENTITIES, "entities"),
        ("coco", "labels/all.json", '{"images": [{"id": 1', "line 1"),
        ("coco", "labels/all.json", json.dumps({"images": [{"id": 1}]}), "file_name"),
        ("coco", "labels/all.json", "", "line 1"),
        ("coco", "labels/all.json", json.dumps({"images": [], "categories": [{"id": 1, "name": None}]}), "no name"),
        (
            "coco",
            "labels/all.json",
            format_coco({"im1.png": [("ship", (1, 1, 5, 5))]}).replace("ship", r"s\u0000"),
            "control",
        ),
        ("yolo", "labels/im1.txt", "0 .5 .5 .1", "line 1"),
        ("yolo", "labels/im1.txt", "\n7 .5 .5 .1 .1", "line 2, the class 7"),
        ("yolo", "labels/im1.txt", "0 20 20 8 8", "pixels"),
        ("yolo", "data.yaml", "names: [a", "line 1"),
        ("dota", "labels/im1.txt", "1 2 3 4 ship", "eight coordinates"),
        ("dota", "labels/im1.txt", "1 1 5 1 5 5 1 5 ship 0 17", "column 0 after the class"),
        ("yolo", "labels/im1.txt", "0 .5 .5 .1 .1 45", "extra column, 45"),
        (
            "voc",
            "labels/im1.xml",
            format_voc([("ship", (1, 1, 5, 5))]).replace("object>", "target>"),
            "outside any <object>",
        ),
        ("voc", "labels/im1.xml", "<annotation><object><name>ship</name><at>1 5</at></object></annotation>", "no box"),
    ],
)
def test_malformed_label_error_names_file_and_cause(label_format, file, text, cause, build_cache, tmp_path):
    write_file(make_dataset(tmp_path / "set", label_format) / file, text)
    with pytest.raises(UserError, match=f"{file}.*{cause}"):
        build_cache(tmp_path / "set")


def test_oversized_label_file_is_rejected(source, build_cache):
    with (source / "labels/im1.xml").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(UserError, match=r"im1\.xml.*limit of 64 MB"):
        build_cache(source)


def test_ambiguous_files_are_rejected(source, build_cache):
    shutil.copytree(source / "labels", source / "labels_old")
    write_file(source / "labels_old/im1.xml", format_voc([]))
    with pytest.raises(UserError, match="different boxes"):
        build_cache(source)
    shutil.rmtree(source / "labels_old")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(create_speckled_image(1)[0]).save(source / "images/im1.jpg", exif=exif)
    with pytest.raises(UserError, match="could refer to"):
        build_cache(source)
    (source / "images/im1.png").unlink()
    with pytest.raises(UserError, match="EXIF"):
        build_cache(source)


@pytest.mark.parametrize(
    ("name", "label_format", "images", "expected"),
    [
        ("rsar", "dota", 99, {"image without labels": 1, "label without image": 1, "box clipped": 37}),
        ("aircraft", "dota", 9, {}),
        ("roboflow", "yolo", 10, {"only one split": 1}),
    ],
)
def test_real_datasets_are_read(name, label_format, images, expected, real_data, build_cache):
    cache = build_cache(real_data / name)
    assert (cache.manifest.label_format, len(cache)) == (label_format, images)
    assert get_problem_counts(cache).items() >= expected.items() and all(cache.manifest.counts["splits"].values())
