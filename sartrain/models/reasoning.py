"""The adaptive global reasoning module of the MFT-Reasoning RCNN paper (its Eq. 5 and 6)."""

import torch
from torch import Tensor, nn

ENHANCED_WIDTH = 256


class Reasoning(nn.Module):
    adjacency: Tensor

    def __init__(self, channels: int, hidden: int, adjacency: list[list[float]]) -> None:
        super().__init__()
        self.register_buffer("adjacency", torch.tensor(adjacency), persistent=False)
        self.squeeze = nn.Conv2d(channels, hidden // 64, 3, padding=1)
        self.excite = nn.Linear(hidden // 64, hidden, bias=False)  # Ws
        self.transform = nn.Linear(hidden, ENHANCED_WIDTH, bias=False)  # Wg

    def forward(self, image_features: Tensor, classifier_weights: Tensor, logits: Tensor) -> Tensor:
        """f′ = softmax(logits) · (α ⊗ A M) · Wg, as (B, K, 256), from (C + 1, D) weights and (B, K, C + 1) logits."""
        pool = classifier_weights.detach()
        summary = self.squeeze(image_features).mean(dim=(2, 3))
        attention = (self.excite(summary) @ pool.T).softmax(dim=1)
        return (logits.softmax(dim=2) * attention[:, None]) @ self.transform(self.adjacency @ pool)
