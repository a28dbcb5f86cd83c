"""Filter features as extra channels of a backbone's first convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sarprep.features.registry import FeatureSpec


class Normalize(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: list[float], deviation: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation)[:, None, None], persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


class FeatureStem(nn.Module):
    """The contribution of one feature, upsampled and concatenated with the image, to the first convolution.

    Upsampling repeats values, so the taps that fall on one value are summed instead, and the convolution
    runs at the feature's own size. The weights start at zero: the pretrained layer is unchanged at first.
    """

    fold: Tensor

    def __init__(self, first_conv: nn.Conv2d, feature: FeatureSpec) -> None:
        super().__init__()
        kernel, self.stride = first_conv.kernel_size[0], first_conv.stride[0]
        self.weight = nn.Parameter(torch.zeros(first_conv.out_channels, feature.channels, kernel, kernel))
        self.scale = feature.channels**-0.5  # so that 81 channels learn no faster than one
        self.padding = (kernel - 1) // 2 if kernel > self.stride else 0
        self.phases = feature.stride // self.stride
        if self.phases:  # how many output pixels, along each side, share one value of the feature
            pixels = torch.arange(self.phases)[:, None] * self.stride + torch.arange(kernel) - self.padding
            cells = pixels // feature.stride
            self.cell_radius = int(cells.abs().max())
            fold = functional.one_hot(cells + self.cell_radius, 2 * self.cell_radius + 1)
            self.register_buffer("fold", fold.float(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        weight = self.weight * self.scale
        if not self.phases:
            return functional.conv2d(values, weight, stride=self.stride, padding=self.padding)
        # A kernel over cells (a, b) for each phase (p, q), from the one over pixels (u, v).
        folded = torch.einsum("pua,ocuv,qvb->opqcab", self.fold, weight, self.fold).flatten(0, 2)
        values = values.contiguous(memory_format=torch.channels_last)
        return functional.pixel_shuffle(functional.conv2d(values, folded, padding=self.cell_radius), self.phases)
