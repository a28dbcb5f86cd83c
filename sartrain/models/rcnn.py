"""Faster R-CNN, the two-stage cascade built on it, and that cascade with reasoning."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import MFT_PAPER_RECIPE, Detector
from sartrain.models.layers import FeaturePyramid, initialize_layer, mark_class_rows
from sartrain.models.reasoning import ENHANCED_WIDTH, Reasoning
from sartrain.models.region_proposal import STRIDES, RegionProposer
from sartrain.ops.boxes import clip_boxes, decode_boxes, encode_boxes
from sartrain.ops.matching import Assignment, match_anchors, sample_anchors
from sartrain.ops.pooling import POOLED_SIZE, RoiPooler
from sartrain.structures.batch import Inputs, Targets, gather_rows

Outputs = tuple[list[Tensor], Tensor, Tensor]  # the pyramid, and the proposer's logits and deltas


class BoxPredictions(NamedTuple):
    regions: Tensor  # (B, K, 4)
    logits: Tensor  # (B, K, C + 1), background first
    deltas: Tensor  # (B, K, 4), the same for every class


class BoxStage(nn.Module):
    def __init__(self, in_features: int, class_count: int, scales: tuple[float, float], beta: float) -> None:
        super().__init__()
        self.scales, self.beta = scales, beta
        self.scores = mark_class_rows(initialize_layer(nn.Linear(in_features, class_count + 1)), background=True)
        self.deltas = initialize_layer(nn.Linear(in_features, 4), 0.001)

    def forward(self, regions: Tensor, features: Tensor) -> BoxPredictions:
        return BoxPredictions(regions, self.scores(features).float(), self.deltas(features).float())

    def decode_boxes(self, predictions: BoxPredictions) -> Tensor:
        return decode_boxes(predictions.deltas, predictions.regions, self.scales)

    def compute_losses(self, predictions: BoxPredictions, assignment: Assignment) -> tuple[Tensor, Tensor]:
        is_sampled = (assignment.positive | assignment.negative).flatten()
        cls_loss = functional.cross_entropy(
            predictions.logits.flatten(0, 1), assignment.labels_with_background.flatten(), reduction="none"
        )
        gt_deltas = encode_boxes(assignment.boxes, predictions.regions, self.scales)
        box_loss = functional.smooth_l1_loss(predictions.deltas, gt_deltas, reduction="none", beta=self.beta).sum(dim=2)
        count = is_sampled.sum().clamp(min=1)
        return (cls_loss * is_sampled).sum() / count, (box_loss * assignment.positive).sum() / count


def _restrict_assignment(assignment: Assignment, is_valid: Tensor) -> Assignment:
    return assignment._replace(positive=assignment.positive & is_valid, negative=assignment.negative & is_valid)


class FasterRcnn(Detector):
    architecture = ("width", "anchor_size")
    beta = 1 / 9

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted, STRIDES[:4])
        self.sampled_region_count, self.hidden_width = settings.regions, 4 * settings.width
        self.proposal_count = max(2 * settings.regions, 2 * fitted.most_objects)
        self.pyramid = FeaturePyramid(self.backbone.channels, settings.width)
        self.proposer = RegionProposer(settings.width, settings.anchor_size)
        self.shared = nn.Sequential(
            nn.Linear(settings.width * POOLED_SIZE**2, self.hidden_width),
            nn.ReLU(),
            nn.Linear(self.hidden_width, self.hidden_width),
            nn.ReLU(),
        )
        self.first = BoxStage(self.hidden_width, self.classes, (0.1, 0.2), self.beta)

    def forward(self, inputs: Inputs) -> Outputs:
        pyramid = self.pyramid(self.backbone(inputs))
        return pyramid, *self.proposer(pyramid)

    def run_box_stages(self, pyramid: list[Tensor], regions: Tensor, image: Tensor) -> list[BoxPredictions]:
        """Return the predictions of each box stage for `regions`."""
        return [self.first(regions, self.shared(RoiPooler(pyramid).pool(regions)))]

    def compute_stage_losses(
        self, stages: list[BoxPredictions], sampled: Assignment, targets: Targets
    ) -> dict[str, Tensor]:
        return dict(zip(("score", "box"), self.first.compute_losses(stages[0], sampled), strict=True))

    def decode_predictions(self, stages: list[BoxPredictions]) -> tuple[Tensor, Tensor]:
        return self.first.decode_boxes(stages[0]), stages[0].logits

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        pyramid, logits, deltas = outputs
        proposed, is_valid = self.proposer.propose_regions(logits, deltas, image, self.proposal_count)
        regions, is_valid = torch.cat([proposed, targets.boxes], dim=1), torch.cat([is_valid, targets.valid], dim=1)
        rows, sampled = sample_anchors(
            _restrict_assignment(match_anchors(regions, targets, 0.5, 0.5, allow_low_quality_matches=False), is_valid),
            self.sampled_region_count,
            0.25,
        )
        stages = self.run_box_stages(pyramid, gather_rows(regions, rows), image)
        return self.proposer.compute_losses(logits, deltas, image, targets) | self.compute_stage_losses(
            stages, sampled, targets
        )

    def candidates(self, outputs: Outputs, image: Tensor) -> tuple[Tensor, Tensor]:
        pyramid, logits, deltas = outputs
        regions, is_valid = self.proposer.propose_regions(logits, deltas, image, self.proposal_count)
        boxes, class_logits = self.decode_predictions(self.run_box_stages(pyramid, regions, image))
        return boxes, class_logits.softmax(dim=2)[..., 1:] * is_valid[..., None]


class CascadeRcnn(FasterRcnn):
    """The second stage pools from the first stage's boxes, and shares its two hidden layers."""

    paper_recipe = MFT_PAPER_RECIPE
    beta = 1.0
    extra_input_count = 0

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted)
        self.second = BoxStage(self.hidden_width + self.extra_input_count, self.classes, (0.05, 0.1), self.beta)

    def enhance_features(self, features: Tensor, first: BoxPredictions, pyramid: list[Tensor]) -> Tensor:
        return features

    def run_box_stages(self, pyramid: list[Tensor], regions: Tensor, image: Tensor) -> list[BoxPredictions]:
        pooler = RoiPooler(pyramid)
        first = self.first(regions, self.shared(pooler.pool(regions)))
        refined = clip_boxes(self.first.decode_boxes(first).detach(), *image.shape[2:])
        return [first, self.second(refined, self.enhance_features(self.shared(pooler.pool(refined)), first, pyramid))]

    def compute_stage_losses(
        self, stages: list[BoxPredictions], sampled: Assignment, targets: Targets
    ) -> dict[str, Tensor]:
        # Relabelled, not resampled: row k stays the same region in both stages.
        relabelled = _restrict_assignment(
            match_anchors(stages[1].regions, targets, 0.6, 0.6, allow_low_quality_matches=False),
            sampled.positive | sampled.negative,
        )
        score, box = self.second.compute_losses(stages[1], relabelled)
        return super().compute_stage_losses(stages, sampled, targets) | {
            "second_score": score / 2,
            "second_box": box / 2,
        }

    def decode_predictions(self, stages: list[BoxPredictions]) -> tuple[Tensor, Tensor]:
        return self.second.decode_boxes(stages[1]), (stages[0].logits + stages[1].logits) / 2


class ReasoningRcnn(CascadeRcnn):
    extra_input_count = ENHANCED_WIDTH

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted)
        self.reasoning = Reasoning(settings.width, self.hidden_width, fitted.adjacency)

    def enhance_features(self, features: Tensor, first: BoxPredictions, pyramid: list[Tensor]) -> Tensor:
        reasoned = self.reasoning(pyramid[2], self.first.scores.weight, first.logits)
        return torch.cat([features, reasoned.to(features.dtype)], dim=2)
