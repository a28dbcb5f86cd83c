"""The label files of an export. Each formatter takes every image's "split/stem", and returns file contents by path."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import yaml

from sarprep.datasets.files import fold_case
from sarprep.datasets.records import SPLITS
from sarprep.geometry.oriented import fill_missing_corners
from sarprep.store.cache import Cache
from sarprep.utils.hashing import hash_values

MIN_IMAGE_ID = 1_000_000_000  # far above any dataset's own ids; twice this still fits 32 bits


def compute_export_stems(names: Sequence[str]) -> list[str]:
    """Return a unique file stem for each of `names` that is valid on every file system."""
    stems, used_stems = [], set()
    for name in names:
        stem = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^[.#~ ]', "_", name)
        while fold_case(stem) in used_stems:
            stem += "_"
        stems.append(stem)
        used_stems.add(fold_case(stem))
    return stems


def compute_export_ids(names: Sequence[str]) -> list[int]:
    """Return a COCO id for each of `names`. It derives from the name, so results stay valid when the cache grows."""
    ids: dict[int, None] = {}
    for name in names:
        image_id = MIN_IMAGE_ID + int(hash_values(name), 16) % MIN_IMAGE_ID
        while image_id in ids:
            image_id += 1
        ids[image_id] = None
    return list(ids)


def compute_dota_class_names(classes: Sequence[str]) -> list[str]:
    """Return a unique name without whitespace, DOTA's separator, for each of `classes`. A valid name is unchanged."""
    names, used_names = [], {fold_case(name) for name in classes}
    for name in classes:
        if name.split() != [name]:
            name = "-".join(name.split())
            while not name or fold_case(name) in used_names:
                name += "_"
            used_names.add(fold_case(name))
        names.append(name)
    return names


def _round_values(values: np.ndarray, decimals: int) -> list[float]:
    return values.astype(float).round(decimals).ravel().tolist()


def _make_coco_annotation(cache: Cache, row: int, image_id: int) -> dict[str, Any]:
    objects = cache.objects
    box = objects.boxes[row].astype(float)
    annotation = {
        "id": row + 1,
        "image_id": image_id,
        "category_id": int(objects.labels[row]) + 1,
        "bbox": _round_values(np.concatenate([box[:2], box[2:] - box[:2]]), 4),
        "area": float(objects.areas[row]),
        "iscrowd": int(objects.ignored[row]),  # the only flag for which every COCO tool ignores an object
        "segmentation": [_round_values(ring, 4) for ring in objects.get_outline(row)],
    }
    if objects.ignored[row] and not objects.crowd[row]:
        annotation["role"] = "difficult"
    if not np.isnan(objects.corners[row]).any():
        annotation["corners"] = _round_values(objects.corners[row], 4)
    return annotation


def _format_coco(cache: Cache, files: Sequence[str]) -> dict[str, str]:
    ids, contents = compute_export_ids(cache.names), {}
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(cache.classes)]
    for split in SPLITS:
        images, annotations = [], []
        for index in cache.get_split_indices(split).tolist():
            (height, width), stem = cache.sizes[index].tolist(), files[index].partition("/")[2]
            images.append({"id": ids[index], "file_name": f"{stem}.png", "height": height, "width": width})
            rows = cache.objects.get_rows(index).tolist()
            annotations += [_make_coco_annotation(cache, row, ids[index]) for row in rows]
        if images:
            document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
            contents[f"annotations/{split}.json"] = json.dumps(document)
    return contents


def _format_data_yaml(cache: Cache, class_names: Sequence[str]) -> str:
    directories = {split: f"images/{split}" for split in SPLITS if len(cache.get_split_indices(split))}
    return yaml.safe_dump(directories | {"names": dict(enumerate(class_names))}, sort_keys=False, allow_unicode=True)


def _format_yolo(cache: Cache, files: Sequence[str], is_oriented: bool) -> dict[str, str]:
    objects, contents = cache.objects, {"data.yaml": _format_data_yaml(cache, cache.classes)}
    if is_oriented:
        points = fill_missing_corners(objects.corners, objects.boxes)
    else:
        boxes = objects.boxes.astype(float)
        points = np.stack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], axis=1)
    # Ultralytics drops an image that has a corner beyond its edge.
    normalized = (points / cache.sizes[objects.images][:, None, ::-1]).clip(0, 1)
    for index, file in enumerate(files):
        contents[f"labels/{file}.txt"] = "".join(
            f"{objects.labels[row]} {' '.join(f'{value:.7f}' for value in normalized[row].ravel())}\n"
            for row in objects.get_counted_rows(index)
        )
    return contents


def _format_dota(cache: Cache, files: Sequence[str]) -> dict[str, str]:
    objects, class_names = cache.objects, compute_dota_class_names(cache.classes)
    corners = fill_missing_corners(objects.corners, objects.boxes)

    def format_line(row: int) -> str:
        fields = *_round_values(corners[row], 3), class_names[objects.labels[row]], int(objects.ignored[row])
        return " ".join(map(str, fields)) + "\n"

    contents = {"data.yaml": _format_data_yaml(cache, class_names)}
    for index, file in enumerate(files):
        contents[f"labelTxt/{file}.txt"] = "".join(map(format_line, objects.get_rows(index).tolist()))
    return contents


LABEL_FORMATTERS: dict[str, Callable[[Cache, Sequence[str]], dict[str, str]]] = {
    "coco": _format_coco,
    "yolo": partial(_format_yolo, is_oriented=False),
    "yolo-obb": partial(_format_yolo, is_oriented=True),
    "dota": _format_dota,
}
