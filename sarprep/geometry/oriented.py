"""Oriented boxes, as (n, 4, 2) arrays of corners. An object without an oriented box has a row of NaN.

The corners run clockwise in the image. The first side is a long one, and points right or else straight down.
"""

from collections.abc import Sequence

import numpy as np

from sarprep.geometry.boxes import find_intersecting_pairs

RECTANGLE_TOLERANCE_PX = 1  # the distance of a labelled rectangle's rounded corners from the true ones


def create_missing_corners(count: int) -> np.ndarray:
    return np.full((count, 4, 2), np.nan, np.float32)


def has_corners(corners: np.ndarray) -> np.ndarray:
    """Return (n,) bool: False for the rows of NaN."""
    return ~np.isnan(corners[:, 0, 0])


def convert_boxes_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Return the corners of (n, 4) axis-aligned `boxes`, clockwise from the top left."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def convert_corners_to_boxes(corners: np.ndarray) -> np.ndarray:
    """Return the (n, 4) axis-aligned bounding boxes of `corners`."""
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def fill_missing_corners(corners: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return `corners`, with the corners of the axis-aligned `boxes` in the rows of NaN."""
    return np.where(np.isnan(corners), convert_boxes_to_corners(boxes), corners)


def fit_rectangles(quadrilaterals: np.ndarray) -> np.ndarray:
    """Return the best-fitting rectangles of (n, 4, 2) `quadrilaterals`, which may have any start and winding order."""
    a, b, c, d = (quadrilaterals.astype(float) @ (1, 1j)).T  # points as complex numbers
    first, second = (b - a + c - d) / 2, (d - a + c - b) / 2
    is_first_longer = np.abs(first) >= np.abs(second)
    major, minor = np.where(is_first_longer, first, second), np.where(is_first_longer, second, first)
    # A 90° rotation negates a side's square, so both sides give the direction, each weighted by its length.
    direction = np.exp(0.5j * np.angle(major**2 - minor**2 + 1e-9j))
    length, beam = np.abs((major * direction.conj()).real), np.abs((minor * direction.conj()).imag)
    offsets = np.outer(length, [-1, 1, 1, -1]) + 1j * np.outer(beam, [-1, -1, 1, 1])
    points = (a + b + c + d)[:, None] / 4 + direction[:, None] * offsets / 2
    return np.stack([points.real, points.imag], axis=2).astype(np.float32)


def fit_enclosing_rectangles(outlines: Sequence[Sequence[Sequence[float]]]) -> np.ndarray:
    """Return the oriented box of each of `outlines`, which are lists of rings of x, y, x, y, ...

    It is the minimum-area rectangle, unless the outline is a rectangle with rounded coordinates: that would grow
    by a pixel, which is a tenth of a small ship's beam.
    """
    corners = create_missing_corners(len(outlines))
    quadrilateral_rows = [row for row, rings in enumerate(outlines) if len(rings) == 1 and len(rings[0]) == 8]
    quadrilaterals = np.array([outlines[row][0] for row in quadrilateral_rows]).reshape(-1, 4, 2)
    fitted = fit_rectangles(quadrilaterals)
    errors = np.linalg.norm(quadrilaterals[:, :, None] - fitted[:, None], axis=3).min(axis=2).max(axis=1)
    corners[quadrilateral_rows] = np.where((errors <= RECTANGLE_TOLERANCE_PX)[:, None, None], fitted, np.nan)

    polygon_rows = [row for row in np.flatnonzero(~has_corners(corners)).tolist() if len(outlines[row])]
    if polygon_rows:
        import cv2

        polygons = (np.concatenate(outlines[row], dtype=np.float32).reshape(-1, 2) for row in polygon_rows)
        rectangles = [cv2.boxPoints(cv2.minAreaRect(points)) for points in polygons]
        corners[polygon_rows] = fit_rectangles(np.array(rectangles))
    corners[measure_rectangles(corners)[1] < 0.01] = np.nan  # collinear points
    return corners


def measure_rectangles(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each box's length, its beam, and its axis in degrees from 0 to 180, clockwise from the image's top."""
    major, minor = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
    return np.hypot(*major.T), np.hypot(*minor.T), np.degrees(np.arctan2(major[:, 0], -major[:, 1])) % 180


def compute_paired_polygon_iou(first: np.ndarray, second: np.ndarray, bounds: np.ndarray | None = None) -> np.ndarray:
    """Return (n,) the exact IoU of corresponding oriented boxes, clipped to the box `bounds` if that is given."""
    if not len(first):
        return np.zeros(0)
    import shapely

    left, right = shapely.polygons(first), shapely.polygons(second)
    if bounds is not None:
        left, right = (shapely.intersection(polygons, shapely.box(*bounds)) for polygons in (left, right))
    intersections = shapely.area(shapely.intersection(left, right))
    return intersections / np.maximum(shapely.area(left) + shapely.area(right) - intersections, 1e-9)


def compute_polygon_iou(first: np.ndarray, second: np.ndarray, bounds: np.ndarray | None = None) -> np.ndarray:
    """Return (n, m) `compute_paired_polygon_iou` of every pair of boxes; 0 where either is missing."""
    ious = np.zeros((len(first), len(second)))
    rows, columns = find_intersecting_pairs(convert_corners_to_boxes(first), convert_corners_to_boxes(second))
    ious[rows, columns] = compute_paired_polygon_iou(first[rows], second[columns], bounds)
    return ious
