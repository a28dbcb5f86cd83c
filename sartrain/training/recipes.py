"""The two recipes: `paper`, the settings of each detector's paper, and `fast`, which adapts to the data and device.

This module has what all detectors share. Each detector's class declares its own values.
"""

import math
from typing import Any

import numpy as np

from sarprep import UserError
from sartrain.config.budget import Budget, TrainingStatistics
from sartrain.config.settings import Settings, compute_canvas_side, parse_settings
from sartrain.models import sarconv
from sartrain.models.registry import get_detector_class

MIN_STEPS = 400
MIN_SCRATCH_IMAGES = 2000  # with objects; a smaller training split starts from pretrained weights
CANVAS_PER_OBJECT = 1.75  # the side of a canvas, in units of the longest objects
ZOOM_RANGE = (0.5, 2)
# The defaults of `Settings` are tuned for sarnet. Every detector starts from these, and overrides what it needs.
GENERIC_SETTINGS = {
    "backbone": "resnet50.tv_in1k",
    "width": 256,
    "finest_stride": 4,
    "refiner_width": 0,
    "chips": 8,
    "turn_share": 1,
    "degrade": 0,
    "crowds": 0,
    "mosaic_until": 0.7,
    "optimizer": "adamw",
    "learning_rate": 5e-4,
    "backbone_rate": 0.5,
    "skip": False,
}
# Horizontal flips only, and plain optimisation.
PAPER_SETTINGS = GENERIC_SETTINGS | {
    "resize_each": True,
    "turns": False,
    "scale_jitter": 0,
    "gain_jitter": 0,
    "focus": 0,
    "clutter": False,
    "mosaic": 0,
    "empty_share": 1,
    "batch_size": 4,
    "learning_rate": 1e-4,
    "backbone_rate": 1,
    "frozen_norm": True,
    "clip_norm": 35,
    "averaging": 0,
    "validations": 25,
}


def snap_zoom(zoom: float) -> float:
    """Return `zoom` within `ZOOM_RANGE`, or 1 if it is too near 1 to be worth resampling."""
    return 1 if 0.8 < zoom < 1.25 else float(np.clip(zoom, *ZOOM_RANGE))


def _compute_sizes(overrides: dict[str, Any], statistics: TrainingStatistics, budget: Budget) -> dict[str, Any]:
    """Return the zoom, canvas and duration of a run. Each depends on the previous ones, overridden or computed."""
    zoom = budget.object_size / statistics.typical_object
    if budget.preserves_resolution:
        zoom = max(zoom, min(budget.crop_range[1] / (CANVAS_PER_OBJECT * statistics.long_object), 1))
    zoom = snap_zoom(zoom)
    image_size = overrides.get("image_size", max(round(zoom * statistics.typical_side), 64))
    zoom = image_size / statistics.typical_side
    required_side = np.clip(CANVAS_PER_OBJECT * zoom * statistics.long_object, *budget.crop_range)
    crop = overrides.get("crop", compute_canvas_side(min(required_side, image_size)))
    epochs = np.clip(budget.pixel_count / crop**2 / statistics.images_with_objects, *budget.epoch_range)
    batch_size = overrides.get("batch_size", budget.settings["batch_size"])
    steps_per_epoch = math.ceil(statistics.images_with_objects / batch_size)
    return {
        "anchor_size": float(np.clip(round(zoom * statistics.small_object), 8, 32)),
        "image_size": image_size,
        "crop": crop,
        "epochs": math.ceil(max(epochs, MIN_STEPS / steps_per_epoch)),
    }


def _should_train_from_scratch(overrides: dict[str, Any], statistics: TrainingStatistics) -> bool:
    if "backbone" in overrides:
        return overrides["backbone"] == sarconv.NAME
    return statistics.images_with_objects >= MIN_SCRATCH_IMAGES and overrides.get("weights", "none") == "none"


def resolve_settings(overrides: dict[str, Any], statistics: TrainingStatistics, on_gpu: bool) -> Settings:
    """Return the recipe's settings, updated with `overrides`."""
    requested = parse_settings(overrides)
    overrides = {name: getattr(requested, name) for name in overrides}  # converts strings
    detector = get_detector_class(requested)
    if requested.recipe == "paper":
        values = PAPER_SETTINGS | detector.paper_recipe
        values["crop"] = compute_canvas_side(parse_settings(values | overrides).image_size)
    else:
        budget = detector.gpu_budget if on_gpu else detector.cpu_budget
        sizes = _compute_sizes(overrides, statistics, budget)
        values = GENERIC_SETTINGS | budget.settings | sizes | detector.fast_recipe
        if budget.scratch_settings and _should_train_from_scratch(overrides, statistics):
            values |= budget.scratch_settings
    backbone = str((values | overrides)["backbone"])
    if backbone == sarconv.NAME:
        values["weights"] = "none"
    if backbone == sarconv.NAME or (requested.weights == "none" and not requested.init):  # no pretrained weights
        values |= {"backbone_rate": 1, "frozen_norm": False}
    if "val" in requested.training_splits:  # validation can no longer select the weights
        values["validations"] = 1
    # timm's CSPDarknet53 was trained with leaky ReLU, so its weights are invalid under YOLOv4's Mish.
    if backbone.startswith("cspdarknet53"):
        values["mish"] = requested.weights == "none"
    settings = parse_settings(values | overrides)
    if settings.is_oriented and not (detector.supports_oriented_boxes and settings.refiner_width):
        conflict = "a refiner_width of 0" if detector.supports_oriented_boxes else f"--model {settings.model}"
        raise UserError(f"--boxes oriented requires sarnet's refiner, so it cannot be combined with {conflict}.")
    return settings
