"""Runs with a time limit."""

import itertools
import logging
import math
from types import SimpleNamespace

import pytest

import sartrain
from sarprep import UserError
from sartrain.runs import onnx_export
from sartrain.training import auto_tuner, fitting, forecast, trainer, validation
from sartrain.training.step import TrainStep
from tests.sartrain.support import MINIMAL_SETTINGS, fit_until_step, hash_weights_and_logs

SETTINGS = MINIMAL_SETTINGS | {"refiner_width": 0, "optimizer": "adamw", "batch_size": 1}


@pytest.fixture
def clock(monkeypatch, caplog):
    """A fake clock that only steps advance: by `step_seconds`, times `slowdown` after 100 s."""
    clock, take_step = SimpleNamespace(now=0.0, step_seconds=4.0, slowdown=1), TrainStep.__call__

    def take_timed_step(*arguments):
        clock.now += clock.step_seconds * (clock.slowdown if clock.now > 100 else 1)
        return take_step(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", take_timed_step)
    for module in (fitting, auto_tuner, trainer, validation):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(onnx_export, "MIN_TRAINING_SECONDS", math.inf)
    caplog.set_level(logging.INFO, "sartrain")
    return clock


@pytest.mark.parametrize("slowdown", [0.6, 1.5])
def test_minutes_hold_when_the_step_time_changes_and_resuming_is_exact(slowdown, small_cache, clock):
    clock.slowdown = slowdown
    complete = sartrain.fit(small_cache, "complete", minutes=4, **SETTINGS)
    assert clock.now == pytest.approx(240, rel=0.04) and complete.log()[-1]["step"] == complete.settings.steps
    (_, planned_steps), *_, (last_revised_step, _) = complete.record.revisions
    assert (complete.settings.steps < planned_steps) == (slowdown > 1)
    rates = [row["learning_rate"] for row in complete.log() if "loss" in row]
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.03 * complete.settings.learning_rate

    clock.now = 0
    fit_until_step(last_revised_step, small_cache, "interrupted", minutes=4, **SETTINGS)
    clock.step_seconds = 17  # another machine
    resumed = sartrain.fit(out="interrupted", resume=True, minutes=4)
    assert hash_weights_and_logs(resumed) == hash_weights_and_logs(complete)


def test_minutes_at_a_constant_step_time_equal_their_steps(small_cache, clock, monkeypatch, caplog):
    monkeypatch.setattr(forecast, "PREDICTION_COST", 0)  # as on the fake clock
    run = sartrain.fit(small_cache, minutes=2, validations=1, **SETTINGS)
    assert 112 <= clock.now <= 120 and "will take about 2 minutes" in caplog.text
    expected = sartrain.fit(small_cache, steps=run.settings.steps, validations=1, **SETTINGS)
    assert hash_weights_and_logs(run) == hash_weights_and_logs(expected)
    with pytest.raises(UserError, match="leaves no time"):
        sartrain.fit(small_cache, minutes=0.3, **SETTINGS)
    with pytest.raises(UserError, match="epochs and minutes"):
        sartrain.fit(small_cache, minutes=1, epochs=2)


def test_fit_logs_its_estimated_duration(small_cache, monkeypatch, caplog):
    ticks = itertools.count(step=10)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    caplog.set_level(logging.INFO, "sartrain")
    fit_until_step(6, small_cache, steps=904, validations=1, **SETTINGS)
    assert "will take about 5.0 hours" in caplog.text  # 900 steps of two ticks
