"""YOLOv4 (Bochkovskiy et al., 2020): SPP and PANet on the backbone, clustered anchors, and the CIoU loss."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import BDAM_PAPER_RECIPE, Detector
from sartrain.models.layers import PRIOR_LOGIT, create_conv_block, create_prediction_conv, mark_class_rows, upsample_2x
from sartrain.ops.boxes import (
    AnchorGrid,
    compute_centres,
    compute_iou,
    compute_sizes,
    convert_cxcywh_to_xyxy,
    flatten_levels,
)
from sartrain.ops.iou_losses import compute_ciou_loss
from sartrain.ops.matching import Assignment, find_best_objects
from sartrain.structures.batch import Inputs, Targets

BACKBONE = "cspdarknet53.ra_in1k"
STRIDES = (8, 16, 32)
ANCHORS_PER_CELL = 3
CENTRE_RANGE = (1.2, 1.1, 1.05)  # a little over a cell, so that the sigmoid's range includes the cell's edge
SHAPE_IOU = 0.213  # anchors above it are positive, besides the best one
IGNORE_IOU = 0.7  # a prediction above it is not a negative
BOX_WEIGHT = 3.0
Outputs = tuple[Tensor, Tensor]
_create_conv = partial(create_conv_block, activation=partial(nn.LeakyReLU, 0.1))  # type: ignore[arg-type]


def cluster_anchors(box_sizes: np.ndarray, seed: int) -> list[tuple[float, float]]:
    """Return nine shapes by ascending area, from k-means on log sizes, which weights all scales equally."""
    from sklearn.cluster import KMeans

    count, shapes = ANCHORS_PER_CELL * len(STRIDES), np.log(box_sizes.clip(1))
    if len(np.unique(shapes, axis=0)) < count:
        shapes = np.concatenate([shapes + spread for spread in np.linspace(-0.4, 0.4, count)])
    anchors = np.exp(KMeans(count, n_init=4, random_state=seed).fit(shapes).cluster_centers_).round(1)
    return [(width, height) for width, height in anchors[np.argsort(anchors.prod(axis=1))].tolist()]


def _compute_shape_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of concentric boxes of these widths and heights."""
    return compute_iou(
        convert_cxcywh_to_xyxy(torch.zeros_like(first), first), convert_cxcywh_to_xyxy(torch.zeros_like(second), second)
    )


def _create_alternating_convs(in_channels: int, width: int, depth: int) -> nn.Sequential:
    """Return `depth` layers: 1×1 to `width`, 3×3 to twice that, and so on."""
    pairs = ((_create_conv(width, 2 * width), _create_conv(2 * width, width, 1)) for _ in range(depth // 2))
    return nn.Sequential(_create_conv(in_channels, width, 1), *(layer for pair in pairs for layer in pair))


class _Neck(nn.Module):
    def __init__(self, channels: list[int], widths: list[int]) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.before_pooling = _create_alternating_convs(channels[2], coarse, 3)
        self.after_pooling = _create_alternating_convs(4 * coarse, coarse, 3)
        self.lateral = nn.ModuleList([_create_conv(channels[0], fine, 1), _create_conv(channels[1], middle, 1)])
        self.narrow = nn.ModuleList([_create_conv(middle, fine, 1), _create_conv(coarse, middle, 1)])
        self.top_down = nn.ModuleList(_create_alternating_convs(2 * width, width, 5) for width in (fine, middle))
        self.reduce = nn.ModuleList([_create_conv(fine, middle, 3, 2), _create_conv(middle, coarse, 3, 2)])
        self.bottom_up = nn.ModuleList(_create_alternating_convs(2 * width, width, 5) for width in (middle, coarse))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        pooled = [self.before_pooling(maps[2])]
        for _ in range(3):  # windows of 5, 9 and 13
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [*maps[:2], self.after_pooling(torch.cat(pooled, dim=1))]
        for index in (1, 0):
            branches = [self.lateral[index](maps[index]), upsample_2x(self.narrow[index](levels[index + 1]))]
            levels[index] = self.top_down[index](torch.cat(branches, dim=1))
        for index in (0, 1):
            branches = [self.reduce[index](levels[index]), levels[index + 1]]
            levels[index + 1] = self.bottom_up[index](torch.cat(branches, dim=1))
        return levels


class YoloV4(Detector):
    paper_recipe = BDAM_PAPER_RECIPE | {
        "backbone": BACKBONE,
        "image_size": 608,
        "epochs": 200,
        "batch_size": 8,
        "frozen_norm": False,
        "mosaic": 1.0,
        "mixup": 0.15,
        "scale_jitter": 0.4,
        "averaging": 0.05,
    }
    fast_recipe: ClassVar[dict[str, Any]] = {"backbone": BACKBONE, "mixup": 0.15, "learning_rate": 1e-3}
    shapes: Tensor

    @classmethod
    def fit(cls, settings: Settings, fitted: Fitted, box_sizes: np.ndarray) -> dict[str, Any]:
        return {"anchors": cluster_anchors(box_sizes, settings.seed)}

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted, STRIDES)
        widths = [settings.width // 2, settings.width, 2 * settings.width]
        by_level = [tuple(fitted.anchors[start : start + ANCHORS_PER_CELL]) for start in range(0, 9, ANCHORS_PER_CELL)]
        self.anchors = AnchorGrid(STRIDES, by_level)
        self.register_buffer("shapes", torch.tensor(fitted.anchors), persistent=False)
        self.neck = _Neck(self.backbone.channels, widths)
        self.hidden = nn.ModuleList(_create_conv(width, 2 * width) for width in widths)
        self.boxes = nn.ModuleList(create_prediction_conv(2 * width, ANCHORS_PER_CELL * 5, 1) for width in widths)
        self.scores = nn.ModuleList(
            mark_class_rows(create_prediction_conv(2 * width, ANCHORS_PER_CELL * self.classes, 1)) for width in widths
        )
        for layer in self.boxes:
            layer.get_parameter("bias").data.view(ANCHORS_PER_CELL, 5)[:, 4] = 1.5 * PRIOR_LOGIT

    def forward(self, inputs: Inputs) -> Outputs:
        """(B, A, 5) offsets and objectness, and (B, A, C) class logits."""
        hidden = [conv(level) for conv, level in zip(self.hidden, self.neck(self.backbone(inputs)), strict=True)]
        return (
            flatten_levels([head(level) for head, level in zip(self.boxes, hidden, strict=True)], 5),
            flatten_levels([head(level) for head, level in zip(self.scores, hidden, strict=True)], self.classes),
        )

    def _expand_to_anchors(self, image: Tensor, values: tuple[float, ...]) -> Tensor:
        """Return (A, 1) from one value for each level."""
        levels = zip(self.anchors.get_levels(image), values, strict=True)
        return torch.cat([anchors.new_full((len(anchors), 1), value) for anchors, value in levels])

    def _decode_boxes(self, raw_boxes: Tensor, image: Tensor) -> Tensor:
        anchors = self.anchors(image)
        centre_range = self._expand_to_anchors(image, STRIDES) * self._expand_to_anchors(image, CENTRE_RANGE)
        centre = compute_centres(anchors) + (raw_boxes[..., :2].sigmoid() - 0.5) * centre_range
        return convert_cxcywh_to_xyxy(centre, compute_sizes(anchors) * raw_boxes[..., 2:4].clamp(-6, 6).exp())

    @torch.no_grad()
    def assign_targets(self, boxes: Tensor, image: Tensor, targets: Targets) -> Assignment:
        """Assign each object to the anchors of similar shape in the cell that contains its centre."""
        anchors, strides = self.anchors(image), self._expand_to_anchors(image, STRIDES)
        cells = (compute_centres(anchors) / strides).floor()

        def compute_shape_quality(gt_boxes: Tensor) -> Tensor:
            best_iou = _compute_shape_iou(compute_sizes(gt_boxes), self.shapes).amax(dim=2, keepdim=True)
            shape_iou = _compute_shape_iou(compute_sizes(gt_boxes), compute_sizes(anchors))
            is_centre_cell = ((compute_centres(gt_boxes) / strides).floor() == cells).all(dim=3)
            return shape_iou * (is_centre_cell & (shape_iou > (0.999 * best_iou).clamp(max=SHAPE_IOU)))

        shape_iou, object_indices, _ = find_best_objects(targets, compute_shape_quality)
        predicted_iou, _, _ = find_best_objects(targets, lambda gt_boxes: compute_iou(gt_boxes, boxes[:, None]))
        return Assignment.create(targets, object_indices, shape_iou > 0, predicted_iou < IGNORE_IOU, anchors)

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        raw_boxes, logits = outputs
        boxes = self._decode_boxes(raw_boxes, image)
        assignment = self.assign_targets(boxes, image, targets)
        positive, count = assignment.positive, assignment.positive.sum().clamp(min=len(image))
        cross_entropy = partial(functional.binary_cross_entropy_with_logits, reduction="none")
        objectness_loss = cross_entropy(raw_boxes[..., 4], positive.float()) * (positive | assignment.negative)
        cls_loss = cross_entropy(logits, assignment.encode_one_hot(self.classes)).sum(dim=2) * positive
        return {
            "objectness": objectness_loss.sum() / count,
            "score": cls_loss.sum() / count,
            "box": BOX_WEIGHT * (compute_ciou_loss(boxes, assignment.boxes) * positive).sum() / count,
        }

    def candidates(self, outputs: Outputs, image: Tensor) -> tuple[Tensor, Tensor]:
        raw_boxes, logits = outputs
        return self._decode_boxes(raw_boxes, image), raw_boxes[..., 4:].sigmoid() * logits.sigmoid()
