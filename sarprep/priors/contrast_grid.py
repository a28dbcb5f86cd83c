"""Grid search for the contrast prior's threshold, Eps and MinPts on labelled images."""

from collections.abc import Sequence

import cv2
import numpy as np

from sarprep.priors.brightness import compute_pixel_bounds
from sarprep.priors.contrast import compute_local_contrast
from sarprep.priors.grid import BOXES, OUTLINE_IOU, SHIPS_KEPT, rasterize_outlines, score_image
from sarprep.priors.parameters import MASK_LEVELS, ContrastFit, ContrastRule

THRESHOLDS = [0.4, 0.6, 0.85, 1.2, 1.7, 2.4]
EPS = [2.0, 4.0]
MIN_PTS = list(range(1, 50))  # a disc of radius 4 holds 49 pixels
MAX_BOX_RING_LENGTH = 10  # a ring of four corners, closed or not, is a box and not an outline


def segment_box_foreground(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return (H, W) bool: the pixels above Otsu's threshold in each of `boxes`, a substitute for outlines."""
    mask = np.zeros(image.shape, bool)
    for x0, y0, x1, y1 in compute_pixel_bounds(boxes).tolist():
        smoothed = cv2.blur(image[y0:y1, x0:x1], (3, 3))
        mask[y0:y1, x0:x1] |= smoothed > cv2.threshold(smoothed, 0, 255, cv2.THRESH_OTSU)[0]
    return mask


def score_contrast_rules(image: np.ndarray, boxes: np.ndarray, rings: Sequence[np.ndarray] | None) -> np.ndarray:
    """Return `score_image` for each threshold, to be summed over images and passed to `select_contrast_rule`."""
    if rings and any(len(ring) > MAX_BOX_RING_LENGTH for ring in rings):
        outline = rasterize_outlines(image.shape, rings)
    else:
        outline = segment_box_foreground(image, boxes)
    contrast = compute_local_contrast(image)
    masks = ((contrast > threshold).view(np.uint8) for threshold in THRESHOLDS)
    return np.stack([score_image(mask, boxes, outline, MASK_LEVELS, EPS, MIN_PTS) for mask in masks])


def select_contrast_rule(sums: np.ndarray) -> ContrastFit:
    """Return the rule that maximizes IoU × object recall. IoU alone would discard the small objects."""
    iou, ships_kept = sums[:, OUTLINE_IOU] / sums[:, BOXES], sums[:, SHIPS_KEPT] / sums[:, BOXES]
    best = np.unravel_index(np.argmax(iou * ships_kept), iou.shape)
    rule = ContrastRule(threshold=THRESHOLDS[best[0]], eps=EPS[best[1]], min_pts=MIN_PTS[best[2]])
    return ContrastFit(rule=rule, outline_iou=iou[best], ships_kept=ships_kept[best])
