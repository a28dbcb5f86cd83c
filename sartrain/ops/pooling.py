"""RoIAlign over a whole pyramid."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from sartrain.ops.boxes import compute_areas, compute_sizes, sanitize_rois

POOLED_SIZE = 7


def _apply_roi_align(feature_map: Tensor, regions: Tensor) -> Tensor:
    images = torch.arange(len(regions), device=regions.device)[:, None, None].expand(-1, regions.shape[1], 1)
    rows = torch.cat([images.to(regions.dtype), sanitize_rois(regions)], dim=2).flatten(0, 1)
    pooled = roi_align(feature_map, rows, [POOLED_SIZE, POOLED_SIZE], sampling_ratio=2, aligned=True)
    return pooled.view(*regions.shape[:2], -1)


def _apply_roi_align_by_lookup(feature_map: Tensor, regions: Tensor) -> Tensor:
    """Apply RoIAlign as weighted sums of 16 cells. torchvision's CPU kernel is single-threaded and per channel."""
    image_count, channels, height, width = feature_map.shape
    steps = (torch.arange(2 * POOLED_SIZE, device=feature_map.device) + 0.5) / (2 * POOLED_SIZE)
    points = regions[..., :2, None] + compute_sizes(regions)[..., None] * steps - 0.5
    lower_cells = points.floor()
    cells = torch.stack([lower_cells, lower_cells + 1], dim=-1).view(image_count, -1, 2, POOLED_SIZE, 4).long()
    axis_weights = torch.stack([lower_cells + 1 - points, points - lower_cells], dim=-1).view_as(cells) / 2
    x_index, y_index = np.s_[:, :, 0, None, :, None, :], np.s_[:, :, 1, :, None, :, None]
    image_indices = torch.arange(image_count, device=feature_map.device).view(-1, 1, 1, 1, 1, 1)
    rows = (image_indices * height + cells[y_index]) * width + cells[x_index]
    table = feature_map.permute(0, 2, 3, 1).reshape(-1, channels)
    weights = axis_weights[y_index] * axis_weights[x_index]
    pooled = functional.embedding_bag(rows.view(-1, 16), table, mode="sum", per_sample_weights=weights.view(-1, 16))
    return pooled.view(image_count, -1, POOLED_SIZE**2, channels).transpose(2, 3).flatten(2)


class RoiPooler:
    """Packs a pyramid's levels into one map, so that one RoIAlign call of fixed shape pools from all of them."""

    def __init__(self, pyramid: Sequence[Tensor]) -> None:
        # The finest level on the left and the others stacked beside it. A replicated border around each
        # gives samples near it the values that they would have on the level alone.
        finest, *others = (functional.pad(level, (1, 1, 1, 1), mode="replicate") for level in pyramid)
        self.height, self.width = pyramid[0].shape[2:]
        column = torch.cat([functional.pad(level, (0, others[0].shape[3] - level.shape[3])) for level in others], 2)
        rows = max(finest.shape[2], column.shape[2])
        halves = [
            half if half.shape[2] == rows else functional.pad(half, (0, 0, 0, rows - half.shape[2]))
            for half in (finest, column)
        ]
        layout = torch.channels_last if finest.device.type == "cpu" else torch.contiguous_format
        self.feature_map = torch.cat(halves, dim=3).to(torch.float32, memory_format=layout)

    def pool(self, regions: Tensor) -> Tensor:
        """Pool (B, K, 4) regions to (B, K, channels · 49). Sides under 112 pixels use the finest level."""
        # The FPN paper's rule, counted from the finest level; then that level's offset in the packed map.
        level = (torch.log2(compute_areas(regions).sqrt() / 224) + 2 + 1e-6).floor().clamp(0, 3)
        left = 1 + (level > 0) * (self.width + 2)
        top = 1 + (level > 1) * (self.height // 2 + 2) + (level > 2) * (self.height // 4 + 2)
        packed_regions = regions / (4 * level.exp2())[..., None] + torch.stack([left, top, left, top], dim=2)
        return (_apply_roi_align_by_lookup if regions.device.type == "cpu" else _apply_roi_align)(
            self.feature_map, packed_regions
        )
