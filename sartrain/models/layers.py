"""Convolution blocks, feature pyramids, and the layers whose rows belong to classes."""

import math
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor, nn
from torch.nn import functional

Layer = TypeVar("Layer", nn.Conv2d, nn.Linear)
PRIOR_LOGIT = -math.log(99)  # the logit of 0.01: the initial probability of an object
RESIDUAL_SCALE = 0.2  # the initial weight of the norm that ends a residual branch


def create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), activation(inplace=True))


def initialize_layer(layer: Layer, deviation: float = 0.01, bias: float = 0) -> Layer:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=deviation)
    nn.init.constant_(layer.bias, bias)
    return layer


def create_prediction_conv(in_channels: int, out_channels: int, kernel_size: int = 3, bias: float = 0) -> nn.Conv2d:
    return initialize_layer(nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2), bias=bias)


def mark_class_rows(layer: Layer, background: bool = False) -> Layer:
    """Mark a layer whose outputs are anchors × classes, so that `--init` can load its rows by class name."""
    layer.background_rows = int(background)  # type: ignore[assignment]
    return layer


def create_tower(width: int, depth: int = 4) -> nn.Sequential:
    blocks = [
        (create_prediction_conv(width, width), nn.GroupNorm(width // 8, width), nn.ReLU(inplace=True))
        for _ in range(depth)
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def upsample_2x(level: Tensor) -> Tensor:
    return functional.interpolate(level, scale_factor=2.0)


class FeaturePyramid(nn.Module):
    """The FPN of Lin et al., with `extra_level_count` coarser levels made by strided convolutions."""

    def __init__(self, channels: Sequence[int], width: int, extra_level_count: int = 0) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(in_channels, width, 1) for in_channels in channels)
        self.output = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.extra = nn.ModuleList(nn.Conv2d(width, width, 3, 2) for _ in range(extra_level_count))
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                initialize_layer(conv, math.sqrt(1 / conv.weight[0].numel()))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(level) for lateral, level in zip(self.lateral, maps, strict=True)]
        for index in reversed(range(len(merged) - 1)):
            merged[index] = merged[index] + upsample_2x(merged[index + 1])
        levels = [output(level) for output, level in zip(self.output, merged, strict=True)]
        for index, conv in enumerate(self.extra):
            levels.append(conv(functional.pad(levels[-1].relu() if index else levels[-1], (1, 1, 1, 1))))  # as in SSD
        return levels
