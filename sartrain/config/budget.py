"""The inputs of the fast recipe: statistics of the training split, and a detector's compute budget."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TrainingStatistics:
    """Sizes are in source pixels."""

    images_with_objects: int
    typical_side: float  # the median longer side of the images
    small_object: float  # the square root of the area, at the 10th percentile
    typical_object: float  # the same, at the median
    long_object: float  # the longer side, at the 95th percentile


@dataclass(frozen=True)
class Budget:
    """A detector's compute budget on one type of device."""

    settings: dict[str, Any]  # those that do not depend on the data
    object_size: int  # the median object is resized to about this
    crop_range: tuple[int, int]  # minimum and maximum
    pixel_count: float  # over all canvases of a run
    epoch_range: tuple[int, int]  # minimum and maximum
    scratch_settings: dict[str, Any] | None = None  # override `settings` if the training split needs no pretraining
    preserves_resolution: bool = False  # downscale only as far as long objects need to fit on a canvas


CPU_BUDGET = Budget(
    {"backbone": "resnet18.tv_in1k", "width": 128, "batch_size": 8, "regions": 64},
    object_size=24,
    crop_range=(256, 384),
    pixel_count=1.5e9,
    epoch_range=(3, 100),
)
GPU_BUDGET = Budget(
    {"backbone": "resnet50.tv_in1k", "width": 256, "batch_size": 16, "regions": 256},
    object_size=40,
    crop_range=(512, 768),
    pixel_count=2.2e10,
    epoch_range=(12, 300),
)
