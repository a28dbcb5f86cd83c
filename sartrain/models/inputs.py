"""Conversion of canvases to a model's inputs, for both training and prediction."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sarprep.features.compute import compute_feature
from sartrain.structures.batch import Inputs


def build_inputs(
    canvases: Tensor, feature_names: Sequence[str], stored: Sequence[Mapping[str, np.ndarray]], band_count: int = 1
) -> Inputs:
    """Return the inputs for (B, C, H, W) `canvases`: `band_count` bands, and then the prior if there is one.

    Features are those of each canvas's first band. A flip, crop or resize changes their values and not only their
    positions, so any that `stored` lacks for a canvas are computed from it.
    """
    image = canvases[:, :band_count].round()

    def build_feature(name: str) -> Tensor:
        if not any(name in features for features in stored):
            return compute_feature(name, image[:, :1])
        rows = []
        for features, canvas in zip(stored, image, strict=True):
            if name in features:
                rows.append(torch.from_numpy(features[name]).to(image.device, torch.float16))
            else:
                rows.append(compute_feature(name, canvas[None, :1])[0])
        return torch.stack(rows)

    prior = canvases[:, band_count:].contiguous() if canvases.shape[1] > band_count else None
    return Inputs(image, prior, {name: build_feature(name) for name in feature_names})
