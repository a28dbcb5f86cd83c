"""SSD (Liu et al., 2016): default boxes on six maps of the backbone and its extra layers, with no pyramid."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import BDAM_PAPER_RECIPE, Detector
from sartrain.models.layers import PRIOR_LOGIT, create_prediction_conv, mark_class_rows
from sartrain.ops.boxes import AnchorGrid, compute_anchor_shapes, decode_boxes, encode_boxes, flatten_levels
from sartrain.ops.matching import match_anchors
from sartrain.structures.batch import Inputs, Targets

STRIDES = (8, 16, 32, 64, 128, 256)
RATIOS = (1, 2, 1 / 2, 3, 1 / 3)
ANCHORS_PER_CELL = len(RATIOS) + 1
SCALES = (0.1, 0.2)
NEGATIVES_PER_POSITIVE = 3
NEGATIVES_OF_EMPTY_IMAGE = 12  # the original samples none, so an empty image gives no gradient


class Ssd(Detector):
    paper_recipe = BDAM_PAPER_RECIPE | {"image_size": 512, "anchor_size": 16, "learning_rate": 0.002, "batch_size": 8}
    architecture = ("width", "anchor_size")
    nms_iou = 0.45

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted, STRIDES[:3])
        sides = [settings.anchor_size * stride / 8 for stride in STRIDES]
        shapes = [
            compute_anchor_shapes([side], RATIOS) + compute_anchor_shapes([side * math.sqrt(2)], [1]) for side in sides
        ]
        self.anchors = AnchorGrid(STRIDES, shapes)
        width = settings.width
        channels = [*self.backbone.channels, 2 * width, width, width]
        # Separate padding: on a map one cell wide, oneDNN's padded, strided bf16 convolution has wrong gradients.
        self.extra = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, out_channels // 2, 1),
                nn.ReLU(),
                nn.ZeroPad2d(1),
                nn.Conv2d(out_channels // 2, out_channels, 3, 2),
                nn.ReLU(),
            )
            for in_channels, out_channels in pairwise(channels[2:])
        )
        self.scores = nn.ModuleList(
            mark_class_rows(create_prediction_conv(level_channels, ANCHORS_PER_CELL * (self.classes + 1)), True)
            for level_channels in channels
        )
        self.deltas = nn.ModuleList(
            create_prediction_conv(level_channels, ANCHORS_PER_CELL * 4) for level_channels in channels
        )
        for layer in self.scores:
            layer.get_parameter("bias").data.view(ANCHORS_PER_CELL, -1)[:, 1:] = PRIOR_LOGIT

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        levels = self.backbone(inputs)
        for extra in self.extra:
            levels.append(extra(levels[-1]))
        return (
            flatten_levels([head(level) for head, level in zip(self.scores, levels, strict=True)], self.classes + 1),
            flatten_levels([head(level) for head, level in zip(self.deltas, levels, strict=True)], 4),
        )

    def losses(self, outputs: tuple[Tensor, Tensor], image: Tensor, targets: Targets) -> dict[str, Tensor]:
        (logits, deltas), anchors = outputs, self.anchors(image)
        assignment = match_anchors(anchors, targets, 0.5, 0.5)
        positive, positive_counts = assignment.positive, assignment.positive.sum(dim=1, keepdim=True)
        cls_loss = functional.cross_entropy(
            logits.flatten(0, 1), assignment.labels_with_background.flatten(), reduction="none"
        )
        cls_loss = cls_loss.view_as(positive)
        sorted_negative_losses = (cls_loss * assignment.negative).sort(dim=1, descending=True).values
        negative_counts = torch.where(
            positive_counts > 0, NEGATIVES_PER_POSITIVE * positive_counts, NEGATIVES_OF_EMPTY_IMAGE
        )
        is_mined = torch.arange(len(anchors), device=anchors.device) < negative_counts
        box_loss = functional.smooth_l1_loss(deltas, encode_boxes(assignment.boxes, anchors, SCALES), reduction="none")
        count = positive_counts.sum().clamp(min=1)
        return {
            "score": ((cls_loss * positive).sum() + (sorted_negative_losses * is_mined).sum()) / count,
            "box": (box_loss.sum(dim=2) * positive).sum() / count,
        }

    def candidates(self, outputs: tuple[Tensor, Tensor], image: Tensor) -> tuple[Tensor, Tensor]:
        return decode_boxes(outputs[1], self.anchors(image), SCALES), outputs[0].softmax(dim=2)[..., 1:]
