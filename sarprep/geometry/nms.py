"""Greedy non-maximum suppression."""

import numpy as np

from sarprep.geometry.boxes import compute_iou, find_intersecting_pairs
from sarprep.geometry.oriented import compute_paired_polygon_iou, convert_corners_to_boxes


def compute_nms_mask(boxes: np.ndarray, labels: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return (n,) bool: False for each box whose IoU with an earlier kept box of its label exceeds `iou_threshold`.

    Args:
        boxes: (n, 4) axis-aligned boxes or (n, 4, 2) corners of oriented boxes, by descending score.
        labels: (n,) class indices.
        iou_threshold: At least 0.
    """
    is_oriented = boxes.ndim == 3
    bounds = convert_corners_to_boxes(boxes) if is_oriented else boxes
    first, second = find_intersecting_pairs(bounds, bounds)
    is_candidate = (first < second) & (labels[first] == labels[second])
    first, second = first[is_candidate], second[is_candidate]
    compute_paired_iou = compute_paired_polygon_iou if is_oriented else compute_iou
    is_duplicate = compute_paired_iou(boxes[first].astype(float), boxes[second].astype(float)) > iou_threshold
    is_kept = np.ones(len(boxes), bool)
    for stronger, weaker in zip(first[is_duplicate].tolist(), second[is_duplicate].tolist(), strict=True):
        if is_kept[stronger]:
            is_kept[weaker] = False
    return is_kept
