"""Error analysis at IoU 0.5, with the definitions of TIDE (Bolya et al., ECCV 2020)."""

import numpy as np

from sartrain.evaluation.matching import BACKGROUND_IOU
from sartrain.evaluation.metrics import (
    FALSE_POSITIVE,
    IGNORED,
    IOU_50,
    IOU_THRESHOLDS,
    MAX_DETECTIONS,
    TRUE_POSITIVE,
    Matches,
    compute_mean,
    interpolate_precisions,
)

MISSED, BACKGROUND, LOCALIZATION = "missed", "background", "localization"
DUPLICATE, CLASSIFICATION, CLASSIFICATION_AND_LOCALIZATION = (
    "duplicate",
    "classification",
    "classification_and_localization",
)
ERROR_TYPES = (MISSED, BACKGROUND, LOCALIZATION, DUPLICATE, CLASSIFICATION, CLASSIFICATION_AND_LOCALIZATION)
FOREGROUND_IOU = IOU_THRESHOLDS[IOU_50]


class ErrorAnalysis:
    """The type of every error in `matches`.

    Attributes:
        error_types: The types that are reported. A single class has no `classification_and_localization`.
        detection_errors: Each detection's error type, or "" unless it is a false positive.
        target_objects: The object that a localization or classification error aims at, and otherwise -1.
    """

    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        self.error_types = ERROR_TYPES if matches.class_count > 1 else ERROR_TYPES[:-1]
        detections, overlaps = matches.detections, matches.overlaps
        overlaps = overlaps.select(matches.is_counted[0, overlaps.objects])
        is_same_class = detections.labels[overlaps.detections] == matches.ground_truth.labels[overlaps.objects]
        same_class_ious, same_class_objects = overlaps.select(is_same_class).find_best_objects(len(detections))
        other_class_ious, other_class_objects = overlaps.select(~is_same_class).find_best_objects(len(detections))
        conditions = {  # the first that holds applies
            "": matches.outcomes_50 != FALSE_POSITIVE,
            LOCALIZATION: (same_class_ious >= BACKGROUND_IOU) & (same_class_ious <= FOREGROUND_IOU),
            CLASSIFICATION: other_class_ious >= FOREGROUND_IOU,
            DUPLICATE: same_class_ious >= FOREGROUND_IOU,
            BACKGROUND: other_class_ious <= BACKGROUND_IOU,
            CLASSIFICATION_AND_LOCALIZATION: np.ones(len(detections), bool),
        }
        self.detection_errors = np.array(list(conditions), object)[np.argmax(list(conditions.values()), axis=0)]
        self.target_objects = np.select(
            [self.detection_errors == LOCALIZATION, self.detection_errors == CLASSIFICATION],
            [same_class_objects, other_class_objects],
            -1,
        )

    def _find_correctable_detections(self, is_included: np.ndarray) -> np.ndarray:
        """Return the rows of the included errors that score highest on an object without a true positive."""
        rows = np.flatnonzero(is_included & (self.target_objects >= 0))
        rows = rows[~self.matches.find_detected_objects(is_included)[self.target_objects[rows]]]
        return rows[np.unique(self.target_objects[rows], return_index=True)[1]]

    def find_missed_objects(self, is_included: np.ndarray) -> np.ndarray:
        """Return whether each object lacks a true positive, a localization error and a classification error."""
        is_missed = self.matches.is_counted[0] & ~self.matches.find_detected_objects(is_included)
        is_missed[self.target_objects[is_included & (self.target_objects >= 0)]] = False
        return is_missed

    def count_image_errors(self, threshold: float) -> dict[str, np.ndarray]:
        """Return the number of errors of each type in each image, for detections that score at least `threshold`."""
        matches = self.matches
        is_included = matches.detections.scores >= threshold
        images = {
            error_type: matches.detections.images[is_included & (self.detection_errors == error_type)]
            for error_type in self.error_types
        }
        images[MISSED] = matches.ground_truth.images[self.find_missed_objects(is_included)]
        return {name: np.bincount(indices, minlength=matches.image_count) for name, indices in images.items()}

    def count_errors(self, threshold: float) -> dict[str, int]:
        return {error_type: int(counts.sum()) for error_type, counts in self.count_image_errors(threshold).items()}

    def _compute_ap50(self, outcomes: np.ndarray, labels: np.ndarray, is_counted: np.ndarray) -> float | None:
        object_labels, aps = self.matches.ground_truth.labels, []
        for label in np.unique(object_labels[self.matches.is_counted[0]]):
            class_outcomes = outcomes[(labels == label) & (outcomes != IGNORED)]
            if object_count := (object_labels[is_counted] == label).sum():
                aps.append(interpolate_precisions(class_outcomes[None], 1, object_count).mean())
            elif len(class_outcomes):  # only false positives remain
                aps.append(0)
        return compute_mean(np.array(aps, float))

    def compute_ap_costs(self) -> dict[str, float | None]:
        """Return the gain in AP50 from correcting all errors of one type, at any score, and no others.

        Correcting removes a missed object or a false positive, except that the best localization or classification
        error on an undetected object becomes its true positive.
        """
        matches, labels, is_counted = self.matches, self.matches.detections.labels, self.matches.is_counted[0]
        is_included = (matches.detections.ranks < MAX_DETECTIONS) | matches.is_crowded
        outcomes = np.where(is_included, matches.outcomes_50, IGNORED)
        baseline = self._compute_ap50(outcomes, labels, is_counted)
        corrected_aps = {
            MISSED: self._compute_ap50(outcomes, labels, is_counted & ~self.find_missed_objects(is_included))
        }
        correctable_rows = self._find_correctable_detections(is_included)
        for error_type in self.error_types[1:]:
            is_error = self.detection_errors == error_type
            rows = correctable_rows[is_error[correctable_rows]]
            corrected_outcomes, corrected_labels = np.where(is_error, IGNORED, outcomes), labels.copy()
            corrected_outcomes[rows] = TRUE_POSITIVE
            corrected_labels[rows] = matches.ground_truth.labels[self.target_objects[rows]]
            corrected_aps[error_type] = self._compute_ap50(corrected_outcomes, corrected_labels, is_counted)
        return {
            error_type: None if ap is None or baseline is None else max(ap - baseline, 0.0)
            for error_type, ap in corrected_aps.items()
        }

    def compute_confusion_matrix(self, threshold: float) -> np.ndarray:
        """Return counts by true class (rows) and predicted class (columns). The last of each is the background."""
        matches, background = self.matches, self.matches.class_count
        labels, object_labels = matches.detections.labels, matches.ground_truth.labels
        is_included = (matches.detections.scores >= threshold) & (matches.outcomes_50 != IGNORED)
        objects = np.where(is_included, matches.matched_objects, -1)
        is_undetected = matches.is_counted[0] & ~matches.find_detected_objects(is_included)
        misclassified_rows = np.flatnonzero(is_included & (self.detection_errors == CLASSIFICATION))
        targets, first_indices = np.unique(self.target_objects[misclassified_rows], return_index=True)
        objects[misclassified_rows[first_indices]] = np.where(is_undetected[targets], targets, -1)
        is_undetected[targets] = False
        counts = np.zeros((background + 1, background + 1), int)
        np.add.at(counts, (np.append(object_labels, background)[objects[is_included]], labels[is_included]), 1)
        np.add.at(counts, (object_labels[is_undetected], background), 1)
        return counts
