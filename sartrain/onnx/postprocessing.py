"""What the engine does with a canvas's detections, as a module for `torch.export`."""

import torch
from torch import Tensor, nn

from sartrain.config.settings import Fitted, Settings
from sartrain.models.sarnet_decoding import find_true_rows
from sartrain.onnx.sizes import compute_image_sizes
from sartrain.ops.boxes import clip_boxes
from sartrain.ops.nms import resolve_suppression
from sartrain.structures.instances import ORIENTED_NMS_IOU


def _compute_cross_product(first: Tensor, second: Tensor) -> Tensor:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def compute_rectangle_iou(corners: Tensor) -> Tensor:
    """Return the (K, K) exact IoU of (K, 4, 2) clockwise rectangles. Shapely cannot be exported.

    The intersection's sides are the parts of each rectangle's sides that lie inside the other, and its area is
    the shoelace sum over them.
    """
    corners = corners.double()
    sides = corners[:, [1, 2, 3, 0]] - corners
    # The axes are: the rectangle, the other one, the rectangle's side, and the other's side.
    start, side = corners[:, None, :, None], sides[:, None, :, None]
    edge_start, edge = corners[None, :, None], sides[None, :, None]
    depth, slope = _compute_cross_product(edge, start - edge_start), _compute_cross_product(edge, side)
    slope = torch.where(slope.abs() < 1e-9, torch.full_like(slope, 1e-9), slope)
    crossing = -depth / slope
    entry = torch.where(slope > 0, crossing, torch.zeros_like(slope)).amax(dim=3).float().clamp(0, 1)
    exit_ = torch.where(slope < 0, crossing, torch.ones_like(slope)).amin(dim=3).float().clamp(0, 1)
    inside_fraction = (exit_ - entry).clamp(min=0)
    origin = (corners.mean(dim=1)[:, None] + corners.mean(dim=1)[None]) / 2
    partial_areas = (
        inside_fraction * _compute_cross_product(corners[:, None] - origin[:, :, None], sides[:, None]).float()
    ).sum(dim=2) / 2
    intersections, areas = partial_areas + partial_areas.T, _compute_cross_product(sides[:, 0], sides[:, 1]).float()
    return intersections / (areas[:, None] + areas[None] - intersections).clamp(min=1e-9)


class Postprocessing(nn.Module):
    """Maps an image and the outputs of `CanvasGraph` to the detections of `predict --dense`, in the image's pixels."""

    def __init__(self, settings: Settings, fitted: Fitted, threshold: float) -> None:
        super().__init__()
        self.settings, self.fitted, self.threshold = settings, fitted, threshold

    def forward(
        self, image: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor, corners: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        rows = find_true_rows(scores > 0)
        boxes, scores, labels = boxes[rows], scores[rows], labels[rows]
        size, zoomed_size = compute_image_sizes(image, self.settings, self.fitted)
        scale = (size / zoomed_size).float().flip(0)
        boxes = clip_boxes(boxes * scale.repeat(2), *size.float().unbind())
        is_kept = (scores >= self.threshold) & (scores > 0) & (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        if corners is None:
            return boxes[is_kept], scores[is_kept], labels[is_kept]
        is_duplicate = (compute_rectangle_iou(corners[rows]) > ORIENTED_NMS_IOU) & (labels[:, None] == labels[None])
        is_kept = is_kept & resolve_suppression(is_duplicate[None].float().triu(1), scores[None] > 0)[0]
        return boxes[is_kept], scores[is_kept], labels[is_kept], corners[rows][is_kept] * scale
