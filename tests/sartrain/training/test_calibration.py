from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

import sartrain
from sartrain.evaluation.cache_detections import detect_images
from sartrain.evaluation.metrics import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from sartrain.inference.engine import Engine
from sartrain.inference.tiling import Tiler
from sartrain.inference.torch_backend import TorchBackend
from sartrain.training.calibration import apply_calibration, fit_calibration


def test_fit_calibration_recovers_the_generating_parameters():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.02, 0.98, 20_000)
    outcomes = np.where(rng.random(len(scores)) < expit(2 * logit(scores) + 1), TRUE_POSITIVE, FALSE_POSITIVE)
    outcomes[::3] = IGNORED
    matches = SimpleNamespace(detections=SimpleNamespace(scores=scores), outcomes_50=outcomes)
    assert fit_calibration([matches]) == pytest.approx((2, 1), abs=0.1)


def test_calibration_does_not_change_which_detections_are_evaluated(trained_run, demo_cache):
    uncalibrated, indices = trained_run.fitted, demo_cache.get_split_indices("val")

    def count_detections(fitted):
        model = trained_run.load_model()
        model.score_calibration = fitted.score_calibration
        backend = TorchBackend(model.eval(), trained_run.settings, torch.device("cpu"))
        engine = Engine(backend, Tiler(trained_run.settings, fitted))
        return [len(detections) for detections in detect_images(engine, demo_cache, indices)]

    expected = count_detections(uncalibrated)
    assert sum(expected) > 0
    assert count_detections(uncalibrated.model_copy(update={"score_calibration": (3, -2)})) == expected


def test_calibrated_run_reports_the_same_detections_with_mapped_scores(trained_run, demo_cache):
    calibrated = sartrain.open_run(trained_run.folder)
    record = apply_calibration(calibrated.record, (2, 1))
    calibrated.fitted, calibrated.outcome = record.fitted, record.outcome
    image = max(demo_cache, key=lambda sample: len(sample.boxes)).image
    (expected,), (actual,) = (sartrain.predict(run, image) for run in (trained_run, calibrated))
    assert len(expected.boxes) > 0 and actual.boxes == pytest.approx(expected.boxes, abs=0.01)
    assert actual.scores == pytest.approx(expit(2 * logit(expected.scores) + 1), abs=1e-3)
