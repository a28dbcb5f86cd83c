"""Detections matched to the objects of a split, and the metrics that follow."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sarprep import Cache
from sarprep.datasets.records import TAGS
from sarprep.geometry.oriented import has_corners
from sartrain.evaluation.errors import ErrorAnalysis
from sartrain.evaluation.matching import match_detections
from sartrain.evaluation.metrics import FALSE_POSITIVE, IGNORED, IOU_50, TRUE_POSITIVE, Matches, compute_mean
from sartrain.evaluation.recall import CONTRAST_EDGES_DB, SIZE_EDGES, compute_binned_recall, measure_object_contrasts
from sartrain.runs.provenance import find_leaked_images
from sartrain.runs.run import DEFAULT_THRESHOLD, Run
from sartrain.structures.instances import Instances

OUTCOME_NAMES = {TRUE_POSITIVE: "true_positive", FALSE_POSITIVE: "false_positive", IGNORED: "ignored"}


def match_split(
    cache: Cache,
    split: str,
    detections: list[Instances],
    oriented: bool = False,
    image_ranks: np.ndarray | None = None,
) -> Matches:
    """Call `match_detections` for the detections of each image of `split`, whose labels index `cache.classes`."""
    objects, image_indices = cache.objects, cache.get_split_indices(split)
    ground_truth = Instances(
        objects.boxes,
        labels=objects.labels,
        corners=objects.corners,
        images=np.searchsorted(image_indices, objects.images),
        areas=objects.areas,
        ignored=objects.ignored,
        crowd=objects.crowd,
    )
    ground_truth = ground_truth[np.isin(objects.images, image_indices)]
    return match_detections(ground_truth, detections, len(cache.classes), oriented, image_ranks)


@dataclass
class EvaluationResult:
    name: str
    run: Run | None  # None for another tool's results
    cache: Cache
    split: str
    detections: list[Instances]  # of each image; labels index `cache.classes`
    image_ranks: np.ndarray | None = None  # see `match_detections`
    threshold_override: float | None = None

    @cached_property
    def matches(self) -> Matches:
        return match_split(self.cache, self.split, self.detections, image_ranks=self.image_ranks)

    @cached_property
    def errors(self) -> ErrorAnalysis:
        return ErrorAnalysis(self.matches)

    @cached_property
    def image_indices(self) -> np.ndarray:
        """The cache index of each image of the split."""
        return self.cache.get_split_indices(self.split)

    @property
    def threshold(self) -> float:
        if self.threshold_override is not None:
            return self.threshold_override
        return self.run.threshold if self.run else DEFAULT_THRESHOLD

    @property
    def threshold_source(self) -> str:
        if self.threshold_override is not None:
            return "given"
        return "validation" if self.run and self.run.outcome.threshold is not None else "default"

    @property
    def is_above_threshold(self) -> np.ndarray:
        """A mask over `matches.detections`."""
        return self.matches.detections.scores >= self.threshold

    def get_column(self, name: str) -> list[Any]:
        """Return a column of the image table, for the images of the split."""
        column = self.cache.get_column(name)
        return [column[index] for index in self.image_indices]

    def _find_leaked_images(self) -> np.ndarray:
        if self.run:
            return find_leaked_images(self.run, self.cache, self.split)
        # Another tool is assumed to have trained on the cache's earlier splits.
        return np.array([leak is not None for leak in self.get_column("leak")])

    def _compute_oriented_metrics(self, tags: np.ndarray) -> dict[str, float | None]:
        true_corners = self.matches.ground_truth.corners
        if self.matches.detections.corners is None or true_corners is None or not has_corners(true_corners).any():
            return {}
        matches = match_split(self.cache, self.split, self.detections, oriented=True, image_ranks=self.image_ranks)
        metrics = matches.compute_metrics(self.threshold)
        precisions = {tag: matches.compute_precisions(weights=tags == tag) for tag in TAGS}
        return {
            **{f"oriented_{name}": metrics[name] for name in ("ap", "ap50", "ap75")},
            **{f"oriented_ap_{tag}": compute_mean(precisions[tag]) for tag in TAGS},
            **{f"oriented_ap50_{tag}": compute_mean(precisions[tag][:, IOU_50]) for tag in TAGS},
            **self.matches.compute_shape_errors(self.threshold),
        }

    def compute_metrics(self) -> dict[str, Any]:
        """Return the metrics that `eval` and `compare` share. No image is read."""
        matches, tags, is_leaked = self.matches, np.array(self.get_column("tag")), self._find_leaked_images()
        return {
            "run": self.name,
            "cache": self.cache.url,
            "split": self.split,
            "images": matches.image_count,
            **matches.compute_metrics(self.threshold),
            "threshold": self.threshold,
            "threshold_source": self.threshold_source,
            "threshold_chosen": self.threshold_source == "validation",
            "finished": not self.run or self.run.is_finished,
            "ap_by_class": dict(zip(self.cache.classes, map(compute_mean, matches.compute_precisions()), strict=True)),
            **{f"ap_{tag}": matches.compute_ap(weights=tags == tag) for tag in TAGS},
            "leaked_images": int(is_leaked.sum()),
            "ap_without_leaks": matches.compute_ap(weights=~is_leaked),
            **self._compute_oriented_metrics(tags),
            "errors": self.errors.count_errors(self.threshold),
            "error_ap50_costs": self.errors.compute_ap_costs(),
        }

    def compute_breakdowns(self) -> dict[str, Any]:
        """Return recall by size and by contrast, and the confusion matrix, at the threshold."""
        is_counted = self.matches.is_counted[0]
        objects = self.matches.ground_truth[is_counted]
        is_detected = self.matches.find_detected_objects(self.is_above_threshold)[is_counted]
        contrasts = measure_object_contrasts(self.cache, self.image_indices, objects)
        return {
            "recall_by_size": compute_binned_recall(np.sqrt(objects.areas), is_detected, SIZE_EDGES, "px"),
            "recall_by_contrast": compute_binned_recall(contrasts, is_detected, CONTRAST_EDGES_DB, "dB"),
            "confusion_matrix": {
                "classes": [*self.cache.classes, "background"],
                "counts": self.errors.compute_confusion_matrix(self.threshold).tolist(),
            },
        }

    def compute_image_table(self) -> dict[str, list[Any]]:
        """Return the columns of a table with one row per image, in descending order of error count."""
        matches = self.matches

        def count_by_image(instances: Instances, mask: np.ndarray) -> np.ndarray:
            return np.bincount(instances.images[mask], minlength=matches.image_count)

        objects = count_by_image(matches.ground_truth, matches.is_counted[0])
        true_positives, false_positives = (
            count_by_image(matches.detections, self.is_above_threshold & (matches.outcomes_50 == outcome))
            for outcome in (TRUE_POSITIVE, FALSE_POSITIVE)
        )
        columns = {
            "image": np.array(self.get_column("name"), object),
            "objects": objects,
            "true_positives": true_positives,
            "false_positives": false_positives,
            "false_negatives": objects - true_positives,
            **self.errors.count_image_errors(self.threshold),
        }
        order = np.argsort(true_positives - objects - false_positives, kind="stable")
        return {name: values[order].tolist() for name, values in columns.items()}

    def annotate_detections(self) -> list[Instances]:
        """Return `detections` with the string fields `outcome` and `error`, both at IoU 0.5."""
        input_order = np.argsort(self.matches.detections.input_indices)
        outcomes = np.array([OUTCOME_NAMES[outcome] for outcome in self.matches.outcomes_50.tolist()], object)
        ends = np.cumsum(list(map(len, self.detections)))
        return [
            detections.replace(outcome=outcomes[rows], error=self.errors.detection_errors[rows])
            for detections, rows in zip(self.detections, np.split(input_order, ends)[:-1], strict=True)
        ]
