"""Fine-tuning: `--init` with the same detector and classes. The new run keeps what little data cannot improve."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sartrain.config.budget import TrainingStatistics
from sartrain.config.maritime import infer_maritime
from sartrain.config.sections import SceneSettings
from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.data.training_data import match_classes
from sartrain.runs.record import RunRecord
from sartrain.training.recipes import snap_zoom

FULL_RATE_IMAGE_COUNT = 2000  # with objects; fewer get a proportionally lower learning rate
MIN_RATE_FACTOR = 0.15  # at a third of this, 120 steps did not unlearn a rejected kind of false positive
MIN_NORM_IMAGE_COUNT = 500  # with objects; fewer keep the batch norm statistics of the previous run
MIN_THRESHOLD_OBJECT_COUNT = 100  # in validation, to replace the previous threshold


def is_fine_tuning(previous: RunRecord, requested: Settings, classes: Sequence[str]) -> bool:
    """Return whether a run with the settings `requested` continues `previous` on the same kinds of objects."""
    if requested.model != previous.settings.model or requested.recipe != "fast" or previous.settings.resize_each:
        return False
    previous_classes, is_maritime = previous.fitted.classes, previous.settings.maritime
    if len(classes) == len(previous_classes) == 1 and list(classes) != previous_classes:
        return is_maritime and infer_maritime(classes, default=True)  # "vessel" or "0" continues "ship"
    return sorted(match_classes(classes, previous_classes)) == list(range(len(previous_classes)))


def get_fine_tuning_defaults(
    previous: RunRecord, statistics: TrainingStatistics, pixel_size: float | None
) -> dict[str, Any]:
    """Return the previous scene settings, and the `image_size` that shows objects at the previous scale.

    Args:
        previous: The record of the run of --init.
        statistics: Those of the new training split.
        pixel_size: That of the new images in metres, or None to assume the previous one.
    """
    defaults = {name: getattr(previous.settings, name) for name in SceneSettings.model_fields}
    zoom = compute_zoom(previous.settings, previous.fitted)
    if pixel_size:
        if previous.settings.pixel_size and pixel_size != previous.settings.pixel_size:
            zoom = snap_zoom(zoom * pixel_size / previous.settings.pixel_size)
        defaults["pixel_size"] = pixel_size
    return defaults | {"image_size": int(np.clip(round(zoom * statistics.typical_side), 64, 8192))}


def limit_optimization(settings: Settings, statistics: TrainingStatistics, overrides: Mapping[str, Any]) -> Settings:
    """Return `settings` with a learning rate and frozen statistics that suit the size of the training split."""
    image_count = statistics.images_with_objects
    factor = min(max(image_count / FULL_RATE_IMAGE_COUNT, MIN_RATE_FACTOR), 1)
    updates: dict[str, Any] = {"learning_rate": settings.learning_rate * factor}
    if image_count < MIN_NORM_IMAGE_COUNT:
        updates |= {"frozen_norm": True, "frozen_head_norm": True}
    return settings.model_copy(update={name: value for name, value in updates.items() if name not in overrides})


def inherit_fine_tuned(fitted: Fitted, previous: Fitted, settings: Settings) -> Fitted:
    """Return `fitted` with the previous scoring, and with limits that cover the objects of both runs."""
    updates = {name: getattr(previous, name) for name in ("max_score_gain", "score_calibration")}
    updates |= {name: max(getattr(fitted, name), getattr(previous, name)) for name in ("object_side", "most_objects")}
    if settings.frozen_head_norm:  # few labels estimate it poorly; the run can then also reuse the previous ONNX graph
        updates["label_shift"] = previous.label_shift
    if settings.skip and previous.skip_below is not None:
        updates["skip_below"] = min(previous.skip_below, fitted.skip_below or math.inf)
    return fitted.model_copy(update=updates)


def is_better_threshold(f1: float, previous_f1: float, object_count: int) -> bool:
    """Return whether `f1` exceeds `previous_f1` by two standard errors, on enough validation objects."""
    if object_count < MIN_THRESHOLD_OBJECT_COUNT:
        return False
    return f1 - previous_f1 > 2 * math.sqrt(previous_f1 * (1 - previous_f1) / object_count)
