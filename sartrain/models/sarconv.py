"""A small residual backbone that trains from scratch.

Its convolutions are all dense and 3×3, which a CPU trains at nearly its peak rate, and over half of its work is at
strides 4 and 8, where ships are resolved.
"""

from itertools import pairwise

from timm.models import FeatureInfo
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from sartrain.models.layers import RESIDUAL_SCALE, create_conv_block

NAME = "sarconv"
WIDTHS = (16, 32, 64, 96, 128)  # at strides 2 to 32


class SarConv(nn.Module):
    """Maps (B, band_count, H, W) images to the output of each stage, as a timm model with `features_only` does."""

    def __init__(self, band_count: int) -> None:
        super().__init__()
        stages = [create_conv_block(band_count, WIDTHS[0], stride=2)]
        for index, (in_channels, width) in enumerate(pairwise(WIDTHS)):
            stages.append(
                nn.Sequential(create_conv_block(in_channels, width, stride=2), _create_block(width, index > 0))
            )
        self.stages = nn.ModuleList(stages)
        levels = [
            {"num_chs": width, "reduction": 2 << index, "module": f"stages.{index}"}
            for index, width in enumerate(WIDTHS)
        ]
        self.feature_info = FeatureInfo(levels, tuple(range(len(WIDTHS))))

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [image]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def _create_block(width: int, is_residual: bool) -> nn.Module:
    if not is_residual:
        return create_conv_block(width, width)
    block = BasicBlock(width, width)
    assert isinstance(block.bn2, nn.BatchNorm2d)
    nn.init.constant_(block.bn2.weight, RESIDUAL_SCALE)
    return block
