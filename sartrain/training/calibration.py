"""Platt scaling: mapping a detector's scores to the probability that a detection is a true positive."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from sartrain.evaluation.metrics import IGNORED, TRUE_POSITIVE, Matches
from sartrain.runs.record import RunRecord

SCORE_LIMIT = 1e-6  # keeps logits finite


def fit_calibration(matches: Sequence[Matches]) -> tuple[float, float]:
    """Return the slope and intercept of a logistic regression of true positives, at IoU 0.5, on the scores' logits."""
    scores = np.concatenate([each.detections.scores for each in matches]).clip(SCORE_LIMIT, 1 - SCORE_LIMIT)
    outcomes = np.concatenate([each.outcomes_50 for each in matches])
    is_counted = outcomes != IGNORED
    regression = LogisticRegression(alpha=1e-4).fit(
        logit(scores[is_counted, None]), outcomes[is_counted] == TRUE_POSITIVE
    )
    return round(regression.coef_.item(), 4), round(regression.intercept_.item(), 4)


def apply_calibration(record: RunRecord, calibration: tuple[float, float]) -> RunRecord:
    """Return the record of a finished, uncalibrated run with `calibration`, and its thresholds on the new scale."""
    assert record.outcome and record.fitted.score_calibration is None
    fitted = record.fitted.model_copy(update={"score_calibration": calibration})

    def convert_threshold(threshold: float | None) -> float | None:
        return None if threshold is None else float(f"{fitted.calibrate_score(threshold):.4g}")

    names = ("open_water_threshold", "shore_threshold")
    thresholds = {name: convert_threshold(getattr(record.settings, name)) for name in names}
    updates = {
        "settings": record.settings.model_copy(update=thresholds),
        "fitted": fitted,
        "outcome": record.outcome.model_copy(update={"threshold": convert_threshold(record.outcome.threshold)}),
    }
    return record.model_copy(update=updates)
