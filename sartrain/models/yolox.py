"""YOLOX (Ge et al., 2021): a PAN of CSP blocks, a decoupled head without anchors, and SimOTA assignment."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import MFT_PAPER_RECIPE, Detector
from sartrain.models.layers import PRIOR_LOGIT, create_conv_block, create_prediction_conv, mark_class_rows, upsample_2x
from sartrain.ops.boxes import (
    AnchorGrid,
    compute_centres,
    compute_iou,
    compute_sizes,
    convert_boxes_to_distances,
    convert_cxcywh_to_xyxy,
    encode_boxes,
    flatten_levels,
)
from sartrain.ops.matching import Assignment
from sartrain.structures.batch import Inputs, Targets, gather_rows

STRIDES = (8, 16, 32)
CENTRE_RADIUS = 2.5  # in strides
TOP_CANDIDATES = 10  # whose IoUs add up to the number of points that an object gets
IOU_COST, OUTSIDE_COST = 3.0, 1e5
BOX_WEIGHT = 5.0
Outputs = tuple[Tensor, Tensor, Tensor]  # (B, A, 4) offsets, (B, A, 1) objectness, and (B, A, C) class logits
_create_conv = partial(create_conv_block, activation=nn.SiLU)


class _CspBlock(nn.Module):
    """Half of the channels pass through a bottleneck, and half bypass it."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.through = nn.Sequential(
            _create_conv(in_channels, half, 1), _create_conv(half, half, 1), _create_conv(half, half)
        )
        self.round, self.merge = _create_conv(in_channels, half, 1), _create_conv(out_channels, out_channels, 1)

    def forward(self, *maps: Tensor) -> Tensor:
        concatenated = torch.cat(maps, dim=1)
        return self.merge(torch.cat([self.through(concatenated), self.round(concatenated)], dim=1))


class _Neck(nn.Module):
    """Top down, and then bottom up. Its levels have 1, 2 and 4 times `width` channels."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.narrow_coarse = _create_conv(channels[2], 2 * width, 1)
        self.narrow_middle = _create_conv(2 * width, width, 1)
        self.down_to_middle = _CspBlock(2 * width + channels[1], 2 * width)
        self.down_to_fine = _CspBlock(width + channels[0], width)
        self.reduce_fine = _create_conv(width, width, 3, 2)
        self.reduce_middle = _create_conv(2 * width, 2 * width, 3, 2)
        self.up_to_middle, self.up_to_coarse = _CspBlock(2 * width, 2 * width), _CspBlock(4 * width, 4 * width)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        coarse = self.narrow_coarse(maps[2])
        middle = self.narrow_middle(self.down_to_middle(upsample_2x(coarse), maps[1]))
        fine = self.down_to_fine(upsample_2x(middle), maps[0])
        middle = self.up_to_middle(self.reduce_fine(fine), middle)
        return [fine, middle, self.up_to_coarse(self.reduce_middle(middle), coarse)]


class _DecoupledHead(nn.Module):
    def __init__(self, in_channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.stem = _create_conv(in_channels, width, 1)
        self.box_tower, self.class_tower = (
            nn.Sequential(_create_conv(width, width), _create_conv(width, width)) for _ in range(2)
        )
        self.offsets = create_prediction_conv(width, 4, 1)
        self.objectness = create_prediction_conv(width, 1, 1, PRIOR_LOGIT)
        self.scores = mark_class_rows(create_prediction_conv(width, classes, 1, PRIOR_LOGIT))

    def forward(self, level: Tensor) -> Outputs:
        shared = self.stem(level)
        hidden = self.box_tower(shared)
        return self.offsets(hidden), self.objectness(hidden), self.scores(self.class_tower(shared))


@torch.no_grad()
def assign_simota(boxes: Tensor, scores: Tensor, cells: Tensor, targets: Targets) -> Assignment:
    """Give each object its k lowest-cost points, k being the sum of its top IoUs. Conflicts go to the lowest cost.

    Args:
        boxes, scores: (B, A, 4) and (B, A, C), as predicted.
        cells: (A, 4).
        targets: The objects.
    """
    gt_boxes, points, strides = targets.boxes[:, :, None], compute_centres(cells), compute_sizes(cells)[:, 0]
    in_box = convert_boxes_to_distances(points, gt_boxes).amin(dim=3) > 0
    in_centre = (points - compute_centres(gt_boxes)).abs().amax(dim=3) < CENTRE_RADIUS * strides
    is_candidate = ((in_box | in_centre) & targets.valid[..., None]).any(dim=1, keepdim=True) & targets.valid[..., None]
    ious = compute_iou(gt_boxes, boxes[:, None]) * is_candidate

    # Cross-entropy against a one-hot row: every class as if absent, then corrected for the object's label.
    confidence = scores.sqrt().clamp(1e-6, 1 - 1e-6)
    label_confidence = gather_rows(confidence.transpose(1, 2), targets.labels.clamp(min=0))
    class_cost = -(1 - confidence).log().sum(dim=2)[:, None] + (1 - label_confidence).log() - label_confidence.log()
    cost = class_cost - IOU_COST * (ious + 1e-8).log() + OUTSIDE_COST * ~(in_box & in_centre)
    cost = torch.where(is_candidate, cost, torch.inf)

    candidate_count = min(TOP_CANDIDATES, len(cells))
    counts = ious.topk(candidate_count).values.sum(dim=2, keepdim=True).floor().clamp(min=1)
    lowest_cost_rows = cost.topk(candidate_count, largest=False).indices
    is_within_count = torch.arange(candidate_count, device=cost.device) < counts
    is_matched = torch.zeros_like(is_candidate).scatter_(2, lowest_cost_rows, is_within_count) & is_candidate
    positive = is_matched.any(dim=1)
    return Assignment.create(
        targets, torch.where(is_matched, cost, torch.inf).argmin(dim=1), positive, ~positive, cells
    )


class YoloX(Detector):
    paper_recipe = MFT_PAPER_RECIPE | {"mosaic": 1.0, "mixup": 0.15, "scale_jitter": 0.4, "averaging": 0.05}
    fast_recipe: ClassVar[dict[str, Any]] = {"learning_rate": 1e-3}
    nms_iou = 0.65

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted, STRIDES)
        width = settings.width // 2
        self.cells, self.neck = AnchorGrid(STRIDES), _Neck(self.backbone.channels, width)
        self.heads = nn.ModuleList(_DecoupledHead(multiple * width, width, self.classes) for multiple in (1, 2, 4))

    def forward(self, inputs: Inputs) -> Outputs:
        levels = self.neck(self.backbone(inputs))
        offsets, objectness, logits = zip(*(head(x) for head, x in zip(self.heads, levels, strict=True)), strict=True)
        return flatten_levels(offsets, 4), flatten_levels(objectness, 1), flatten_levels(logits, self.classes)

    def candidates(self, outputs: Outputs, image: Tensor) -> tuple[Tensor, Tensor]:
        (offsets, objectness, logits), cells = outputs, self.cells(image)
        centre = compute_centres(cells) + offsets[..., :2] * compute_sizes(cells)
        boxes = convert_cxcywh_to_xyxy(centre, offsets[..., 2:].clamp(max=6).exp() * compute_sizes(cells))
        return boxes, objectness.sigmoid() * logits.sigmoid()

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        offsets, objectness, logits = outputs
        boxes, scores = self.candidates(outputs, image)
        assignment = assign_simota(boxes, scores, self.cells(image), targets)
        positive, count = assignment.positive, assignment.positive.sum().clamp(min=len(image))
        ious = compute_iou(boxes, assignment.boxes)
        cross_entropy = partial(functional.binary_cross_entropy_with_logits, reduction="none")
        objectness_loss = cross_entropy(objectness[..., 0], positive.float()) * (positive | assignment.negative)
        cls_loss = cross_entropy(logits, assignment.encode_one_hot(self.classes) * ious.detach()[..., None]).sum(dim=2)
        # The IoU loss has no gradient where a box misses its object, so the paper's late L1 term is always on.
        offset_loss = (offsets - encode_boxes(assignment.boxes, self.cells(image))).abs().sum(dim=2)
        return {
            "objectness": objectness_loss.sum() / count,
            "score": (cls_loss * positive).sum() / count,
            "box": BOX_WEIGHT * ((1 - ious.square()) * positive).sum() / count,
            "offsets": (offset_loss * positive).sum() / count,
        }
