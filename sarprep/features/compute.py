"""The entry point to all features, for the cache, for training and for prediction, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from sarprep.features.filters import compute_canny, compute_gre, compute_haar, compute_hog
from sarprep.features.registry import FEATURES, FeatureSpec
from sarprep.features.scattering import compute_wst

FLOAT16_MANTISSA_BITS = 10
STRIP_PIXELS = 1_500_000
STRIP_MARGIN = 32  # rows: more than any filter's radius, and a multiple of every stride
FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "gre": compute_gre,
    "wst": compute_wst,
    "hog": compute_hog,
    "canny": compute_canny,
    "haar": compute_haar,
    "gre-wst": lambda images: compute_wst(compute_gre(images)),
}


def _compute_in_strips(name: str, images: Tensor) -> Tensor:
    """Return the float16 feature `name` of large `images`, computed in horizontal strips to bound peak memory."""
    feature, (height, width) = FEATURES[name], images.shape[2:]
    values = images.new_empty(len(images), *feature.get_shape(height, width), dtype=torch.float16)
    rows = max(STRIP_PIXELS // width // STRIP_MARGIN, 4) * STRIP_MARGIN
    for top in range(0, height, rows):
        # WST's sample positions depend on the height modulo 4, so every strip preserves that remainder.
        first, last = max(top - STRIP_MARGIN, 0), top + rows + STRIP_MARGIN + height % 4
        strip = FILTERS[name](images[:, :, first:last] / 255)
        target = values[:, :, top // feature.stride : (top + rows) // feature.stride]
        target.copy_(strip[:, :, (top - first) // feature.stride :][:, :, : target.shape[2]])
    return values


def _round_mantissa(values: Tensor, feature: FeatureSpec, exact: Tensor) -> None:
    """Round float16 `values` in place to the bits that the cache keeps, by adding half a step and masking."""
    step: int | Tensor = 1 << (FLOAT16_MANTISSA_BITS - feature.mantissa_bits)
    if feature.finer_peaks:
        is_peak = exact > 3 * exact.mean(dim=(2, 3), keepdim=True)
        step = step >> is_peak.short()  # halved at the peaks
    values.view(torch.int16).add_(step >> 1).bitwise_and_(-step)


@torch.no_grad()
def compute_feature(name: str, images: Tensor) -> Tensor:
    """Return the (N, C, h, w) float16 feature `name` of (N, 1, H, W) grey levels, rounded as the cache stores it."""
    if images[0].numel() > 2 * STRIP_PIXELS and name != "canny":  # hysteresis has no bounded radius
        values = _compute_in_strips(name, images)
        for channel in values.split(1, dim=1):
            _round_mantissa(channel, FEATURES[name], channel.float())
        return values
    exact = FILTERS[name](images / 255)
    values = exact.half()
    _round_mantissa(values, FEATURES[name], exact)
    return values
