"""sarnet's first stage: no anchors, a light top-down pyramid, and a small head on each level.

A point's score is trained towards the IoU of its own box, so the most accurate box survives NMS. Only the points
around an object's centre compete for it, so assignment costs the same for each object whatever the image's size.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.settings import Fitted, Settings
from sartrain.models.box_conventions import BoxMargins, compute_box_quality, relax_derived_box_loss
from sartrain.models.detector import Detector
from sartrain.models.layers import PRIOR_LOGIT, create_conv_block, create_prediction_conv, mark_class_rows, upsample_2x
from sartrain.ops.boxes import (
    AnchorGrid,
    compute_centres,
    compute_iou,
    compute_sizes,
    convert_boxes_to_distances,
    convert_distances_to_boxes,
    flatten_levels,
)
from sartrain.ops.iou_losses import compute_giou_loss
from sartrain.structures.batch import Inputs, Targets, gather_rows

WIDTHS = {4: 1, 8: 1.5, 16: 2, 32: 2}  # by stride: coarse levels have few cells, so more channels cost little
CENTRE_RADIUS = 2  # cells on each side of an object's centre that may be assigned to it
POINTS_PER_OBJECT = 10
OBJECT_WEIGHT = 8  # the summed weight of an object's points; a background point has 1
CENTRE_SIGMA = 3  # in strides
Outputs = tuple[Tensor, Tensor]  # (B, A, C) logits and (B, A, 4) log distances to a box's sides


class _Head(nn.Module):
    def __init__(self, width: int, class_count: int, depth: int) -> None:
        super().__init__()
        self.tower = nn.Sequential(*(create_conv_block(width, width) for _ in range(depth)))
        self.scores = mark_class_rows(create_prediction_conv(width, class_count, 1, PRIOR_LOGIT))
        self.distances = create_prediction_conv(width, 4, 1)

    def forward(self, level: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.tower(level)
        return self.scores(hidden), self.distances(hidden)


class Finder(Detector):
    nms_iou = 0.6

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        strides = [stride for stride in WIDTHS if stride >= settings.finest_stride]
        super().__init__(settings, fitted, strides)
        self.strides = strides[:-1]  # the coarsest level only gives context
        self.box_weight = 2 if settings.refiner_width else 4  # a refiner corrects loose boxes, but not missed objects
        self.objects_per_canvas = fitted.objects_per_canvas or fitted.most_objects
        widths = [int(settings.width * WIDTHS[stride]) for stride in strides]
        self.lateral = nn.ModuleList(
            create_conv_block(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(self.backbone.channels, widths, strict=True)
        )
        self.narrow = nn.ModuleList(create_conv_block(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.merge = nn.ModuleList(create_conv_block(width, width) for width in widths[:-1])
        self.heads = nn.ModuleList(_Head(width, self.classes, 1 if width == widths[0] else 2) for width in widths[:-1])
        self.cells = AnchorGrid(self.strides)
        self.convention_margins = BoxMargins(len(fitted.box_conventions)) if len(fitted.box_conventions) > 1 else None

    def forward(self, inputs: Inputs) -> Outputs:
        levels = [lateral(level) for lateral, level in zip(self.lateral, self.backbone(inputs), strict=True)]
        for index in reversed(range(len(self.strides))):
            levels[index] = self.merge[index](levels[index] + upsample_2x(self.narrow[index](levels[index + 1])))
        logits, distances = zip(*(head(level) for head, level in zip(self.heads, levels, strict=False)), strict=True)
        return flatten_levels(logits, self.classes), flatten_levels(distances, 4)

    @staticmethod
    def _decode_boxes(distances: Tensor, cells: Tensor) -> Tensor:
        return convert_distances_to_boxes(
            compute_centres(cells), distances.clamp(max=6).exp() * 2 * compute_sizes(cells)[..., :1]
        )

    def _find_nearby_cells(self, targets: Targets, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Return the (B, M, N) rows of the cells around each object's centre, and which of them are inside the map."""
        steps = torch.arange(-CENTRE_RADIUS, CENTRE_RADIUS + 1, device=targets.boxes.device)
        rows, is_inside_map, start = [], [], 0
        for stride in self.strides:
            column, row = (compute_centres(targets.boxes) / stride).long().unbind(2)
            x, y = column[..., None, None] + steps, row[..., None, None] + steps[:, None]
            inside = (x >= 0) & (x < width // stride) & (y >= 0) & (y < height // stride)
            rows.append(((start + y * (width // stride) + x) * inside).flatten(2))
            is_inside_map.append(inside.flatten(2))
            start += (height // stride) * (width // stride)
        return torch.cat(rows, dim=2), torch.cat(is_inside_map, dim=2)

    @torch.no_grad()
    def assign_targets(self, boxes: Tensor, image: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the (B, M · 10) rows of the points assigned to each object, and their IoU, which is 0 if unused."""
        rows, is_inside_map = self._find_nearby_cells(targets, *image.shape[2:])
        cells, gt_boxes = self.cells(image)[rows], targets.boxes[:, :, None]
        points, strides = compute_centres(cells), compute_sizes(cells)[..., 0]
        # The margin gives a point to objects narrower than the finest cell.
        margin = (self.strides[0] + 0.02 - compute_sizes(gt_boxes).amin(dim=3)).clamp(min=0) / 2
        inside = convert_boxes_to_distances(points, gt_boxes).amin(dim=3) > -margin
        iou = compute_iou(gather_rows(boxes, rows.flatten(1)).view_as(cells), gt_boxes).clamp(min=1e-4)
        centre_prior = torch.exp(
            -(points - compute_centres(gt_boxes)).square().sum(dim=3) / (2 * (CENTRE_SIGMA * strides) ** 2)
        )
        is_eligible = inside & is_inside_map & targets.valid[..., None]
        match_score, top_indices = (iou * centre_prior * is_eligible).topk(POINTS_PER_OBJECT)
        rows = rows.gather(2, top_indices).flatten(1)
        iou = iou.gather(2, top_indices).flatten(1)
        match_score = match_score.flatten(1)
        # A point that several objects select goes to the one with the highest match score.
        best_match_score = match_score.new_zeros(boxes.shape[:2]).scatter_reduce_(1, rows, match_score, "amax")
        return rows, iou * ((match_score > 0) & (match_score == best_match_score.gather(1, rows)))

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        (logits, distances), cells = outputs, self.cells(image)
        boxes = self._decode_boxes(distances, cells)
        rows, quality = self.assign_targets(boxes, image, targets)
        gt_boxes, labels = (
            values.repeat_interleave(POINTS_PER_OBJECT, dim=1) for values in (targets.boxes, targets.labels)
        )
        datasets, has_box = (
            None if values is None else values.repeat_interleave(POINTS_PER_OBJECT, dim=1)
            for values in (targets.datasets, targets.has_box)
        )
        quality = compute_box_quality(quality, has_box)
        # The quality focal loss: a point's target is the IoU of its box, for its object's class.
        gt_scores = torch.zeros_like(logits).flatten(1)
        gt_scores.scatter_reduce_(1, rows * self.classes + labels.clamp(min=0), quality, "amax")
        gt_scores = gt_scores.view_as(logits)
        # Every object has the same total weight, although a small one holds few points.
        is_positive = (quality > 0).unflatten(1, (-1, POINTS_PER_OBJECT))
        weights = (is_positive * OBJECT_WEIGHT / is_positive.sum(dim=2, keepdim=True).clamp(min=2)).flatten(1)
        point_weights = torch.zeros_like(logits[..., 0]).scatter_reduce_(1, rows, weights, "amax")[..., None]
        point_weights = torch.where(
            gt_scores > 0, point_weights, ~targets.is_ignored_at(compute_centres(cells))[..., None]
        )
        cls_loss = functional.binary_cross_entropy_with_logits(logits, gt_scores, reduction="none")
        # The expected count, not the batch's own, so that processes that share a batch give its exact gradient.
        count = len(image) * self.objects_per_canvas * POINTS_PER_OBJECT
        score_loss = (cls_loss * (logits.sigmoid() - gt_scores).square() * point_weights).sum() / count
        assigned_boxes = gather_rows(boxes, rows)
        if self.convention_margins and datasets is not None:
            assigned_boxes = self.convention_margins(assigned_boxes, datasets)
        box_loss = relax_derived_box_loss(compute_giou_loss(assigned_boxes, gt_boxes), has_box)
        return {"score": score_loss, "box": self.box_weight * (box_loss * weights).sum() / count}

    def candidates(self, outputs: Outputs, image: Tensor) -> tuple[Tensor, Tensor]:
        return self._decode_boxes(outputs[1], self.cells(image)), outputs[0].sigmoid()
