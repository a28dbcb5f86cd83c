"""BDAM and the attention modules that it is compared with. Each maps (features, prior) to gated features."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.settings import Settings
from sartrain.models.layers import create_conv_block

INITIAL_GATE_LOGIT = 2.0  # gates start near 1, so that the inputs of pretrained layers keep their scale


class Attention(nn.Module):
    """The base class of a plug-in attention module.

    It is constructed as `cls(channels)`. Its `forward(features, prior)` takes (B, channels, h, w) features and returns
    the same shape. `prior` is (B, 1, H, W) in 0..1 at the image's size if the class `uses_prior`, or else None.
    """

    name: ClassVar[str]  # for `--attention`; by default the class's name in lower case
    uses_prior: ClassVar[bool] = False


class ChannelGate(nn.Module):
    """CBAM's: sigmoid(MLP(max over space) + MLP(mean over space))."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = max(channels // reduction, 4)
        self.squeeze, self.excite = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        nn.init.constant_(self.excite.bias, INITIAL_GATE_LOGIT / 2)

    def forward(self, features: Tensor) -> Tensor:
        pooled = torch.stack([features.amax(dim=(2, 3)), features.mean(dim=(2, 3))])
        return self.excite(self.squeeze(pooled).relu()).sum(dim=0).sigmoid()[:, :, None, None]


class SpatialGate(nn.Module):
    """sigmoid(7×7 convolution of [max over channels; mean over channels])."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3)
        assert self.conv.bias is not None
        nn.init.constant_(self.conv.bias, INITIAL_GATE_LOGIT)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv(torch.stack([maps.max(dim=1).values, maps.mean(dim=1)], dim=1)).sigmoid()


class BDSM(nn.Module):
    """A spatial gate from the prior map alone."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )
        self.spatial = SpatialGate()

    def compute_gate(self, features: Tensor, prior: Tensor) -> Tensor:
        density = functional.adaptive_avg_pool2d(prior.float(), (features.shape[2], features.shape[3]))
        return self.spatial(self.encoder(density)).to(features.dtype)

    def forward(self, features: Tensor, prior: Tensor) -> Tensor:
        return features * self.compute_gate(features, prior)


class CAM(nn.Module):
    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.channel = ChannelGate(channels, reduction)

    def forward(self, features: Tensor, prior: Any = None) -> Tensor:
        return features * self.channel(features).to(features.dtype)


class CBAM(CAM):
    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__(channels, reduction)
        self.spatial = SpatialGate()

    def forward(self, features: Tensor, prior: Any = None) -> Tensor:
        features = super().forward(features)
        return features * self.spatial(features).to(features.dtype)


class BDAM(CAM):
    """Multiplies (B, channels, h, w) features by a channel gate and by a gate from the (B, 1, H, W) prior.

    Args:
        channels: The channel count of the features.
        reduction: The ratio of `channels` to the width of the channel gate's hidden layer.
    """

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__(channels, reduction)
        self.bdsm = BDSM()

    def forward(self, features: Tensor, prior: Tensor) -> Tensor:  # type: ignore[override]
        return self.bdsm(super().forward(features), prior)


class CoordinateAttention(nn.Module):
    """Hou et al., 2021: a gate for each row and one for each column, from the means along them."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(8, channels // reduction)
        self.squeeze = create_conv_block(channels, hidden, 1, activation=nn.Hardswish)
        self.by_row, self.by_column = nn.Conv2d(hidden, channels, 1), nn.Conv2d(hidden, channels, 1)
        for conv in (self.by_row, self.by_column):
            nn.init.constant_(conv.get_parameter("bias"), INITIAL_GATE_LOGIT)

    def pool_axis(self, features: Tensor, axis: int) -> Tensor:
        """Return (B, channels, length of the other axis, number of pooling operations)."""
        return features.mean(dim=axis)[..., None]

    def forward(self, features: Tensor, prior: Any = None) -> Tensor:
        hidden = self.squeeze(torch.cat([self.pool_axis(features, 3), self.pool_axis(features, 2)], dim=2))
        rows, columns = hidden.sum(dim=3, keepdim=True).split([features.shape[2], features.shape[3]], dim=2)
        gate = self.by_row(rows).sigmoid() * self.by_column(columns).sigmoid().transpose(2, 3)
        return features * gate.to(features.dtype)


class BidirectionalCoordinateAttention(CoordinateAttention):
    """An interpretation of SAR-ShipNet's BCA: maxima and means pass through the same layers, and are added."""

    def pool_axis(self, features: Tensor, axis: int) -> Tensor:
        return torch.stack([features.mean(dim=axis), features.amax(dim=axis)], dim=3)


def create_attention(settings: Settings, channels: int) -> nn.Module:
    if settings.attention_plugin:
        assert settings.attention_plugin.code, "the plug-in has not been attached"
        return settings.attention_plugin.code(channels)
    if settings.attention == "bdsm":
        return BDSM()
    classes = {
        "bdam": BDAM,
        "cam": CAM,
        "cbam": CBAM,
        "ca": CoordinateAttention,
        "bca": BidirectionalCoordinateAttention,
    }
    return classes[settings.attention](channels)
