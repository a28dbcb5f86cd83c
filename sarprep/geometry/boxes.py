"""Axis-aligned boxes, as (..., 4) arrays of x0, y0, x1, y1.

Functions of two arrays broadcast: (n, 4) with (n, 4) compares pairs, and (n, 1, 4) with (m, 4) gives a matrix.
"""

import numpy as np

MAX_DENSE_PAIRS = 1 << 18  # above this, a spatial index is faster than comparing every pair


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas of `boxes`; 0 for an inverted box."""
    return np.maximum(boxes[..., 2] - boxes[..., 0], 0) * np.maximum(boxes[..., 3] - boxes[..., 1], 0)


def clip_boxes(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the parts of `boxes` inside the boxes `bounds`. A box outside its bounds gets zero area."""
    return np.minimum(np.maximum(boxes, bounds[..., [0, 1, 0, 1]]), bounds[..., [2, 3, 2, 3]])


def compute_intersection_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    widths = np.minimum(first[..., 2], second[..., 2]) - np.maximum(first[..., 0], second[..., 0])
    heights = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union; 0 for two empty boxes."""
    intersections = compute_intersection_areas(first, second)
    return intersections / np.maximum(compute_areas(first) + compute_areas(second) - intersections, 1e-9)


def _have_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    overlap_in_x = (first[..., 0] < second[..., 2]) & (first[..., 2] > second[..., 0])
    return overlap_in_x & (first[..., 1] < second[..., 3]) & (first[..., 3] > second[..., 1])


def find_intersecting_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in (n, 4) `first` and in (m, 4) `second` of the pairs that intersect, in row-major order.

    Boxes that only touch, and boxes of NaN, intersect nothing. Memory is proportional to the number of pairs found.
    """
    if len(first) * len(second) <= MAX_DENSE_PAIRS:
        rows, columns = _have_intersection(first[:, None], second).nonzero()
        return rows, columns
    import shapely

    candidates = shapely.STRtree(shapely.box(*second.T)).query(shapely.box(*first.T))
    rows, columns = np.divmod(np.sort(candidates[0] * len(second) + candidates[1]), len(second))
    is_intersecting = _have_intersection(first[rows], second[columns])
    return rows[is_intersecting], columns[is_intersecting]
