"""The default detector: a light finder proposes candidates, and a refiner classifies and regresses each.

Most pixels are empty sea, and a one-stage detector loses most of its AP to localisation error. So the dense
network only proposes objects, and the second one runs on those alone.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sartrain.config.budget import Budget
from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.models import sarconv
from sartrain.models.box_conventions import compute_box_quality, relax_derived_box_loss
from sartrain.models.finder import Finder, Outputs
from sartrain.models.refiner import Refiner, compute_half_window_sizes
from sartrain.models.sarnet_decoding import MAX_SCORE_GAIN, detect_objects
from sartrain.ops.boxes import compute_centres, compute_iou, compute_sizes, enforce_min_size
from sartrain.ops.iou_losses import compute_giou_loss
from sartrain.ops.oriented import Gaussians, compute_oriented_loss
from sartrain.structures.batch import Inputs, Targets, gather_rows
from sartrain.structures.instances import Instances

PROPOSAL_COUNT = 64  # of a training canvas, from which its chips are sampled
PROPOSAL_NMS_IOU = 0.7
LOW_PROPOSAL_SCORE = 0.15  # proposals under it are seldom sampled in training
FALSE_POSITIVE_WEIGHT = 2  # the sampling weight of a false positive, relative to a true positive of equal score
JITTER = 0.25  # the maximum, as a fraction of a box's size
MATCH_IOU, BOX_IOU = 0.2, 0.35  # the minimum for a chip to be trained on its object's score, and on its box
SCORE_RAMP = (0.4, 0.6)  # the IoUs over which the target score rises from 0, for a false positive, to the IoU
FINAL_NMS_IOU = 0.5
ORIENTED_WEIGHT = 1.5


class SarNet(Finder):
    """With `refiner_width` 0 it is the finder alone, as in runs of format 1."""

    fast_recipe: ClassVar[dict[str, Any]] = {
        "optimizer": "muon",
        "skip": True,
        "degrade": 0.25,
        "crowds": 0.15,
        "mosaic_until": 1,
    }
    cpu_budget = Budget(
        {
            "backbone": "mobilenetv4_conv_small.e2400_r224_in1k",
            "width": 32,
            "finest_stride": 8,
            "refiner_width": 32,
            "chips": 12,
            "batch_size": 8,
            "learning_rate": 3e-3,
            "backbone_rate": 0.6,
            "turn_share": 0.4,  # range and azimuth differ: rotation lowers in-domain AP and raises cross-domain AP
        },
        object_size=24,
        crop_range=(256, 384),
        pixel_count=4.2e9,
        epoch_range=(3, 100),
        scratch_settings={"backbone": sarconv.NAME, "finest_stride": 4, "chip_size": 48, "learning_rate": 5e-3},
        preserves_resolution=True,
    )
    # The same network and canvases, in a longer run.
    gpu_budget = replace(
        cpu_budget, settings=cpu_budget.settings | {"batch_size": 16}, pixel_count=2.5e10, epoch_range=(12, 300)
    )
    supports_oriented_boxes = True
    architecture = ("width", "finest_stride", "refiner_width", "chip_size", "boxes")

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted)
        self.chips, self.is_oriented, self.refiner = settings.chips, settings.is_oriented, None
        # Oriented boxes are suppressed later, by their own overlap: see `Instances.apply_oriented_nms`.
        self.final_iou = 1.0 if settings.is_oriented else FINAL_NMS_IOU if settings.refiner_width else self.nms_iou
        self.label_shift = compute_zoom(settings, fitted) * fitted.label_shift[0]
        self.max_score_gain, self.score_calibration = fitted.max_score_gain, fitted.score_calibration
        if settings.refiner_width:
            self.refiner = Refiner(
                settings.refiner_width,
                settings.chip_size,
                self.classes,
                fitted.normalisation["image"],
                settings.is_oriented,
                len(fitted.box_conventions),
            )

    @classmethod
    def fit(cls, settings: Settings, fitted: Fitted, box_sizes: np.ndarray) -> dict[str, Any]:
        return {"max_score_gain": MAX_SCORE_GAIN}

    @torch.no_grad()
    def sample_candidates(self, outputs: Outputs, image: Tensor, targets: Targets) -> Tensor:
        """Return (B, K, 4) training boxes for the refiner: proposals, weighted by score, and ground-truth boxes."""
        boxes, class_scores = self.candidates(outputs, image)
        scores = class_scores.amax(dim=2) * ~targets.is_ignored_at(compute_centres(self.cells(image)))
        scores, rows = scores.topk(min(PROPOSAL_COUNT, scores.shape[1]))
        proposals = gather_rows(boxes, rows)
        is_suppressed = (compute_iou(proposals[:, :, None], proposals[:, None]) > PROPOSAL_NMS_IOU).triu(1).any(dim=1)
        is_false_positive = _match_boxes(proposals, targets)[0] < 0.5
        weights = scores * ~is_suppressed * (1 + (FALSE_POSITIVE_WEIGHT - 1) * is_false_positive)
        # Low-scoring proposals are numerous and uninformative.
        weights = torch.cat(
            [weights * (scores / LOW_PROPOSAL_SCORE).clamp(max=1) ** 4 + 1e-6, targets.valid.float()], dim=1
        )

        # Systematic sampling: one random offset places K evenly spaced points along the cumulative weights.
        random_values = targets.random_values[:, 1 : 1 + 5 * self.chips].unflatten(1, (self.chips, 5))
        cumulative_weights = weights.cumsum(dim=1)
        points = (
            (torch.arange(self.chips, device=image.device) + targets.random_values[:, :1])
            / self.chips
            * cumulative_weights[:, -1:]
        )
        sampled_rows = (cumulative_weights[:, None] < points[..., None]).sum(dim=2)
        sampled_boxes = gather_rows(torch.cat([proposals, targets.boxes], dim=1), sampled_rows)
        jitter_scale = random_values[..., 4:] * torch.where(sampled_rows < proposals.shape[1], 0.3, 1.0)[..., None]
        jittered = sampled_boxes + (2 * random_values[..., :4] - 1) * jitter_scale * (
            JITTER * compute_sizes(sampled_boxes).repeat(1, 1, 2) + 1
        )
        return enforce_min_size(jittered)

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        losses = super().losses(outputs, image, targets)
        if self.refiner is None:
            return losses
        candidates = self.sample_candidates(outputs, image, targets)
        candidate_iou, object_indices = _match_boxes(candidates, targets)
        candidates, candidate_iou = candidates.flatten(0, 1), candidate_iou.flatten()

        def gather_targets(values: Tensor | None) -> Any:
            return None if values is None else gather_rows(values, object_indices).flatten(0, 1)

        gt_boxes, labels, has_box = map(gather_targets, (targets.boxes, targets.labels, targets.has_box))
        image_indices = torch.arange(len(image) * self.chips, device=image.device) // self.chips
        (predicted_boxes, logits, oriented), boxes = self.refiner.refine_in_conventions(
            image, candidates, image_indices, gather_targets(targets.datasets)
        )
        is_class = labels[:, None] == torch.arange(self.classes, device=image.device)
        quality = compute_box_quality(compute_iou(boxes.detach(), gt_boxes), has_box) * (candidate_iou > MATCH_IOU)
        is_correct = ((quality - SCORE_RAMP[0]) / (SCORE_RAMP[1] - SCORE_RAMP[0])).clamp(0, 1)
        gt_scores = is_class * (quality * is_correct)[:, None]
        cls_loss = functional.binary_cross_entropy_with_logits(logits, gt_scores, reduction="none").sum(dim=1)
        giou_loss = 2 * relax_derived_box_loss(compute_giou_loss(boxes, gt_boxes), has_box)
        l1_loss = ((boxes - gt_boxes) / compute_half_window_sizes(candidates).repeat(1, 2)).abs().sum(dim=1)
        box_loss = giou_loss + (l1_loss if has_box is None else l1_loss * has_box)
        is_regressed = candidate_iou > BOX_IOU
        losses |= {"refiner_score": cls_loss.mean(), "refiner_box": (box_loss * is_regressed).mean()}
        if self.is_oriented:
            gt_corners, has_corners = map(gather_targets, (targets.corners, targets.has_corners))
            gaussians = Gaussians.decode(oriented, predicted_boxes.detach())
            distance = compute_oriented_loss(gaussians, Gaussians.from_corners(gt_corners))
            losses["refiner_oriented"] = ORIENTED_WEIGHT * (distance * (has_corners & is_regressed)).mean()
        return losses

    def detect(self, inputs: Inputs, min_score: float) -> Instances:
        if self.refiner is None:
            return super().detect(inputs, min_score)
        return detect_objects(self, inputs, min_score)


def _match_boxes(boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return the highest IoU of each of (B, K, 4) `boxes` with a ground-truth box, and that box's row."""
    iou, rows = (compute_iou(boxes[:, :, None], targets.boxes[:, None]) * targets.valid[:, None]).max(dim=2)
    return iou, rows
