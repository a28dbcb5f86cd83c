"""COCO metrics. Detections are matched once, so any subset or bootstrap sample of the images is cheap to evaluate."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sarprep.geometry.oriented import measure_rectangles
from sartrain.structures.instances import Instances

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_50, IOU_75 = 0, 5  # indices into IOU_THRESHOLDS
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MAX_DETECTIONS = 100  # per image and class; applies to AP only
MIN_ASPECT_RATIO = 2  # of the objects that count towards the axis error
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


class Overlaps(NamedTuple):
    """A sparse IoU matrix between detections and the objects of the same image, sorted by detection and object."""

    detections: np.ndarray
    objects: np.ndarray
    ious: np.ndarray

    def select(self, mask: np.ndarray) -> "Overlaps":
        return Overlaps(*(column[mask] for column in self))

    def find_best_objects(self, detection_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each detection's highest IoU and the index of that object, or 0 and -1 if it overlaps none."""
        order = np.lexsort((-self.ious, self.detections))
        best = self.select(order[np.diff(self.detections[order], prepend=-1) > 0])
        ious, objects = np.zeros(detection_count), np.full(detection_count, -1)
        ious[best.detections], objects[best.detections] = best.ious, best.objects
        return ious, objects


def interpolate_precisions(outcomes: np.ndarray, weights: np.ndarray | float, object_count: float) -> np.ndarray:
    """Return the (IoU thresholds, recall thresholds) precision envelope of one class.

    Args:
        outcomes: (IoU thresholds, detections), in descending order of score.
        weights: The weight of each detection.
        object_count: The weighted number of objects, which must be positive.
    """
    true_positives = ((outcomes == TRUE_POSITIVE) * weights).cumsum(axis=1)
    precisions = true_positives / np.maximum(((outcomes != IGNORED) * weights).cumsum(axis=1), 1e-12)
    envelopes = np.maximum.accumulate(np.pad(precisions, ((0, 0), (0, 1)))[:, ::-1], axis=1)[:, ::-1]
    indices = [np.searchsorted(recalls, RECALL_THRESHOLDS) for recalls in true_positives / object_count]
    return np.take_along_axis(envelopes, np.array(indices), axis=1)


def compute_mean(values: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    return None if np.isnan(values).all() else float(np.nanmean(values))


def compute_operating_point(true_positives: int, detection_count: int, object_count: int) -> dict[str, float | None]:
    """Return precision, recall and F1, with None for a metric that is undefined."""
    return {
        "precision": true_positives / max(detection_count, 1) if detection_count or object_count else None,
        "recall": true_positives / object_count if object_count else None,
        "f1": 2 * true_positives / (detection_count + object_count) if object_count else None,
    }


def compute_percentile(values: np.ndarray, percent: float) -> float | None:
    return float(np.percentile(values, percent)) if len(values) else None


@dataclass
class Matches:
    """The detections of all images in descending order of score, and the outcome of each."""

    image_count: int
    class_count: int
    ground_truth: Instances  # with `images`, `areas`, `ignored` and `crowd`
    # With `images`; `ranks`, within the image and class; and `input_indices`, into the concatenated input.
    detections: Instances
    overlaps: Overlaps  # across classes
    is_counted: np.ndarray  # (area ranges, objects)
    outcomes: np.ndarray  # (area ranges, IoU thresholds, detections)
    matched_objects: np.ndarray  # for each detection, the object matched at IoU 0.5, or -1

    @property
    def outcomes_50(self) -> np.ndarray:
        """The outcome of each detection at IoU 0.5, over all areas."""
        return self.outcomes[0, IOU_50]

    @cached_property
    def _rows_by_class(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.detections.labels == label) for label in range(self.class_count)]

    @cached_property
    def is_crowded(self) -> bool:
        """Whether an image has more than `MAX_DETECTIONS` objects of one class."""
        objects = self.ground_truth[self.is_counted[0]]
        groups = objects.images.astype(np.int64) * self.class_count + objects.labels
        return bool(np.unique(groups, return_counts=True)[1].max(initial=0) > MAX_DETECTIONS)

    def compute_precisions(
        self, area_range: str = "all", weights: np.ndarray | None = None, capped: bool = True
    ) -> np.ndarray:
        """Return (classes, IoU thresholds, recall thresholds) precisions, with NaN for a class without objects.

        Args:
            area_range: A key of `AREA_RANGES`.
            weights: The weight of each image.
            capped: Count only the best `MAX_DETECTIONS` per image and class, as COCO does.
        """
        weights = np.ones(self.image_count) if weights is None else weights.astype(float)
        range_index = list(AREA_RANGES).index(area_range)
        object_weights = weights[self.ground_truth.images] * self.is_counted[range_index]
        object_counts = np.bincount(self.ground_truth.labels, object_weights, self.class_count)
        precisions = np.full((self.class_count, len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS)), np.nan)
        for label in np.flatnonzero(object_counts):
            rows = self._rows_by_class[label]
            if capped:
                rows = rows[self.detections.ranks[rows] < MAX_DETECTIONS]
            precisions[label] = interpolate_precisions(
                self.outcomes[range_index][:, rows], weights[self.detections.images[rows]], object_counts[label]
            )
        return precisions

    def compute_ap(self, area_range: str = "all", weights: np.ndarray | None = None) -> float | None:
        return compute_mean(self.compute_precisions(area_range, weights))

    def find_detected_objects(self, is_included: np.ndarray) -> np.ndarray:
        """Return whether each object has a true positive among the detections that `is_included` selects."""
        is_detected = np.zeros(len(self.ground_truth), bool)
        is_detected[self.matched_objects[is_included & (self.outcomes_50 == TRUE_POSITIVE)]] = True
        return is_detected

    def find_best_threshold(self) -> float | None:
        """Return the score threshold with the best F1, midway between two scores, or None without a true positive.

        F1 is averaged over the classes, so that no threshold gives up a rare class whose scores are low.
        """
        if not (self.outcomes_50 == TRUE_POSITIVE).any():
            return None
        object_counts = np.bincount(self.ground_truth.labels, self.is_counted[0], self.class_count)
        gains = np.zeros(len(self.detections))  # in the sum of the classes' F1, by each further detection
        for label in np.flatnonzero(object_counts):
            outcomes = self.outcomes_50[rows := self._rows_by_class[label]]
            class_f1 = (
                2 * (outcomes == TRUE_POSITIVE).cumsum() / ((outcomes != IGNORED).cumsum() + object_counts[label])
            )
            gains[rows] = np.diff(class_f1, prepend=0)
        f1 = gains.cumsum()
        scores = np.append(self.detections.scores, 0)
        is_separable = scores[:-1] > scores[1:]  # no threshold lies between equal scores
        last_index = int(np.argmax(np.where(is_separable, f1, 0)))
        return float(scores[last_index : last_index + 2].mean())

    def compute_metrics(self, threshold: float) -> dict[str, float | None]:
        """Return COCO's APs, and precision, recall and F1 at IoU 0.5 and the score `threshold`."""
        precisions, outcomes = self.compute_precisions(), self.outcomes_50[self.detections.scores >= threshold]
        metrics = {
            "ap": compute_mean(precisions),
            "ap50": compute_mean(precisions[:, IOU_50]),
            "ap75": compute_mean(precisions[:, IOU_75]),
            **{f"ap_{area_range}": self.compute_ap(area_range) for area_range in list(AREA_RANGES)[1:]},
            **compute_operating_point(
                int((outcomes == TRUE_POSITIVE).sum()), int((outcomes != IGNORED).sum()), int(self.is_counted[0].sum())
            ),
        }
        if self.is_crowded:
            uncapped = self.compute_precisions(capped=False)
            metrics |= {"ap_uncapped": compute_mean(uncapped), "ap50_uncapped": compute_mean(uncapped[:, IOU_50])}
        return metrics

    def compute_shape_errors(self, threshold: float) -> dict[str, float | None]:
        """Return the length and axis errors of the oriented boxes of true positives that score at least `threshold`.

        Call this on matches of upright boxes: matching by oriented IoU would exclude the largest errors.
        """
        assert self.detections.corners is not None and self.ground_truth.corners is not None
        is_selected = (self.outcomes_50 == TRUE_POSITIVE) & (self.detections.scores >= threshold)
        length, _, axis = measure_rectangles(self.detections.corners[is_selected])
        true_corners = self.ground_truth.corners[self.matched_objects[is_selected]]
        true_length, true_beam, true_axis = measure_rectangles(true_corners)
        length_errors = np.abs(length / true_length - 1)[~np.isnan(true_length)]
        axis_errors = np.abs((axis - true_axis + 90) % 180 - 90)[true_length >= MIN_ASPECT_RATIO * true_beam]
        return {
            "length_error": compute_percentile(length_errors, 50),
            "length_error_p90": compute_percentile(length_errors, 90),
            "axis_error_deg": compute_percentile(axis_errors, 50),
            "axis_error_p90_deg": compute_percentile(axis_errors, 90),
        }
