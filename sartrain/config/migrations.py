"""Upgrades of older run formats, applied in memory to the parsed JSON. No other module knows those formats.

Format 2 added fields to format 1, and more were added during its lifetime. Format 3 nests the settings by section.
"""

from collections.abc import Mapping
from typing import Any

from sartrain.config.maritime import infer_maritime
from sartrain.config.settings import nest_settings

FORMAT_VERSION = 3
# The behaviour of a format 1 or 2 run that lacks the field. These values must never change.
_FORMAT_2_SETTINGS: dict[str, Any] = {
    "model_plugin": None, "attention_plugin": None, "model": "sarnet", "recipe": "fast", "attention": "none",
    "attention_at": 8, "prior": "paper", "boxes": "upright", "features": [], "backbone": "resnet50.tv_in1k",
    "weights": "imagenet", "init": None, "seed": 0, "width": 256, "anchor_size": 32, "regions": 512, "mish": True,
    "frozen_norm": False, "finest_stride": 4, "refiner_width": 0, "chip_size": 64, "chips": 8, "skip": False,
    "open_water_threshold": None, "shore_threshold": None, "image_size": 800, "pixel_size": None,
    "resize_each": False, "crop": 800, "turns": False, "turn_share": 1, "scale_jitter": 0, "gain_jitter": 0,
    "degrade": 0, "crowds": 0, "focus": 0, "clutter": False, "mosaic": 0, "mosaic_until": 0.7, "mixup": 0,
    "empty_share": 1, "train_share": 1, "train_on": "train", "epochs": 25, "steps": None, "minutes": None,
    "batch_size": 8, "micro_batches": 1, "optimizer": "adamw", "learning_rate": 1e-4, "backbone_rate": 1,
    "momentum": 0.9, "weight_decay": 0.05, "clip_norm": 35, "averaging": 0, "validations": 25,
    "precision": "auto", "speedup": "auto",
}  # fmt: skip
_FORMAT_2_FITTED: dict[str, Any] = {
    "contrast": None, "skip_below": None, "max_score_gain": None, "feature_definitions": {}, "anchors": [],
    "label_shift": [0, 0], "objects_per_canvas": None,
}  # fmt: skip
_FORMAT_2_GREY = {"knee": 64, "reference_db": None, "units": None, "dtype": None, "band": None}


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` in the current format."""
    if record["format_version"] == FORMAT_VERSION:
        return dict(record)
    fitted = _FORMAT_2_FITTED | record["fitted"]
    settings = _FORMAT_2_SETTINGS | record["settings"] | {"maritime": infer_maritime(fitted["classes"])}
    return {**record, "format_version": FORMAT_VERSION, "settings": nest_settings(settings), "fitted": fitted}


def upgrade_training_image(row: list[str]) -> tuple[str, str, str | None]:
    """Return a row of `trained-on.jsonl` as digest, name and split. Format 1 does not store the split."""
    pixel_digest, name, *split = row
    return pixel_digest, name, split[0] if split else None


def _exclude_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in defaults or value != defaults[name]}


def get_graph_key(record: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the values that are hashed into the name of a run's ONNX graph.

    `record` is the `run.json` as stored, so that no later change to a class or a default invalidates a graph.
    """
    if record["format_version"] >= 3:
        return record["settings"], record["fitted"]
    fitted = record["fitted"] | {"grey": _exclude_defaults(record["fitted"]["grey"], _FORMAT_2_GREY)}
    return 1, (_exclude_defaults(record["settings"], _FORMAT_2_SETTINGS), _exclude_defaults(fitted, _FORMAT_2_FITTED))
