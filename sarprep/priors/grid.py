"""Scoring every Eps and MinPts against the labels, with one pass over an image for each Eps."""

from collections.abc import Sequence

import numba
import numpy as np

from sarprep.priors.brightness import compute_pixel_bounds
from sarprep.priors.dbscan import compute_survival, find_kept_pixels
from sarprep.priors.parameters import Grid

# Scores are summed as integers, so that the order of the sum cannot change a selection.
FIXED_POINT_SCALE = 2**32
IOU, SHIPS_KEPT, OUTLINE_IOU, BOXES, OUTLINED_BOXES = range(5)


def rasterize_outlines(shape: tuple[int, ...], rings: Sequence[np.ndarray]) -> np.ndarray:
    from PIL import Image, ImageDraw

    mask = Image.new("L", (shape[1], shape[0]))
    draw = ImageDraw.Draw(mask)
    for ring in rings:
        draw.polygon(np.rint(ring).tolist(), fill=1)
    return np.asarray(mask).view(bool)


@numba.njit(nogil=True, cache=True)
def _count_survivors(survival: np.ndarray, min_pts: np.ndarray) -> np.ndarray:
    """Return (Eps, MinPts): how many of the (Eps, n) `survival` values, at most `max(min_pts)`, reach each MinPts."""
    counts, cap = np.empty((len(survival), len(min_pts)), np.int64), min_pts.max()
    for row in range(len(survival)):
        # Adjacent values are often equal; four histograms keep an increment from waiting for the previous one.
        histograms = np.zeros((cap + 2, 4), np.int64)
        for index in range(survival.shape[1]):
            histograms[np.uint16(survival[row, index]), index & 3] += 1
        at_least = histograms[:, 0]
        for value in range(cap, -1, -1):
            at_least[value] += at_least[value + 1] + histograms[value, 1] + histograms[value, 2] + histograms[value, 3]
        for column in range(len(min_pts)):
            counts[row, column] = at_least[min_pts[column]]
    return counts


@numba.njit(nogil=True, cache=True)
def _match_boxes(
    positions: np.ndarray, width: int, survival: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each kept pixel is in one of the `bounds`, and (Eps, bounds) the largest `survival` in each."""
    is_in_box = np.zeros(len(positions), np.bool_)
    maxima = np.zeros((len(survival), len(bounds)), np.int16)
    for box, (x0, y0, x1, y1) in enumerate(bounds):
        for y in range(y0, y1):
            index = np.searchsorted(positions, y * width + x0)
            while index < len(positions) and positions[index] < y * width + x1:
                is_in_box[index] = True
                for row in range(len(survival)):
                    maxima[row, box] = max(maxima[row, box], survival[row, index])
                index += 1
    return is_in_box, maxima


def score_image(
    image: np.ndarray,
    boxes: np.ndarray,
    outline: np.ndarray | None,
    levels: tuple[int, int],
    eps: Sequence[float],
    min_pts: Sequence[int],
) -> np.ndarray:
    """Return (5, Eps, MinPts) integers to be summed over images and passed to `make_grid`. `eps` must ascend."""
    positions, thresholds = find_kept_pixels(image, levels), np.array(min_pts)
    survival = compute_survival(positions, image.shape, eps, max(min_pts))
    prior_areas = _count_survivors(survival, thresholds)

    def compute_weighted_iou(is_on_ship: np.ndarray, ship_area: int) -> np.ndarray:
        intersections = _count_survivors(survival.compress(is_on_ship, axis=1), thresholds)
        unions = np.maximum(prior_areas + ship_area - intersections, 1)
        return np.rint(FIXED_POINT_SCALE * len(boxes) * intersections / unions)

    is_in_box, box_maxima = _match_boxes(positions, image.shape[1], survival, compute_pixel_bounds(boxes))
    sums = np.zeros((5, len(eps), len(min_pts)), np.int64)
    sums[IOU] = compute_weighted_iou(is_in_box, int(np.count_nonzero(is_in_box)))
    sums[SHIPS_KEPT] = FIXED_POINT_SCALE * _count_survivors(box_maxima, thresholds)
    sums[BOXES] = FIXED_POINT_SCALE * len(boxes)
    if outline is not None:
        sums[OUTLINE_IOU] = compute_weighted_iou(outline.ravel()[positions], int(np.count_nonzero(outline)))
        sums[OUTLINED_BOXES] = sums[BOXES]
    return sums


def make_grid(sums: np.ndarray, eps: list[float], min_pts: list[int]) -> Grid:
    outlined_counts = sums[OUTLINED_BOXES]
    return Grid(
        eps=eps,
        min_pts=min_pts,
        iou=(sums[IOU] / sums[BOXES]).tolist(),
        ships_kept=(sums[SHIPS_KEPT] / sums[BOXES]).tolist(),
        outline_iou=(sums[OUTLINE_IOU] / outlined_counts).tolist() if outlined_counts.any() else None,
    )
