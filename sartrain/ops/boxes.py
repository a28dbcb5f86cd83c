"""Box arithmetic, anchors and box coding. Every function takes any leading dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)
MAX_CACHED_GRIDS = 32
MIN_SIDE = 2  # pixels
MAX_ROI_SIDE, MAX_ROI_COORDINATE = 4096, 1e6  # pixels
Shapes = tuple[tuple[float, float], ...]


def compute_centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def convert_cxcywh_to_xyxy(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def clip_boxes(boxes: Tensor, height: Any, width: Any) -> Tensor:
    corners = boxes.clamp(min=0).unflatten(-1, (2, 2))
    return torch.stack([corners[..., 0].clamp(max=width), corners[..., 1].clamp(max=height)], dim=-1).flatten(-2)


def enforce_min_size(boxes: Tensor) -> Tensor:
    """Move x1 and y1 so that each side is at least `MIN_SIDE`."""
    return torch.cat([boxes[..., :2], torch.maximum(boxes[..., 2:], boxes[..., :2] + MIN_SIDE)], dim=-1)


def sanitize_rois(boxes: Tensor) -> Tensor:
    """Return boxes that `roi_align` accepts, without a host synchronisation. Ordinary boxes are unchanged.

    A diverged network gives non-finite boxes, on which `roi_align` raises, and huge ones, which exhaust its memory.
    """
    start, end = torch.where(boxes.abs() < MAX_ROI_COORDINATE, boxes, 0).split(2, dim=-1)
    return torch.cat([start, end.maximum(start).minimum(start + MAX_ROI_SIDE)], dim=-1)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of corresponding boxes, with broadcasting. Two empty boxes give 0."""
    width = torch.minimum(first[..., 2], second[..., 2]) - torch.maximum(first[..., 0], second[..., 0])
    height = torch.minimum(first[..., 3], second[..., 3]) - torch.maximum(first[..., 1], second[..., 1])
    intersection = width.clamp(min=0) * height.clamp(min=0)
    return intersection / (compute_areas(first) + compute_areas(second) - intersection).clamp(min=1e-9)


def encode_boxes(boxes: Tensor, anchors: Tensor, scales: tuple[float, float] = (1, 1)) -> Tensor:
    """Return centre shifts and log size ratios relative to `anchors`, each divided by its entry of `scales`."""
    shift = (compute_centres(boxes) - compute_centres(anchors)) / compute_sizes(anchors).clamp(min=1e-3)
    log_scale = (compute_sizes(boxes) / compute_sizes(anchors).clamp(min=1e-3)).log()
    return torch.cat([shift / scales[0], log_scale / scales[1]], dim=-1)


def decode_boxes(deltas: Tensor, anchors: Tensor, scales: tuple[float, float] = (1, 1)) -> Tensor:
    size_ratio = (deltas[..., 2:] * scales[1]).clamp(max=MAX_LOG_SCALE).exp()
    return convert_cxcywh_to_xyxy(
        compute_centres(anchors) + deltas[..., :2] * scales[0] * compute_sizes(anchors),
        size_ratio * compute_sizes(anchors),
    )


def convert_distances_to_boxes(points: Tensor, distances: Tensor) -> Tensor:
    """Return boxes from each point's distances to the left, top, right and bottom sides."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)


def convert_boxes_to_distances(points: Tensor, boxes: Tensor) -> Tensor:
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)


def compute_anchor_shapes(sides: Sequence[float], ratios: Sequence[float] = (0.5, 1, 2)) -> Shapes:
    return tuple((side / math.sqrt(ratio), side * math.sqrt(ratio)) for side in sides for ratio in ratios)


def _create_level_anchors(height: int, width: int, stride: int, shapes: Shapes) -> Tensor:
    rows, columns = (torch.arange((side + stride - 1) // stride) for side in (height, width))
    points = (torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], dim=2) + 0.5) * stride
    return convert_cxcywh_to_xyxy(points.reshape(-1, 1, 2), torch.tensor(shapes)).flatten(0, 1)


class AnchorGrid:
    """Anchors at the centres of the cells of each level, in the order of `flatten_levels`."""

    def __init__(self, strides: Sequence[int], shapes: Sequence[Shapes] | None = None) -> None:
        """Without `shapes`, each cell has one anchor of its own extent."""
        self.strides, self.shapes = strides, shapes or [((stride, stride),) for stride in strides]
        self._cache: dict[tuple[int, int, torch.device], list[Tensor]] = {}

    def get_levels(self, image: Tensor) -> list[Tensor]:
        key = height, width, device = image.shape[2], image.shape[3], image.device
        is_exporting = torch.compiler.is_exporting()  # then the sides are symbolic, and the grid must follow them
        levels = None if is_exporting else self._cache.get(key)
        if levels is None:
            levels = [
                _create_level_anchors(height, width, stride, shapes).to(device)
                for stride, shapes in zip(self.strides, self.shapes, strict=True)
            ]
            # Entries are never evicted: a CUDA graph or another thread may be reading them.
            if not is_exporting and len(self._cache) < MAX_CACHED_GRIDS:
                self._cache[key] = levels
        return levels

    def __call__(self, image: Tensor) -> Tensor:
        """Return the (A, 4) anchors of all levels for a batch of images."""
        return torch.cat(self.get_levels(image))


def flatten_levels(maps: Sequence[Tensor], value_count: int) -> Tensor:
    """Convert (B, anchors · value_count, h, w) maps to one (B, A, value_count) float32 tensor."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, value_count) for level in maps], 1).float()
