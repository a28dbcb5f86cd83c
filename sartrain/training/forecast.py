"""Estimates of a fit's duration."""

import math
import time

import torch

from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.data.epochs import EpochSampler
from sartrain.data.loader import TrainLoader
from sartrain.data.sampler import AugmentationSampler
from sartrain.data.training_data import TrainingData
from sartrain.models.registry import create_detector
from sartrain.training.step import TrainStep
from sartrain.utils.devices import synchronize_device

PREDICTION_COST = 0.4  # relative to training on the same number of pixels
CPU_TIMED_PIXELS = 500_000  # CPU time is proportional to pixels, so part of a large batch is enough
TIMED_SECONDS = 1


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} hours"


def estimate_validation_cost(data: TrainingData, settings: Settings, fitted: Fitted) -> float:
    """Return the time of one validation, in training steps."""
    pixel_count = data.sizes[data.get_split_indices("val")].prod(axis=1).sum() * compute_zoom(settings, fitted) ** 2
    return PREDICTION_COST * float(pixel_count) / (settings.batch_size * settings.crop**2)


def measure_step_seconds(data: TrainingData, settings: Settings, fitted: Fitted, device: torch.device) -> float:
    """Return the time of an eager step, measured with untrained weights."""
    row_count = settings.batch_size
    if device.type == "cpu":
        row_count = min(row_count, max(CPU_TIMED_PIXELS // settings.crop**2, 1))
    model = create_detector(settings.model_copy(update={"weights": "none"}), fitted).move_to_device(device)
    train_step = TrainStep(model, settings.model_copy(update={"micro_batches": 1}))
    batch = TrainLoader(AugmentationSampler(data, settings, fitted), device, range(row_count)).load_batch(0)
    train_step(batch, 0)  # loads the kernels
    synchronize_device(device)
    start_time, step_count = time.monotonic(), 0
    while time.monotonic() - start_time < TIMED_SECONDS:
        train_step(batch, 0)
        synchronize_device(device)
        step_count += 1
    return (time.monotonic() - start_time) / step_count * settings.batch_size / row_count


def count_steps(settings: Settings, steps_per_epoch: int) -> int:
    return settings.steps or settings.epochs * steps_per_epoch


def estimate_fit_seconds(data: TrainingData, settings: Settings, fitted: Fitted, step_seconds: float) -> float:
    steps_per_epoch = EpochSampler(data, settings).steps_per_epoch
    step_count = count_steps(settings, steps_per_epoch)
    validation_count = min(settings.validations, math.ceil(step_count / steps_per_epoch))
    return step_seconds * (step_count + validation_count * estimate_validation_cost(data, settings, fitted))
