"""Merging the detections of overlapping tiles, so that each object is reported once, with its full extent.

Two tiles' boxes are one object if they agree inside the tiles' overlap. Boxes are paired one to one
and never within a tile, so ships moored side by side stay separate.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sarprep.geometry.boxes import clip_boxes, compute_iou
from sarprep.geometry.oriented import compute_polygon_iou, fit_enclosing_rectangles
from sarprep.geometry.windows import Window
from sartrain.structures.instances import Instances

MATCH_IOU, ORIENTED_MATCH_IOU = 0.5, 0.3  # a thin box loses more overlap to a small error
EDGE_TOLERANCE = 4  # pixels within which a box touches a tile's edge, or a centre is inside a tile's core


def _compute_bounds(windows: Sequence[Window]) -> np.ndarray:
    """Return (n, 4) x0 y0 x1 y1."""
    return np.array([(w.left, w.top, w.left + w.width, w.top + w.height) for w in windows]).reshape(-1, 4)


def _compute_cores(bounds: np.ndarray) -> np.ndarray:
    """Return each tile's core: its bounds up to the middle of its overlap with each neighbour."""
    cores = bounds.astype(float)
    for axis in (0, 1):
        spans, span_indices = np.unique(bounds[:, axis::2], axis=0, return_inverse=True)
        borders = np.concatenate([[-np.inf], (spans[1:, 0] + spans[:-1, 1]) / 2, [np.inf]])
        cores[:, axis], cores[:, axis + 2] = borders[span_indices.ravel()], borders[span_indices.ravel() + 1]
    return cores


def _compute_iou_within(first: Instances, second: Instances, overlap_bounds: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the IoU matrix of the parts inside `overlap_bounds`, and the minimum IoU of a match."""
    if first.corners is not None and second.corners is not None:
        return compute_polygon_iou(first.corners, second.corners, overlap_bounds), ORIENTED_MATCH_IOU
    return compute_iou(
        clip_boxes(first.boxes, overlap_bounds)[:, None], clip_boxes(second.boxes, overlap_bounds)
    ), MATCH_IOU


def _match_detections(first: Instances, second: Instances, overlap_bounds: np.ndarray) -> Iterator[tuple[int, int]]:
    iou, min_iou = _compute_iou_within(first, second, overlap_bounds)
    iou[first.labels[:, None] != second.labels] = 0
    # High scores are matched first, or a low-scoring duplicate could take the match of a correct box.
    match_scores = np.where(iou >= min_iou, iou * first.scores[:, None] * second.scores, 0)
    pairs = np.argwhere(match_scores)
    is_row_matched, is_column_matched = np.zeros(len(first), bool), np.zeros(len(second), bool)
    for row, column in pairs[np.argsort(-match_scores[tuple(pairs.T)], kind="stable")].tolist():
        if not (is_row_matched[row] or is_column_matched[column]):
            is_row_matched[row] = is_column_matched[column] = True
            yield row, column


def _group_detections(bounds: np.ndarray, parts: Sequence[Instances]) -> np.ndarray:
    """Return an id for each detection of the concatenated `parts`, which is equal for those of one object."""
    counts = np.array([len(part) for part in parts])
    starts, parents = counts.cumsum() - counts, np.arange(counts.sum())

    def find_root(row: int) -> int:
        while parents[row] != row:
            row = parents[row]
        return row

    for tile_index in np.flatnonzero(counts).tolist():
        overlap_bounds = np.hstack(
            [np.maximum(bounds[:, :2], bounds[tile_index, :2]), np.minimum(bounds[:, 2:], bounds[tile_index, 2:])]
        )
        is_neighbour = (overlap_bounds[:, 2:] > overlap_bounds[:, :2]).all(axis=1) & (counts > 0)
        for other_index in np.flatnonzero(is_neighbour[:tile_index]).tolist():
            for row, column in _match_detections(parts[tile_index], parts[other_index], overlap_bounds[other_index]):
                parents[find_root(starts[tile_index] + row)] = find_root(starts[other_index] + column)
    return np.array([find_root(row) for row in range(len(parents))])


def merge_tiles(windows: Sequence[Window], parts: Sequence[Instances]) -> Instances:
    """Merge `parts`, the detections of each of `windows` in image pixels. Extra fields are kept."""
    if len(parts) == 1:
        return parts[0]
    bounds, detections = _compute_bounds(windows), Instances.concatenate(parts)
    if not len(detections):
        return detections
    group_ids = _group_detections(bounds, parts)
    tile_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    image_bounds = np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])
    is_truncated = (
        (np.abs(detections.boxes - bounds[tile_indices]) < EDGE_TOLERANCE) & (bounds[tile_indices] != image_bounds)
    ).any(axis=1)
    cores = _compute_cores(bounds)[tile_indices]
    is_in_core = (
        (detections.centres >= cores[:, :2] - EDGE_TOLERANCE) & (detections.centres <= cores[:, 2:] + EDGE_TOLERANCE)
    ).all(axis=1)

    # A group's representative is chosen by: not truncated by an edge, then in its tile's core, then by score.
    order = np.lexsort((-detections.scores, ~is_in_core, is_truncated, group_ids))
    starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
    representatives = order[starts]
    merged = detections[representatives].replace(scores=np.maximum.reduceat(detections.scores[order], starts))
    for row in np.flatnonzero(is_truncated[representatives]).tolist():  # no tile contains the whole object
        fragments = detections[group_ids == group_ids[representatives[row]]]
        merged.boxes[row] = [*fragments.boxes[:, :2].min(axis=0), *fragments.boxes[:, 2:].max(axis=0)]
        if merged.corners is not None:
            merged.corners[row] = fit_enclosing_rectangles([[fragments.outlines.ravel().tolist()]])[0]

    # A box only in one tile's margin is a fragment, or was rejected by the tile that has the most context for it.
    merged = merged[np.logical_or.reduceat(is_in_core[order], starts)]
    return merged[np.argsort(-merged.scores, kind="stable")]
