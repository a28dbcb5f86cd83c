"""A run's configuration (`Settings`), and the parameters fitted on its training split (`Fitted`)."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from sarprep import UserError
from sarprep.priors.parameters import ContrastRule, PriorRule
from sarprep.raster.radiometry import GreyRule
from sartrain.config.sections import (
    CANVAS_MULTIPLE,
    SECTIONS,
    AugmentationSettings,
    ModelSettings,
    OptimizerSettings,
    SceneSettings,
)

DURATION_SETTINGS = ("epochs", "steps", "minutes")


class Settings(SceneSettings, OptimizerSettings, AugmentationSettings, ModelSettings):
    """All four sections. Names are unique, so each setting is read and overridden without its section's name."""

    @property
    def can_use_graph(self) -> bool:
        """Whether ONNX Runtime, which computes in float32, may predict instead of torch."""
        return self.precision in ("auto", "fp32") and not self.resize_each


def nest_settings(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group flat `values` by section, as `run.json` stores them."""
    return {
        section_name: {name: value for name, value in values.items() if name in section.model_fields}
        for section_name, section in SECTIONS.items()
    }


def flatten_settings(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for section_name in SECTIONS for name, value in sections[section_name].items()}


def parse_settings(values: dict[str, Any]) -> Settings:
    """Validate flat `values`, which may be strings. An invalid name or value raises `UserError`."""
    try:
        return Settings(**values)
    except ValidationError as error:
        details = error.errors()[0]
        name = str(details["loc"][0])
        if details["type"] == "extra_forbidden":
            choices = ", ".join(name for name in Settings.model_fields if not name.endswith("_plugin"))
            raise UserError(f"There is no setting {name!r}. Choose from: {choices}.") from None
        raise UserError(f"Cannot use {details['input']!r} for {name.replace('_', '-')}. {details['msg']}.") from None


class Fitted(BaseModel, frozen=True, extra="forbid"):
    """With the weights and the settings, all that prediction requires."""

    classes: list[str]
    bands: list[str] = []  # the names of the input bands; empty for a single grey channel
    box_conventions: list[str] = []  # of a run on several caches, those with upright labels; it predicts in the first
    grey: GreyRule
    prior: PriorRule
    contrast: ContrastRule | None = None
    skip_below: float | None = None  # the local contrast below which prediction skips a cell; None is dense
    max_score_gain: float | None = None  # sarnet's final score is at most this times the finder's; None is unlimited
    score_calibration: tuple[float, float] | None = None  # Platt scaling: the slope and intercept on the logit
    filter_digests: list[str] = []  # of the files of the false positive filters
    adjacency: list[list[float]]
    normalisation: dict[str, tuple[list[float], list[float]]]  # each input's channel means and standard deviations
    feature_definitions: dict[str, dict[str, float]] = {}  # the parameters of each input feature
    anchors: list[tuple[float, float]] = []  # YOLO's, as width and height on the canvas
    label_shift: tuple[float, float] = (0, 0)  # the x and y offset of the labels from the bright pixels
    other_label_shifts: list[tuple[float, float]] = []  # the same, for each cache after the first
    typical_side: float  # the median longer side of the images, in source pixels
    largest_side: int
    object_side: float  # the 99th percentile of the objects' longer side
    most_objects: int  # in one image
    objects_per_canvas: float | None = None  # the mean

    def calibrate_score(self, score: float) -> float:
        """Map an uncalibrated `score` to the scale of the run's detections."""
        if self.score_calibration is None:
            return score
        slope, intercept = self.score_calibration
        positive, negative = math.exp(intercept) * score**slope, (1 - score) ** slope
        return positive / (positive + negative)


def compute_zoom(settings: ModelSettings, fitted: Fitted, longer_side: float | None = None) -> float:
    """Return the canvas pixels per source pixel: of a whole image, or of a scene if `longer_side` is None."""
    if longer_side and settings.resize_each:
        return settings.image_size / longer_side
    return settings.image_size / fitted.typical_side


def get_prior_rule(settings: ModelSettings, fitted: Fitted) -> PriorRule | ContrastRule | None:
    """Return the rule of the prior that the model reads, or None if it reads none."""
    if not settings.uses_prior:
        return None
    return fitted.contrast if settings.prior == "contrast" else fitted.prior


def compute_canvas_side(pixel_count: float) -> int:
    """Return the smallest canvas side of at least `pixel_count`."""
    return math.ceil(max(round(pixel_count), 1) / CANVAS_MULTIPLE) * CANVAS_MULTIPLE
