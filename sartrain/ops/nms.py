"""Non-maximum suppression for a whole batch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchvision.ops import nms

from sartrain.ops.boxes import compute_iou
from sartrain.structures.batch import gather_rows
from sartrain.structures.instances import Instances

MAX_ITERATIONS = 32
CANDIDATES_PER_DETECTION = 10
# The maximum box count of several images in one `nms` call, whose cost is quadratic. Other devices lack float64.
MAX_JOINT_BOXES = {"cuda": 8192, "cpu": 256}


def resolve_suppression(suppresses: Tensor, valid: Tensor) -> Tensor:
    """Return greedy NMS's (B, K) mask. `suppresses` is (B, K, K): 1 where a box overlaps a lower-scoring one.

    Iteration t resolves every box whose chain of suppressors is at most t long.
    """
    keep = valid
    for _ in range(MAX_ITERATIONS):
        keep = valid & (keep[:, None].to(suppresses.dtype) @ suppresses == 0)[:, 0]
    return keep


def compute_nms_mask_on_device(boxes: Tensor, valid: Tensor, iou_threshold: float) -> Tensor:
    """Return `compute_nms_mask` without a host synchronisation, for a training step, where K is small."""
    # Autocast's type is enough: the result only tests whether a sum of zeros and ones is zero.
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32
    return resolve_suppression(
        (compute_iou(boxes[:, :, None], boxes[:, None]) > iou_threshold).triu(1).to(dtype), valid
    )


def _group_images(box_counts: list[int], max_boxes: int) -> Iterator[int]:
    """Yield the box count of each group of consecutive images. Only a group of one may exceed `max_boxes`."""
    total = 0
    for count in box_counts:
        if total and total + count > max_boxes:
            yield total
            total = 0
        total += count
    yield total


def compute_nms_mask(boxes: Tensor, valid: Tensor, iou_threshold: float) -> Tensor:
    """Return the (B, K) mask of the `valid` boxes that greedy NMS keeps. (B, K, 4) `boxes` are sorted by score."""
    indices = valid.flatten().nonzero()[:, 0]
    boxes = boxes.flatten(0, 1)[indices]
    groups = [(boxes, indices)]
    if valid.shape[0] > 1 and len(indices):
        if max_boxes := MAX_JOINT_BOXES.get(boxes.device.type, 0):
            # Each image gets its own range of coordinates. In float64 the shift does not round them.
            boxes = boxes.double() + (indices // valid.shape[1])[:, None] * (2 * boxes.abs().max().double().ceil() + 1)
        group_sizes = list(_group_images(valid.sum(dim=1).tolist(), max_boxes))
        groups = list(zip(boxes.split(group_sizes), indices.split(group_sizes), strict=True))
    kept = torch.cat([rows[nms(group, -rows.to(group.dtype), iou_threshold)] for group, rows in groups])
    return torch.zeros_like(valid).flatten().scatter(0, kept, True).view_as(valid)


def select_detections(
    boxes: Tensor,
    scores: Tensor,
    min_score: Tensor | float,
    iou_threshold: float,
    max_detections: int,
    corners: Tensor | None = None,
) -> Instances:
    """Return each image's best detections after NMS, padded with scores of 0. Non-finite ones are dropped.

    Args:
        boxes: (B, A, 4).
        scores: (B, A, C).
        min_score: The lowest score that is kept.
        iou_threshold: The IoU above which the weaker of two detections of one class is suppressed.
        max_detections: K, unless there are fewer candidates.
        corners: (B, A, 4, 2) oriented boxes, which are selected with their upright ones.
    """
    class_count = scores.shape[2]
    scores = torch.where(scores >= min_score, scores, 0).flatten(1)
    scores, flat_indices = scores.topk(torch.sym_min(scores.shape[1], CANDIDATES_PER_DETECTION * max_detections))
    boxes, labels = gather_rows(boxes, flat_indices // class_count), flat_indices % class_count
    valid = (scores > 0) & (boxes.abs().sum(dim=2) < torch.inf)
    boxes = torch.where(valid[..., None], boxes, 0)
    # Each class gets its own range of coordinates, so that classes never suppress each other.
    separated_boxes = boxes + labels[..., None] * (boxes.amax(dim=(1, 2), keepdim=True) + 1)
    scores, rows = (scores * compute_nms_mask(separated_boxes, valid, iou_threshold)).topk(
        torch.sym_min(scores.shape[1], max_detections)
    )
    kept_corners = None if corners is None else gather_rows(corners, gather_rows(flat_indices // class_count, rows))
    return Instances(gather_rows(boxes, rows), scores, gather_rows(labels, rows), kept_corners)
