"""Scoring a model on the validation split of each training cache."""

import time
from typing import NamedTuple

import numpy as np

from sartrain.config.settings import Fitted, Settings
from sartrain.data.training_data import TrainingData
from sartrain.evaluation.cache_detections import detect_images
from sartrain.evaluation.metrics import Matches
from sartrain.evaluation.result import match_split
from sartrain.inference.engine import Engine
from sartrain.inference.onnx_backend import OnnxBackend
from sartrain.inference.tiling import Tiler
from sartrain.inference.torch_backend import TorchBackend
from sartrain.models.detector import Detector
from sartrain.models.folding import optimize_for_inference
from sartrain.runs.run import DEFAULT_THRESHOLD
from sartrain.training.fine_tuning import is_better_threshold

TIMING_SAMPLE_STRIDE = 12


class ValidationResult(NamedTuple):
    threshold: float | None
    metrics: dict[str, float | None]  # those of the first cache, and "NAME/ap" for each other cache
    selection_ap: float  # the mean over the caches, which selects the best weights


class Validator:
    """Scores `model` with its weights at the time of each call: on a CPU in ONNX Runtime, if its `graph` is known."""

    def __init__(
        self, model: Detector, data: TrainingData, settings: Settings, fitted: Fitted, graph: bytes | None = None
    ) -> None:
        self.model, self.data, self.settings, self.fitted, self.graph = model, data, settings, fitted, graph
        self.device = next(model.parameters()).device

    def _create_engine(self) -> Engine:
        tiler = Tiler(self.settings, self.fitted)
        if self.graph and self.device.type == "cpu":
            weights = {name: tensor.contiguous().numpy() for name, tensor in self.model.state_dict().items()}
            return Engine(OnnxBackend(self.graph, weights), tiler)
        model = optimize_for_inference(self.model, self.settings.precision)
        return Engine(TorchBackend(model, self.settings, self.device), tiler)

    def estimate_seconds(self) -> float:
        """Time a sample of the images. The skipped and refined fractions depend on the data and the weights."""
        cache, engine = self.data.main_cache, self._create_engine()
        sample = cache.get_split_indices("val")[::TIMING_SAMPLE_STRIDE]
        detect_images(engine, cache, sample[:1] if self.device.type == "cpu" else sample)  # loads the kernels
        start_time = time.monotonic()
        detect_images(engine, cache, sample)
        return (time.monotonic() - start_time) * len(self.data.get_split_indices("val")) / max(len(sample), 1)

    def match_detections(self) -> list[Matches]:
        """Return the matches in each cache: by oriented boxes if it is `oriented_only`."""
        engine, matches = self._create_engine(), []
        for cache, name, label_map in zip(self.data.caches, self.data.names, self.data.label_maps, strict=True):
            detections, cache_labels = (
                detect_images(engine, cache, cache.get_split_indices("val")),
                np.argsort(label_map),
            )
            detections = [instances.replace(labels=cache_labels[instances.labels]) for instances in detections]
            matches.append(match_split(cache, "val", detections, oriented=name in self.settings.oriented_only))
        return matches

    def _select_threshold(self, matches: Matches, previous: float | None) -> float | None:
        """Return the threshold with the best F1, or `previous` unless that is significantly worse."""
        best = matches.find_best_threshold()
        if best is None or previous is None:
            return previous if best is None else best
        f1, previous_f1 = (matches.compute_metrics(threshold)["f1"] or 0 for threshold in (best, previous))
        return best if is_better_threshold(f1, previous_f1, len(self.data.main_cache.get_box_rows("val"))) else previous

    def validate(self, previous_threshold: float | None = None) -> ValidationResult:
        return self.summarize_matches(self.match_detections(), previous_threshold)

    def summarize_matches(self, matches: list[Matches], previous_threshold: float | None = None) -> ValidationResult:
        threshold = self._select_threshold(matches[0], previous_threshold)
        metrics = [each.compute_metrics(DEFAULT_THRESHOLD if threshold is None else threshold) for each in matches]
        aps = [each.get("ap_uncapped", each["ap"]) for each in metrics]
        other_aps = {f"{name}/ap": ap for name, ap in zip(self.data.names[1:], aps[1:], strict=True)}
        return ValidationResult(threshold, metrics[0] | other_aps, sum(ap or 0 for ap in aps) / len(aps))
