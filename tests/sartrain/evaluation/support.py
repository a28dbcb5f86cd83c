"""Random detection problems, and the oracles that score them."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sartrain.cli import app
from sartrain.structures.instances import Instances
from tests.support import invoke_app, write_file

AP_NAMES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


def create_ground_truth(boxes, **fields):
    """Return objects of class 0 in image 0, unless `fields` say otherwise."""
    boxes, zeros = np.asarray(boxes, float), np.zeros(len(boxes), int)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    defaults = {"labels": zeros, "images": zeros, "areas": areas, "ignored": zeros > 0, "crowd": zeros > 0}
    return Instances(boxes, **defaults | {name: np.asarray(values) for name, values in fields.items()})


def convert_to_xywh(box):
    return [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]


def load_coco(document):
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}} | document
    for annotation_id, row in enumerate(document["annotations"], 1):  # pycocotools takes the id 0 for no match
        row |= {"id": annotation_id, "iscrowd": row.get("iscrowd", 0)}
        row.setdefault("area", row["bbox"][2] * row["bbox"][3])
    ground_truth.createIndex()
    return ground_truth


def compute_pycocotools_aps(ground_truth, results, image_ids=None):
    """Return the values of `AP_NAMES`."""
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(json.loads(json.dumps(results))), "bbox")
    evaluator.params.imgIds = list(image_ids or evaluator.params.imgIds)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return [None if value < 0 else value for value in evaluator.stats[:6]]


def write_json(name, content):
    return write_file(Path(name), json.dumps(content))


def create_perfect_results(cache, split="test"):
    """Return COCO results that repeat the labels of `split`, with file and category names."""
    return [
        {
            "image_id": sample.name,
            "file_name": f"{sample.name}.png",
            "category_id": int(label),
            "category_name": cache.classes[label],
            "bbox": convert_to_xywh(box),
            "score": 0.9,
        }
        for sample in cache
        if sample.split == split
        for box, label in zip(sample.boxes, sample.labels, strict=True)
    ]


invoke_cli = partial(invoke_app, app)
