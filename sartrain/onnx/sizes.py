"""Image sizes as tensors, which stay dynamic in an exported graph."""

import torch
from torch import Tensor

from sartrain.config.settings import Fitted, Settings, compute_zoom


def get_shape(values: Tensor) -> Tensor:
    """Return the shape in float64."""
    return torch.stack([torch.scalar_tensor(side, dtype=torch.int64) for side in values.shape]).double()


def compute_image_sizes(image: Tensor, settings: Settings, fitted: Fitted) -> tuple[Tensor, Tensor]:
    """Return the image's height and width, and those on the canvas."""
    size = get_shape(image)[-2:]
    zoom = settings.image_size / size.max() if settings.resize_each else size.new_tensor(compute_zoom(settings, fitted))
    return size, (size * zoom).round().clamp(min=1).long()
