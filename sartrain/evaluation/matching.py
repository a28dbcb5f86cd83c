"""COCO's greedy matching of detections to objects, for all IoU thresholds and area ranges at once."""

import numpy as np

from sarprep.geometry.boxes import compute_areas, compute_intersection_areas, compute_iou, find_intersecting_pairs
from sarprep.geometry.oriented import compute_paired_polygon_iou, convert_corners_to_boxes, has_corners
from sartrain.evaluation.metrics import (
    AREA_RANGES,
    FALSE_POSITIVE,
    IGNORED,
    IOU_50,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    Matches,
    Overlaps,
)
from sartrain.structures.instances import Instances

BACKGROUND_IOU = 0.1  # TIDE's; lower overlaps are not stored
DETECTIONS_PER_CHUNK = 4096  # bounds the memory for candidate pairs


def _compute_bounds(instances: Instances, oriented: bool) -> np.ndarray:
    """Return (n, 4) boxes that enclose the upright boxes and, if `oriented`, the oriented ones."""
    boxes = instances.boxes.astype(float)
    if not oriented:
        return boxes
    assert instances.corners is not None
    hulls = convert_corners_to_boxes(instances.corners)
    return np.hstack([np.fmin(boxes, hulls)[:, :2], np.fmax(boxes, hulls)[:, 2:]])


def _compute_paired_ious(detections: Instances, objects: Instances, oriented: bool) -> np.ndarray:
    """Return the IoU of each pair. For a crowd it is the fraction of the detection that lies inside the crowd."""
    boxes, object_boxes = detections.boxes.astype(float), objects.boxes.astype(float)
    inside_fractions = compute_intersection_areas(boxes, object_boxes) / np.maximum(compute_areas(boxes), 1e-12)
    ious = np.where(objects.crowd, inside_fractions, compute_iou(boxes, object_boxes))
    if oriented:
        assert detections.corners is not None and objects.corners is not None
        is_counted = ~objects.ignored
        ious[is_counted] = compute_paired_polygon_iou(detections.corners[is_counted], objects.corners[is_counted])
    return ious


def _compute_overlaps(detections: Instances, ground_truth: Instances, oriented: bool) -> Overlaps:
    """Return the pairs within an image whose IoU is at least `BACKGROUND_IOU`."""
    bounds, object_bounds = _compute_bounds(detections, oriented), _compute_bounds(ground_truth, oriented)
    # Offsetting each image along x lets one spatial query serve all images.
    low, high = object_bounds.min(initial=0) - 1, object_bounds.max(initial=0) + 1
    stride = np.array([high - low, 0, high - low, 0])
    bounds = bounds.clip(low, high) + detections.images[:, None] * stride
    object_bounds += ground_truth.images[:, None] * stride
    chunks = [Overlaps(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    order = np.argsort(bounds[:, 0])
    for start in range(0, len(order), DETECTIONS_PER_CHUNK):
        rows = order[start : start + DETECTIONS_PER_CHUNK]
        is_near = (object_bounds[:, 2] > bounds[rows, 0].min()) & (object_bounds[:, 0] < bounds[rows, 2].max())
        columns = np.flatnonzero(is_near)
        pair_rows, pair_columns = find_intersecting_pairs(bounds[rows], object_bounds[columns])
        rows, columns = rows[pair_rows], columns[pair_columns]
        ious = _compute_paired_ious(detections[rows], ground_truth[columns], oriented)
        chunks.append(Overlaps(rows, columns, ious).select(ious >= BACKGROUND_IOU))
    overlaps = Overlaps(*map(np.concatenate, zip(*chunks, strict=True)))
    return overlaps.select(np.lexsort((overlaps.objects, overlaps.detections)))


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return, for each element, the number of earlier elements of the same group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _assign_objects(
    candidates: Overlaps, groups: np.ndarray, is_counted: np.ndarray, is_ignored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Let each detection in turn take its best free object.

    Detections of different groups never compete, so round k handles the k-th detection of every group at once.

    Args:
        candidates: The pairs of one class that reach the lowest IoU threshold.
        groups: For each detection, a key of its image and class.
        is_counted: (area ranges, objects).
        is_ignored: For each object, whether any number of detections may take it.

    Returns:
        The n detections that have a candidate, and the (area ranges, IoU thresholds, n) object of each, or -1.
    """
    rows, pair_rows = np.unique(candidates.detections, return_inverse=True)
    rounds = _rank_within_groups(groups[rows])[pair_rows]
    shape = len(AREA_RANGES), len(IOU_THRESHOLDS)
    assigned, is_free = np.full((*shape, len(rows)), -1, np.int32), np.ones((*shape, len(is_ignored)), bool)
    # Within a detection, order by IoU and then by object: COCO takes the last of the best.
    order = np.lexsort((candidates.objects, candidates.ious, pair_rows, rounds))
    round_ends = np.bincount(rounds).cumsum()
    for pairs in np.split(order, round_ends)[:-1]:
        objects, starts = candidates.objects[pairs], np.flatnonzero(np.diff(pair_rows[pairs], prepend=-1))
        is_eligible = (candidates.ious[pairs] >= IOU_THRESHOLDS[:, None]) & is_free[:, :, objects]
        priorities = np.arange(len(pairs)) + len(pairs) * is_counted[:, None, objects]  # counted objects come first
        best = np.maximum.reduceat(np.where(is_eligible, priorities, -1), starts, axis=2)
        range_indices, iou_indices, slots = np.nonzero(best >= 0)
        winners = objects[best[range_indices, iou_indices, slots] % len(pairs)]
        assigned[range_indices, iou_indices, pair_rows[pairs[starts[slots]]]] = winners
        is_free[range_indices, iou_indices, winners] = is_ignored[winners]
    return rows, assigned


def _is_in_area_ranges(areas: np.ndarray) -> np.ndarray:
    """Return an (area ranges, n) mask."""
    return np.array([(areas >= low) & (areas <= high) for low, high in AREA_RANGES.values()])


def match_detections(
    ground_truth: Instances,
    image_detections: list[Instances],
    class_count: int,
    oriented: bool = False,
    image_ranks: np.ndarray | None = None,
) -> Matches:
    """Match detections to objects as COCO does.

    Args:
        ground_truth: The objects, with `areas`, `ignored`, `crowd` and `images` (indices into `image_detections`).
        image_detections: The detections of each image.
        class_count: The number of classes.
        oriented: Use the polygon IoU of the oriented boxes, and ignore objects that have none.
        image_ranks: Breaks ties between equal scores, lowest rank first. The default is the order of the images.
    """
    if oriented:
        assert ground_truth.corners is not None
        ground_truth = ground_truth.replace(ignored=ground_truth.ignored | ~has_corners(ground_truth.corners))
    images = np.repeat(np.arange(len(image_detections)), list(map(len, image_detections)))
    detections = Instances.concatenate(image_detections).replace(images=images, input_indices=np.arange(len(images)))
    detections = detections[np.lexsort((images if image_ranks is None else image_ranks[images], -detections.scores))]
    groups = detections.images * class_count + detections.labels
    detections = detections.replace(ranks=_rank_within_groups(groups))

    overlaps = _compute_overlaps(detections, ground_truth, oriented)
    is_same_class = detections.labels[overlaps.detections] == ground_truth.labels[overlaps.objects]
    candidates = overlaps.select(is_same_class & (overlaps.ious >= IOU_THRESHOLDS[0]))
    is_counted = _is_in_area_ranges(ground_truth.areas) & ~ground_truth.ignored
    rows, assigned = _assign_objects(candidates, groups, is_counted, ground_truth.ignored)

    # An unmatched detection is a false positive in its own area range, and is ignored in the others.
    unmatched = np.where(_is_in_area_ranges(compute_areas(detections.boxes.astype(float))), FALSE_POSITIVE, IGNORED)
    outcomes = np.repeat(unmatched[:, None].astype(np.int8), len(IOU_THRESHOLDS), axis=1)
    is_true_positive = is_counted[np.arange(len(AREA_RANGES))[:, None, None], assigned]
    matched = np.where(is_true_positive, TRUE_POSITIVE, IGNORED)
    outcomes[:, :, rows] = np.where(assigned < 0, outcomes[:, :, rows], matched)
    matched_objects = np.full(len(detections), -1)
    matched_objects[rows] = assigned[0, IOU_50]
    return Matches(
        len(image_detections), class_count, ground_truth, detections, overlaps, is_counted, outcomes, matched_objects
    )
