"""IoU losses of corresponding boxes. torchvision's index by a mask, which synchronises with the host."""

import math

import torch
from torch import Tensor

from sartrain.ops.boxes import compute_areas, compute_centres, compute_iou, compute_sizes

EPSILON = 1e-7


def _compute_enclosing_boxes(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat(
        [torch.minimum(first[..., :2], second[..., :2]), torch.maximum(first[..., 2:], second[..., 2:])], -1
    )


def compute_giou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    iou = compute_iou(boxes, gt_boxes)
    union = (compute_areas(boxes) + compute_areas(gt_boxes)) / (1 + iou)
    return 2 - iou - union / (compute_areas(_compute_enclosing_boxes(boxes, gt_boxes)) + EPSILON)


def compute_ciou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    iou = compute_iou(boxes, gt_boxes)
    diagonal = compute_sizes(_compute_enclosing_boxes(boxes, gt_boxes)).square().sum(dim=-1) + EPSILON
    distance = (compute_centres(boxes) - compute_centres(gt_boxes)).square().sum(dim=-1) / diagonal
    first, second = (
        torch.atan(compute_sizes(b)[..., 0] / (compute_sizes(b)[..., 1] + EPSILON)) for b in (boxes, gt_boxes)
    )
    aspect = 4 / math.pi**2 * (first - second).square()
    return 1 - iou + distance + (aspect / (1 - iou + aspect + EPSILON)).detach() * aspect
