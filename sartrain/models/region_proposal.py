"""The region proposal network of every R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.models.layers import create_prediction_conv
from sartrain.ops.boxes import (
    AnchorGrid,
    clip_boxes,
    compute_anchor_shapes,
    compute_sizes,
    decode_boxes,
    encode_boxes,
    flatten_levels,
)
from sartrain.ops.matching import match_anchors, sample_anchors
from sartrain.ops.nms import compute_nms_mask, compute_nms_mask_on_device
from sartrain.structures.batch import Targets, gather_rows

STRIDES = (4, 8, 16, 32, 64)
ANCHORS_PER_CELL = 3
SAMPLED_ANCHOR_COUNT = 256
NMS_IOU = 0.7


class RegionProposer(nn.Module):
    def __init__(self, width: int, anchor_size: float) -> None:
        super().__init__()
        self.anchors = AnchorGrid(STRIDES, [compute_anchor_shapes([anchor_size * stride / 4]) for stride in STRIDES])
        self.hidden = create_prediction_conv(width, width)
        self.objectness = create_prediction_conv(width, ANCHORS_PER_CELL, 1)
        self.deltas = create_prediction_conv(width, 4 * ANCHORS_PER_CELL, 1)

    def forward(self, pyramid: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, A) logits and (B, A, 4) deltas."""
        hidden = [self.hidden(level).relu() for level in (*pyramid, pyramid[-1][:, :, ::2, ::2])]
        logits = flatten_levels([self.objectness(level) for level in hidden], 1)[..., 0]
        return logits, flatten_levels([self.deltas(level) for level in hidden], 4)

    def compute_losses(self, logits: Tensor, deltas: Tensor, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        anchors = self.anchors(image)
        rows, sampled = sample_anchors(match_anchors(anchors, targets, 0.7, 0.3), SAMPLED_ANCHOR_COUNT, 0.5)
        is_sampled = (sampled.positive | sampled.negative).float()
        objectness_loss = functional.binary_cross_entropy_with_logits(
            gather_rows(logits, rows), sampled.positive.float(), reduction="none"
        )
        box_loss = functional.smooth_l1_loss(
            gather_rows(deltas, rows), encode_boxes(sampled.boxes, anchors[rows]), reduction="none", beta=1 / 9
        )
        count = is_sampled.sum().clamp(min=1)
        return {
            "objectness": (objectness_loss * is_sampled).sum() / count,
            "proposal": (box_loss.sum(2) * sampled.positive).sum() / count,
        }

    @torch.no_grad()
    def propose_regions(self, logits: Tensor, deltas: Tensor, image: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return (B, K, 4) regions and their validity: each level's top `count`, NMS, then the overall top."""
        boxes, scores, start = [], [], 0
        for anchors in self.anchors.get_levels(image):
            top_scores, rows = logits[:, start : start + len(anchors)].topk(min(count, len(anchors)))
            decoded = clip_boxes(decode_boxes(gather_rows(deltas, rows + start), anchors[rows]), *image.shape[2:])
            boxes.append(functional.pad(decoded, (0, 0, 0, count - top_scores.shape[1])))
            scores.append(functional.pad(top_scores, (0, count - top_scores.shape[1])))
            start += len(anchors)
        by_level = torch.stack(boxes, dim=1).flatten(0, 1)
        compute_mask = compute_nms_mask_on_device if self.training and image.device.type != "cpu" else compute_nms_mask
        keep = compute_mask(by_level, compute_sizes(by_level).amin(dim=2) >= 1e-3, NMS_IOU)
        top_scores, rows = torch.cat(scores, dim=1).masked_fill(~keep.view(len(image), -1), -torch.inf).topk(count)
        return gather_rows(by_level.view(len(image), -1, 4), rows), top_scores > -torch.inf
