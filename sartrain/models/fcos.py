"""FCOS (Tian et al., 2019) with centre sampling: each point predicts its distances to a box's sides."""

import torch
from torch import Tensor
from torch.nn import functional

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import MFT_PAPER_RECIPE, Detector
from sartrain.models.layers import PRIOR_LOGIT, FeaturePyramid, create_prediction_conv, create_tower, mark_class_rows
from sartrain.models.retinanet import STRIDES, compute_focal_loss
from sartrain.ops.boxes import (
    AnchorGrid,
    compute_areas,
    compute_centres,
    compute_sizes,
    convert_boxes_to_distances,
    convert_distances_to_boxes,
    flatten_levels,
)
from sartrain.ops.iou_losses import compute_giou_loss
from sartrain.ops.matching import Assignment, find_best_objects
from sartrain.structures.batch import Inputs, Targets

CENTRE_RADIUS = 1.5  # in strides
Outputs = tuple[Tensor, Tensor, Tensor]


def assign_points(cells: Tensor, targets: Targets) -> Assignment:
    """Assign to each point the smallest object that has its centre nearby and is within its level's size range."""
    points, strides = compute_centres(cells), compute_sizes(cells)[:, 0]
    min_distances = torch.where(strides > STRIDES[0], 4 * strides, 0)
    max_distances = torch.where(strides < STRIDES[-1], 8 * strides, torch.inf)

    def compute_inverse_areas(boxes: Tensor) -> Tensor:
        nearest, farthest = convert_boxes_to_distances(points, boxes).aminmax(dim=3)
        is_central = (points - compute_centres(boxes)).abs().amax(dim=3) < CENTRE_RADIUS * strides
        return (is_central & (nearest > 0) & (farthest > min_distances) & (farthest < max_distances)) / compute_areas(
            boxes
        )

    best_quality, object_indices, _ = find_best_objects(targets, compute_inverse_areas)
    return Assignment.create(targets, object_indices, best_quality > 0, best_quality == 0, cells)


class Fcos(Detector):
    paper_recipe = MFT_PAPER_RECIPE
    nms_iou = 0.6

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted, STRIDES[:3])
        width = settings.width
        self.cells = AnchorGrid(STRIDES)
        self.pyramid = FeaturePyramid(self.backbone.channels, width, extra_level_count=2)
        self.score_tower, self.box_tower = create_tower(width), create_tower(width)
        self.scores = mark_class_rows(create_prediction_conv(width, self.classes, bias=PRIOR_LOGIT))
        self.distances, self.centredness = create_prediction_conv(width, 4, bias=1), create_prediction_conv(width, 1)

    def forward(self, inputs: Inputs) -> Outputs:
        levels = self.pyramid(self.backbone(inputs))
        hidden = [self.box_tower(level) for level in levels]
        return (
            flatten_levels([self.scores(self.score_tower(level)) for level in levels], self.classes),
            flatten_levels([self.distances(level) for level in hidden], 4).relu(),
            flatten_levels([self.centredness(level) for level in hidden], 1),
        )

    def _decode_boxes(self, distances: Tensor, image: Tensor) -> Tensor:
        cells = self.cells(image)
        return convert_distances_to_boxes(compute_centres(cells), distances * compute_sizes(cells)[:, :1])

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        (logits, distances, centredness), cells = outputs, self.cells(image)
        assignment = assign_points(cells, targets)
        positive, positive_count = assignment.positive, assignment.positive.sum().clamp(min=1)
        near, far = (
            convert_boxes_to_distances(compute_centres(cells), assignment.boxes)
            .clamp(min=1e-6)
            .unflatten(2, (2, 2))
            .aminmax(dim=2)
        )
        gt_centredness = (near / far).prod(dim=2).sqrt()
        centredness_loss = functional.binary_cross_entropy_with_logits(
            centredness[..., 0], gt_centredness, reduction="none"
        )
        return {
            "score": compute_focal_loss(logits, assignment).sum() / positive_count,
            "box": (compute_giou_loss(self._decode_boxes(distances, image), assignment.boxes) * positive).sum()
            / positive_count,
            "centredness": (centredness_loss * positive).sum() / positive_count,
        }

    def candidates(self, outputs: Outputs, image: Tensor) -> tuple[Tensor, Tensor]:
        logits, distances, centredness = outputs
        return self._decode_boxes(distances, image), (logits.sigmoid() * centredness.sigmoid()).sqrt()
