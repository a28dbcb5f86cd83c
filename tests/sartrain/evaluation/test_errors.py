"""The error analysis against TIDE's reference implementation."""

import numpy as np
import pytest
import tidecv

from sartrain.evaluation.errors import ErrorAnalysis
from sartrain.evaluation.matching import match_detections
from sartrain.structures.instances import Instances
from tests.sartrain.evaluation.support import create_ground_truth

TIDE_NAMES = {
    "Miss": "missed",
    "Bkg": "background",
    "Loc": "localization",
    "Dupe": "duplicate",
    "Cls": "classification",
    "Both": "classification_and_localization",
}


def create_random_problem(seed, class_count=3, image_count=25, object_count=150):
    rng = np.random.default_rng(seed)
    images, origins = np.sort(rng.integers(image_count, size=object_count)), rng.uniform(0, 200, (object_count, 2))
    boxes = np.hstack([origins, origins + rng.uniform(20, 60, (object_count, 2))])
    labels = rng.integers(class_count, size=object_count)
    detections = []
    for image in range(image_count):
        rows = rng.choice(np.append(np.flatnonzero(images == image), 0), rng.choice([0, 6, 16]))
        offsets = rng.normal(0, 1, (len(rows), 2)) * rng.choice([1, 2, 10, 60], (len(rows), 1))
        noisy_labels = (labels[rows] + (rng.random(len(rows)) < 0.25)) % class_count
        scores = np.sort(rng.random(len(rows)))[::-1]
        detections.append(Instances(boxes[rows] + np.tile(offsets, 2), scores, noisy_labels))
    return create_ground_truth(boxes, images=images, labels=labels), detections


def run_tide(objects, detections, threshold):
    """tidecv-light takes boxes as x0 y0 x1 y1."""
    ground_truth, predictions = tidecv.Data("truth"), tidecv.Data("predictions")
    for image, box, label in zip(objects.images.tolist(), objects.boxes, objects.labels.tolist(), strict=True):
        ground_truth.add_ground_truth(image, label, box.tolist())
    for image, part in enumerate(detections):
        ground_truth.add_image(image, str(image))
        for box, score, label in zip(part.boxes, part.scores.tolist(), part.labels.tolist(), strict=True):
            if score >= threshold:
                predictions.add_detection(image, label, score, box.tolist())
    return tidecv.TIDE().evaluate(ground_truth, predictions)


def rename_errors(values):
    return {TIDE_NAMES[error_type.short_name]: value for error_type, value in values.items()}


@pytest.mark.parametrize("seed", range(8))
def test_counts_and_costs_equal_tide(seed):
    ground_truth, detections = create_random_problem(seed)
    analysis = ErrorAnalysis(match_detections(ground_truth, detections, 3))
    for threshold in (0.5, 0):
        expected = run_tide(ground_truth, detections, threshold)
        assert analysis.count_errors(threshold) == rename_errors(
            {key: len(errors) for key, errors in expected.error_dict.items()}
        )
    assert all(analysis.count_errors(0).values())
    costs = {name: 100 * cost for name, cost in analysis.compute_ap_costs().items()}
    # COCO's recall thresholds are rounded differently from TIDE's, which can move one of the 101 samples of a curve.
    assert costs == pytest.approx(rename_errors(expected.fix_main_errors()), abs=0.3)


def test_confusion_matrix_counts_each_object_and_detection_once():
    boxes = np.array([[x, 0, x + 10, 10] for x in range(0, 120, 20)], float)
    ground_truth = create_ground_truth(boxes[:5], labels=[0, 0, 1, 1, 0], ignored=[False] * 4 + [True])
    rows, labels = [0, 0, 1, 1, 5, 4, 3], np.array([0, 1, 1, 1, 1, 0, 1])
    detections = Instances(boxes[rows], np.array([0.9, 0.8, 0.7, 0.6, 0.6, 0.6, 0.1]), labels)
    analysis = ErrorAnalysis(match_detections(ground_truth, [detections], 2))
    assert analysis.compute_confusion_matrix(0.5).tolist() == [[1, 1, 0], [0, 0, 2], [0, 3, 0]]
    assert analysis.compute_confusion_matrix(0).tolist() == [[1, 1, 0], [0, 1, 1], [0, 3, 0]]
    counts = {name: count for name, count in analysis.count_errors(0.5).items() if count}
    assert counts == {"missed": 2, "background": 1, "classification": 3}
