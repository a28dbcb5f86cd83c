"""Scoring the labels of one image for likely errors, from a model's detections and the contrast prior.

Each label is paired with at most one detection nearby. A confident detection without a label suggests a missing
label, a pair that disagrees a misplaced or misclassified one, and a label without a confident detection a spurious
one. The prior is a second opinion that has not learnt the labels: it weights each score by whether the box contains
pixels that stand out from their surroundings.
"""

from typing import NamedTuple

import cv2
import numpy as np

from sarprep.geometry.boxes import compute_areas, compute_intersection_areas, compute_iou, find_intersecting_pairs
from sartrain.structures.instances import Instances

MISSING, MISPLACED, SPURIOUS, MISCLASSIFIED = "missing", "misplaced", "spurious", "misclassified"
SUSPECT_KINDS = (MISSING, MISPLACED, SPURIOUS, MISCLASSIFIED)
MIN_SUSPECT_SCORE = 0.1
EDGE_TOLERANCE = 1.5  # pixels by which a correct label's side may differ from a detection's
MISPLACED_IOUS = (0.55, 0.85)  # the disagreement falls from 1 to 0 over this range
COVERED_FRACTIONS = (0.4, 0.8)  # of the smaller box; over this range a detection becomes part of another object
SEARCH_MARGIN = 0.5  # around a label, as a fraction of its size
MIN_SHAPE_IOU = 0.5  # of a label and a disjoint detection with their centres aligned, for them to be paired
FULL_SUPPORT_DENSITY = 0.1  # the fraction of prior pixels in a box that counts as full support
SURROUND_MARGIN = 16  # pixels
SALIENT_DEVIATIONS = (0.2, 0.8)  # of a box's mean above its surroundings; the salience rises from 0 to 1
VISIBLE_OBJECT_WEIGHT = 0.3  # of a spurious score: an undetected object that is visible is usually the model's error
PRIOR_WEIGHT = 0.5  # the fraction of a score that depends on the prior


class Suspect(NamedTuple):
    kind: str
    score: float  # from 0 to 1; a rank and not a probability
    label_row: int  # -1 for a missing label
    detection_row: int  # -1 for a spurious label


def _expand_boxes(boxes: np.ndarray, margins: np.ndarray | float) -> np.ndarray:
    return np.hstack([boxes[:, :2] - margins, boxes[:, 2:] + margins])


def _sum_boxes(integral: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of an image over each of `boxes`, from its `integral`, and each box's pixel count."""
    height, width = np.subtract(integral.shape, 1)
    x0, y0, x1, y1 = boxes.round().clip(0, [width, height] * 2).astype(int).T
    return integral[y1, x1] - integral[y0, x1] - integral[y1, x0] + integral[y0, x0], (x1 - x0) * (y1 - y0)


def _compute_means(integral: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of an image inside each of `boxes`, and in the ring around it."""
    sums, areas = _sum_boxes(integral, boxes)
    outer_sums, outer_areas = _sum_boxes(integral, _expand_boxes(boxes, SURROUND_MARGIN))
    return sums / np.maximum(areas, 1), (outer_sums - sums) / np.maximum(outer_areas - areas, 1)


def _compute_support(integral: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return 1 for a box with many prior pixels and none around it, and 0 if it has no more than its surroundings."""
    densities, surround_densities = _compute_means(integral, boxes)
    return ((densities - surround_densities) / np.maximum(densities, FULL_SUPPORT_DENSITY)).clip(0, 1)


def _compute_salience(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return how much brighter each box is than its surroundings, from 0 to 1.

    It recognises the objects that the prior lacks: those on a bright sea, and those of a few pixels.
    """
    integral, squared_integral = cv2.integral2(image, sdepth=cv2.CV_64F)
    means, surround_means = _compute_means(integral, boxes)
    deviations = np.sqrt((_compute_means(squared_integral, boxes)[1] - surround_means**2).clip(1))
    return np.interp((means - surround_means) / deviations, SALIENT_DEVIATIONS, (0, 1))


def _weight_by_prior(scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    return scores * (1 - PRIOR_WEIGHT + PRIOR_WEIGHT * evidence)


def _pair_labels(labels: Instances, detections: Instances) -> np.ndarray:
    """Return the row of the detection paired with each label, or -1. Confident, overlapping pairs are formed first."""
    sizes = labels.boxes[:, 2:] - labels.boxes[:, :2]
    rows, columns = find_intersecting_pairs(_expand_boxes(labels.boxes, SEARCH_MARGIN * sizes), detections.boxes)
    ious = compute_iou(labels.boxes[rows], detections.boxes[columns])
    offsets = np.tile(detections.centres[columns] - labels.centres[rows], 2)
    shape_ious = compute_iou(labels.boxes[rows] + offsets, detections.boxes[columns])
    priorities = detections.scores[columns] * (ious + 0.1 * shape_ious) * ((ious > 0) | (shape_ious >= MIN_SHAPE_IOU))
    paired_rows, is_paired = np.full(len(labels), -1), np.zeros(len(detections), bool)
    for pair in np.argsort(-priorities, kind="stable")[: np.count_nonzero(priorities)].tolist():
        if paired_rows[rows[pair]] < 0 and not is_paired[columns[pair]]:
            paired_rows[rows[pair]], is_paired[columns[pair]] = columns[pair], True
    return paired_rows


def _score_labels(
    labels: Instances, detections: Instances, paired_rows: np.ndarray, integral: np.ndarray, image: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each label's score for each kind of error that a label can have."""
    is_paired = paired_rows >= 0
    boxes, confidences, classes = labels.boxes.copy(), np.zeros(len(labels)), labels.labels.copy()
    paired = detections[paired_rows[is_paired]]
    boxes[is_paired], confidences[is_paired], classes[is_paired] = paired.boxes, paired.scores, paired.labels
    ious = compute_iou(labels.boxes + (boxes - labels.boxes).clip(-EDGE_TOLERANCE, EDGE_TOLERANCE), boxes)
    disagreements = np.interp(ious, MISPLACED_IOUS, (1, 0))
    label_support, detection_support = _compute_support(integral, labels.boxes), _compute_support(integral, boxes)
    visibilities = np.maximum(label_support, _compute_salience(image, labels.boxes))
    return {
        MISPLACED: _weight_by_prior(
            confidences * disagreements, np.minimum(1, 2 * detection_support - label_support).clip(0)
        ),
        SPURIOUS: (1 - confidences) ** 2 * np.interp(visibilities, (0, 1), (1, VISIBLE_OBJECT_WEIGHT)),
        MISCLASSIFIED: confidences * (1 - disagreements) * (classes != labels.labels),
    }


def _score_unpaired_detections(
    labels: Instances, detections: Instances, rows: np.ndarray, integral: np.ndarray
) -> np.ndarray:
    """Return the score of a missing label at each of the detections `rows`."""
    # A detection is explained by a label that covers it, or by a more confident detection.
    candidates, others = detections[rows], np.vstack([detections.boxes, labels.boxes])
    pair_rows, pair_columns = find_intersecting_pairs(candidates.boxes, others)
    first, second = candidates.boxes[pair_rows], others[pair_columns]
    fractions = compute_intersection_areas(first, second) / np.minimum(
        compute_areas(first), compute_areas(second)
    ).clip(1)
    is_explanation = (pair_columns >= len(detections)) | (pair_columns < rows[pair_rows])
    covered_fractions = np.zeros(len(rows))
    np.maximum.at(covered_fractions, pair_rows, fractions * is_explanation)
    scores = candidates.scores * np.interp(covered_fractions, COVERED_FRACTIONS, (1, 0))
    return _weight_by_prior(scores, _compute_support(integral, candidates.boxes))


def find_suspects(
    labels: Instances, detections: Instances, image: np.ndarray, prior: np.ndarray, recall: float = 1
) -> list[Suspect]:
    """Return the likely label errors of one image.

    Args:
        labels: Its objects, with `ignored`. An ignored one explains detections, and is never a suspect.
        detections: In descending order of `scores`, which are scaled so that the confidence threshold is 0.5.
        image, prior: Its (H, W) grey levels and contrast prior.
        recall: The model's, on the whole split. The more objects it misses, the less an undetected label means.
    """
    integral = cv2.integral(np.ascontiguousarray(prior).view(np.uint8))
    paired_rows = _pair_labels(labels, detections)
    label_scores = _score_labels(labels, detections, paired_rows, integral, image)
    label_scores[SPURIOUS] *= recall
    suspects = []
    for row in np.flatnonzero(~labels.ignored).tolist():
        score, kind = max((float(scores[row]), kind) for kind, scores in label_scores.items())
        suspects.append(Suspect(kind, score, row, -1 if kind == SPURIOUS else int(paired_rows[row])))
    rows = np.setdiff1d(np.arange(len(detections)), paired_rows)
    scores = _score_unpaired_detections(labels, detections, rows, integral)
    suspects += [Suspect(MISSING, score, -1, row) for score, row in zip(scores.tolist(), rows.tolist(), strict=True)]
    return [suspect for suspect in suspects if suspect.score >= MIN_SUSPECT_SCORE]
