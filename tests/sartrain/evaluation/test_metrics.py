import tracemalloc

import cv2
import numpy as np
import pytest

from sarprep.geometry.oriented import convert_corners_to_boxes, fit_rectangles
from sartrain.evaluation.errors import ErrorAnalysis
from sartrain.evaluation.matching import match_detections
from sartrain.evaluation.recall import compute_binned_recall, measure_contrast_db
from sartrain.structures.instances import Instances
from tests.sartrain.evaluation.support import (
    AP_NAMES,
    compute_pycocotools_aps,
    convert_to_xywh,
    create_ground_truth,
    load_coco,
)

IMAGE_COUNT, CLASS_COUNT = 12, 4


def create_random_problem(seed):
    """Return overlapping objects with crowds, and detections with tied scores and tied IoUs."""
    rng = np.random.default_rng(seed)
    images, origins = np.sort(rng.integers(IMAGE_COUNT - 1, size=80)), rng.uniform(0, 100, (80, 2))
    sizes = rng.choice([20, 60, 120], (80, 1)) * rng.uniform(0.7, 1.3, (80, 2))
    boxes, is_crowd = np.hstack([origins, origins + sizes]).round(), rng.random(80) < 0.1
    boxes[1::8] = boxes[::8]
    labels, areas = rng.integers(CLASS_COUNT - 1, size=80), 0.8 * sizes.prod(axis=1)
    detections = []
    for image in range(IMAGE_COUNT):
        rows = rng.choice(np.append(np.flatnonzero(images == image), 0), rng.choice([0, 10, 30, 250]))
        noisy_boxes = (boxes[rows] + rng.normal(0, 1.5, (len(rows), 4)).clip(-4, 4)).round()
        scores = np.sort(rng.integers(1, 50, len(rows)) / 50)[::-1]
        noisy_labels = (labels[rows] + (rng.random(len(rows)) < 0.2)) % CLASS_COUNT
        detections.append(Instances(noisy_boxes.astype("f4"), scores.astype("f4"), noisy_labels))
    fields = {"images": images, "labels": labels, "areas": areas, "ignored": is_crowd, "crowd": is_crowd}
    return create_ground_truth(boxes, **fields), detections


def compute_expected_aps(objects, detections, image_count):
    def create_row(image, box, label):
        return {"image_id": int(image), "category_id": int(label), "bbox": convert_to_xywh(box)}

    columns = objects.images, objects.boxes, objects.labels, objects.areas, objects.crowd
    document = {
        "images": [{"id": image} for image in range(IMAGE_COUNT)],
        "categories": [{"id": label} for label in range(CLASS_COUNT)],
        "annotations": [
            create_row(image, box, label) | {"area": area, "iscrowd": int(is_crowd)}
            for image, box, label, area, is_crowd in zip(*columns, strict=True)
        ],
    }
    results = [
        create_row(image, box, label) | {"score": float(score)}
        for image, part in enumerate(detections)
        for box, score, label in zip(part.boxes, part.scores, part.labels, strict=True)
    ]
    return compute_pycocotools_aps(load_coco(document), results, range(image_count))


@pytest.mark.parametrize("seed", range(5))
def test_aps_equal_pycocotools(seed):
    ground_truth, detections = create_random_problem(seed)
    matches = match_detections(ground_truth, detections, CLASS_COUNT)
    metrics = matches.compute_metrics(0.5)
    expected = compute_expected_aps(ground_truth, detections, IMAGE_COUNT)
    assert [metrics[name] for name in AP_NAMES] == pytest.approx(expected, abs=1e-6)
    subset_ap = matches.compute_ap(weights=np.arange(IMAGE_COUNT) < 7)
    assert subset_ap == pytest.approx(compute_expected_aps(ground_truth, detections, 7)[0], abs=1e-6)


def test_operating_point_and_best_threshold():
    boxes = np.float32([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [60, 0, 69, 9]])
    ground_truth = create_ground_truth(boxes, ignored=[False, False, False, True])
    # A true positive, an ignored object, a true positive, and two duplicates of the first object.
    detections = Instances(boxes[[0, 3, 1, 0, 0]], np.float32([0.9, 0.8, 0.7, 0.3, 0.2]), np.zeros(5, int))
    matches = match_detections(ground_truth, [detections], 1)
    assert matches.find_best_threshold() == pytest.approx(0.5)
    metrics = matches.compute_metrics(0.25)
    assert [metrics[name] for name in ("precision", "recall", "f1")] == pytest.approx([2 / 3] * 3)


def test_best_threshold_keeps_a_rare_class_with_low_scores():
    boxes = np.float32([[20 * index, 0, 20 * index + 9, 9] for index in range(12)])
    labels = np.array([0] * 11 + [1])
    # Eight true and three false positives of class 0 outscore the only object of class 1.
    ground_truth = create_ground_truth(boxes[[*range(8), 11]], labels=labels[[*range(8), 11]])
    detections = Instances(boxes, np.linspace(0.9, 0.2, 12, dtype="f4"), labels)
    assert match_detections(ground_truth, [detections], 2).find_best_threshold() == pytest.approx(0.1)


def test_metrics_without_detections_or_objects():
    ground_truth = create_ground_truth([[0, 0, 9, 9]])
    metrics = match_detections(ground_truth, [Instances.create_empty()], 1).compute_metrics(0.5)
    assert (metrics["ap"], metrics["recall"], metrics["ap_large"]) == (0, 0, None)
    detections = Instances(ground_truth.boxes, np.ones(1), ground_truth.labels)
    metrics = match_detections(ground_truth[:0], [detections], 1).compute_metrics(0.5)
    assert (metrics["ap"], metrics["recall"], metrics["precision"]) == (None, None, 0)


def test_crowded_image_adds_uncapped_metrics():
    origins = 20 * np.argwhere(np.ones((12, 12)))

    def compute_metrics(count):
        ground_truth = create_ground_truth(np.hstack([origins, origins + 10])[:count])
        detections = Instances(ground_truth.boxes, np.linspace(1, 0.5, count), ground_truth.labels)
        return match_detections(ground_truth, [detections], 1).compute_metrics(0.1)

    assert compute_metrics(144)["ap50"] == pytest.approx(70 / 101) and compute_metrics(144)["ap50_uncapped"] == 1
    assert compute_metrics(100)["ap50"] == 1 and "ap50_uncapped" not in compute_metrics(100)


def test_memory_is_not_quadratic_in_the_boxes_of_an_image():
    origins = 20 * np.argwhere(np.ones((100, 100)))
    ground_truth = create_ground_truth(np.hstack([origins, origins + 10]))
    boxes = np.vstack([ground_truth.boxes[::100], ground_truth.boxes + np.array([5, 0, 5, 0])])
    detections = Instances(boxes, np.linspace(1, 0.5, len(boxes)), np.zeros(len(boxes), int))
    tracemalloc.start()
    matches = match_detections(ground_truth, [detections], 1)
    counts = ErrorAnalysis(matches).count_errors(0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (matches.compute_metrics(0)["recall"], counts["localization"]) == (0.01, 10_000)
    assert peak_bytes < 50e6  # a dense IoU matrix alone has 800 MB


def test_oriented_metrics_of_known_errors():
    def create_corners(*ships):
        return fit_rectangles(np.array([cv2.boxPoints(((x, 50), (length, 10), angle)) for x, length, angle in ships]))

    true_corners = create_corners((50, 60, 179), (150, 60, 45), (250, 60, 0))
    corners = create_corners((50, 66, 1), (150, 60, 135), (250, 60, 0))
    boxes = convert_corners_to_boxes(true_corners)
    true_corners[2] = np.nan  # an object without an oriented label is ignored
    ground_truth = create_ground_truth(boxes, corners=true_corners)
    detections = Instances(convert_corners_to_boxes(corners), np.array([0.9, 0.8, 0.7]), np.zeros(3, int), corners)
    upright, oriented = (match_detections(ground_truth, [detections], 1, oriented) for oriented in (False, True))
    assert upright.compute_metrics(0)["ap50"] == 1 and oriented.compute_metrics(0)["ap50"] == pytest.approx(51 / 101)
    errors = upright.compute_shape_errors(0)
    assert (errors["axis_error_deg"], errors["length_error"]) == pytest.approx((46, 0.05), abs=1e-3)


def test_contrast_is_the_amplitude_ratio_to_the_surroundings():
    image = np.full((80, 80), 20, np.uint8)
    image[0:5, 0:10], image[40:50, 40:50] = 200, 40
    assert measure_contrast_db(image, np.array([0, 0, 10, 10])) == pytest.approx(20)
    assert measure_contrast_db(image, np.array([40, 40, 50, 50])) == pytest.approx(6.02, abs=0.01)


def test_binned_recall():
    bins = compute_binned_recall(np.array([3, 5, 16, 20]), np.array([True, False, True, True]), (16, 32), "px")
    assert bins == {
        "under 16 px": {"objects": 2, "recall": 0.5},
        "16 to 32 px": {"objects": 2, "recall": 1},
        "from 32 px": {"objects": 0, "recall": None},
    }
