"""Round trip: random boxes written in every format and layout are read back unchanged."""

import cv2
import numpy as np
import pytest

from sarprep.datasets.annotations import normalize_annotations
from sarprep.datasets.presets import Preset
from sarprep.datasets.records import ReadOptions
from tests.sarprep.datasets.label_writers import MULTI_IMAGE_FORMATS, PER_IMAGE_FORMATS, compute_box
from tests.support import CLASSES, write_file

FORMATS = PER_IMAGE_FORMATS | MULTI_IMAGE_FORMATS
# The image and label directories. If they name the split, each split numbers its images from 0.
LAYOUTS = {
    "side by side": ("", ""),
    "lists": ("JPEGImages", "Annotations"),
    "split below": ("images/{}", "labels/{}"),
    "split above": ("{}set/images", "{}set/labels"),
}


def create_random_image(rng, is_rotated, count):
    """Return an image with one ship per 64-pixel column, and the ships' corners as computed by OpenCV."""
    image = rng.rayleigh(20, (rng.integers(64, 90), rng.integers(192, 220))).astype(np.uint8)
    objects = []
    for column in range(count):
        centre, sides = rng.uniform(26, 38, 2) + np.array([64 * column, 0]), rng.uniform((24, 5), (44, 10))
        corners = (
            cv2.RotatedRect(centre, sides, rng.uniform(-180, 180) * is_rotated).points()[[1, 2, 3, 0]].astype(float)
        )
        cv2.fillPoly(image, [np.rint(corners - 0.5).astype(np.int32)], 230)
        objects.append((str(rng.choice(CLASSES)), corners))
    return image, objects


def write_random_dataset(root, rng, formats, layout):
    """Write a dataset, and return each image file's split, size, objects and whether they are rotated."""
    expected = {}
    for split in ("train", "val", "test"):
        images, labels = (root / directory.format(split) for directory in LAYOUTS[layout])
        names, listed = [], {name: {} for name in formats if name in MULTI_IMAGE_FORMATS}
        for index in range(2 * len(formats) + 2):
            label_format = formats[index % len(formats)]
            suffix, is_rotated, writer = FORMATS[label_format]
            image, objects = create_random_image(rng, is_rotated, rng.integers(1, 4) if index else 0)
            names.append(name := str(index if "split" in layout else len(expected)))
            file = write_file(images / f"{name}.bmp", image).relative_to(root).as_posix()
            expected[file] = None if layout == "side by side" else split, image.shape, objects, is_rotated
            if label_format in MULTI_IMAGE_FORMATS:
                listed[label_format][f"{name}.bmp"] = objects
            else:
                write_file(labels / f"{name}.{suffix}", writer(objects, image.shape))
        for label_format, content in listed.items():
            write_file(
                labels / f"{label_format} {len(expected)}.{MULTI_IMAGE_FORMATS[label_format][0]}",
                MULTI_IMAGE_FORMATS[label_format][2](content),
            )
        if layout == "lists":
            write_file(root / f"ImageSets/Main/{split}.txt", "\n".join(names))
    write_file(root / "classes.txt", "\n".join(CLASSES))
    return expected


def assert_round_trip(root, expected):
    dataset = Preset().read(str(root), ReadOptions())
    assert {entry.file for entry in dataset.entries} == set(expected)
    for entry in dataset.entries:
        split, size, objects, is_rotated = expected[entry.file]
        actual = normalize_annotations(entry, *size, False, dataset.problems)
        assert entry.declared_split == split and [annotation.name for annotation in actual] == [
            name for name, _ in objects
        ]
        for annotation, (_, corners) in zip(actual, objects, strict=True):
            assert annotation.box == pytest.approx(compute_box(corners), abs=0.01)
            if is_rotated:
                assert np.reshape(annotation.outline, (4, 2)) == pytest.approx(corners, abs=0.01)
    assert {problem.kind for problem in dataset.problems} <= {"scores ignored", "rotation told from the pixels"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("label_format", FORMATS)
def test_format_round_trips_in_layout(label_format, layout, tmp_path):
    rng = np.random.default_rng([list(FORMATS).index(label_format), list(LAYOUTS).index(layout)])
    assert_round_trip(tmp_path, write_random_dataset(tmp_path, rng, [label_format], layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_formats_round_trip_in_layout(layout, tmp_path):
    formats = ["voc", "rolabelimg", "rsdd", "air-sarship", "yolo", "yolo-obb", "dota", "labelme", "coco", "cvat", "csv"]
    assert_round_trip(tmp_path, write_random_dataset(tmp_path, np.random.default_rng(0), formats, layout))
