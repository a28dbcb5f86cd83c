"""The training loop: steps, validation, and checkpoints from which an interrupted run resumes exactly."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from pydantic import BaseModel

from sarprep import UserError
from sarprep.utils.terminal import track_progress
from sartrain.data.loader import PackedBatch, TrainLoader
from sartrain.runs.checkpoints import load_tensors, save_tensors
from sartrain.runs.record import Baseline, Outcome, RunRecord
from sartrain.runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, LAST_WEIGHTS_FILE
from sartrain.structures.batch import Batch
from sartrain.training.forecast import count_steps, estimate_validation_cost, format_duration
from sartrain.training.metric_logger import MetricLogger
from sartrain.training.schedule import PACE_CHECKS, Pacer, Schedule
from sartrain.training.step import TrainStep
from sartrain.training.validation import Validator
from sartrain.utils.devices import describe_hardware, synchronize_device
from sartrain.utils.distributed import gather_values, get_rank, get_world_size

LOG_STEPS = 50
AP_TOLERANCE = 0.005  # a fine-tuned run that loses more than this is reported as worse
ESTIMATE_STEPS, ESTIMATE_SECONDS = 3, 3  # the first steps are slow; the step time is measured after them
CHECKPOINT_SECONDS = 30  # the minimum interval; on a slow disk it grows, so that saving takes 2% of the time
logger = logging.getLogger(__name__)


class _Progress(BaseModel):
    step: int = 0
    seconds: float = 0
    best_ap: float = -1
    rows: list[dict[str, int | float]] = []


class Trainer:
    """Runs the steps of `record`. With a `deadline`, in monotonic time, it revises their number to end then.

    `graph` is the model's ONNX graph, if it is known, for faster validation.
    """

    def __init__(
        self,
        run_directory: Path,
        record: RunRecord,
        loader: TrainLoader,
        train_step: TrainStep,
        deadline: float | None = None,
        graph: bytes | None = None,
    ) -> None:
        self.run_directory, self.loader, self.train_step = run_directory, loader, train_step
        self.device, self.steps_per_epoch = train_step.device, loader.sampler.steps_per_epoch
        self._set_record(record)
        self.progress = _Progress()
        if (run_directory / CHECKPOINT_FILE).exists():
            state, metadata = load_tensors(run_directory / CHECKPOINT_FILE)
            train_step.load_state(state)
            self.progress = _Progress(**metadata)
        self._validation_cost = estimate_validation_cost(loader.data, self.settings, record.fitted)
        self.validator = Validator(train_step.averaged, loader.data, self.settings, record.fitted, graph)
        self.pacer = None
        if deadline and self.settings.minutes:
            self.pacer = Pacer(deadline, 60 * self.settings.minutes, self._validation_cost)
        self.metric_logger: MetricLogger | None = None
        self._unlogged_values: list[torch.Tensor] = []  # the values of the steps since the last log row
        self._next_checkpoint = 0.0

    def _set_record(self, record: RunRecord) -> None:
        self.record, self.settings = record, record.settings
        self.schedule = Schedule(
            self.settings, record.revisions or [(0, count_steps(self.settings, self.steps_per_epoch))]
        )
        # Validations are at the ends of epochs, if the run has any.
        has_epochs = self.schedule.revisions[0][1] >= self.steps_per_epoch
        self.validated_steps = self.schedule.list_validation_steps(self.steps_per_epoch if has_epochs else LOG_STEPS)

    def _count_pending_validations(self) -> int:
        return sum(step > self.progress.step for step in self.validated_steps)

    def _revise_schedule(self, pacer: Pacer) -> bool:
        """Return whether the number of steps has changed. `run.json` records it first, for a resume to follow."""
        step, planned = self.progress.step, self.schedule.step_count
        remaining = pacer.forecast_steps(time.monotonic(), planned - step, self._count_pending_validations())
        if (steps := step + gather_values(remaining)[0]) == planned:
            return False
        settings = self.settings.model_copy(update={"steps": steps, "epochs": math.ceil(steps / self.steps_per_epoch)})
        revisions = [*self.schedule.revisions, (step, steps)]
        self._set_record(self.record.model_copy(update={"settings": settings, "revisions": revisions}))
        if get_rank() == 0:
            self.record.save(self.run_directory)
        return True

    def _log_row(self, values: dict[str, Any]) -> None:
        row = {"step": self.progress.step, "epoch": self.progress.step / self.steps_per_epoch}
        self.progress.rows.append(row | {name: value for name, value in values.items() if value is not None})
        if self.metric_logger:
            self.metric_logger.write_row(self.progress.rows[-1])

    def _log_losses(self, names: list[str]) -> None:
        means = dict(zip(names, torch.stack(self._unlogged_values).mean(dim=0).tolist(), strict=True))
        self._unlogged_values.clear()
        if not all(map(math.isfinite, means.values())):
            raise UserError(
                f"The loss of {self.run_directory} became non-finite by step {self.progress.step}, so training "
                f"stopped. Train again with a --learning-rate below {self.settings.learning_rate:g}, "
                "or --precision fp32."
            )
        norm = means.pop("gradient_norm")
        rate = self.schedule.get_learning_rate(self.progress.step - 1)
        losses = {f"loss/{name}": value for name, value in means.items()}
        self._log_row({"loss": sum(means.values()), **losses, "gradient_norm": norm, "learning_rate": rate})

    def _validate(self) -> None:
        model, epoch = self.train_step.averaged, math.ceil(self.progress.step / self.steps_per_epoch)
        if get_world_size() > 1:  # each process has its own batch norm statistics
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)
        baseline = self.record.baseline
        threshold, metrics, selection_ap = self.validator.validate(baseline.threshold if baseline else None)
        self._log_row({f"val/{name}": value for name, value in metrics.items()})
        if selection_ap >= self.progress.best_ap:  # without validation objects, the latest weights are the best
            self.progress.best_ap = selection_ap
            if get_rank() == 0:
                metadata = {"epoch": epoch, "threshold": threshold, "validation": metrics}
                save_tensors(self.run_directory / BEST_WEIGHTS_FILE, model.state_dict(), metadata)
        if get_rank() == 0 and metrics["ap"] is not None:
            others = "".join(f"; {name[:-3]} AP {ap or 0:.1%}" for name, ap in metrics.items() if name.endswith("/ap"))
            summary = f"validation AP {metrics['ap']:.1%}, AP50 {metrics['ap50']:.1%}{others}"
            logger.info(f"epoch {epoch}/{self.settings.epochs}: {summary}")

    def _log_estimated_duration(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches`, and forecast the run's duration from the first few."""
        yield from itertools.islice(batches, ESTIMATE_STEPS)
        synchronize_device(self.device)
        start_time = time.monotonic()
        for count, batch in enumerate(batches, 1):
            yield batch
            if self.progress.step < self.schedule.step_count and time.monotonic() - start_time > ESTIMATE_SECONDS:
                synchronize_device(self.device)
                steps = self.schedule.step_count - self.progress.step
                steps_and_validations = steps + self._count_pending_validations() * self._validation_cost
                seconds = steps_and_validations * (time.monotonic() - start_time) / count
                logger.info(f"This will take about {format_duration(seconds)}. To set the duration, pass --minutes.")
                break
        yield from batches

    def take_step(self, batch: Batch | PackedBatch) -> list[str]:
        """Take the next step, and return the names of its values."""
        step, schedule = self.progress.step, self.schedule
        torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, step, get_rank()]).generate_state(1)[0]))
        values = self.train_step(batch, schedule.get_learning_rate(step), schedule.get_average_weight(step))
        self._unlogged_values.append(torch.stack(list(values.values())))
        self.progress.step += 1
        return list(values)

    def _save_checkpoint(self) -> None:
        now = time.monotonic()
        if get_rank() == 0 and self.progress.step < self.schedule.step_count and now > self._next_checkpoint:
            save_tensors(self.run_directory / CHECKPOINT_FILE, self.train_step.get_state(), self.progress.model_dump())
            self._next_checkpoint = now + max(CHECKPOINT_SECONDS, 50 * (time.monotonic() - now))

    def _follow_schedule(self, advance: Callable[[float], None], start_time: float) -> None:
        """Train until the last step, or until the schedule is revised: batches sampled ahead are then stale."""
        state, schedule = self.progress, self.schedule
        steps = ((step, schedule.get_progress(step)) for step in range(state.step, schedule.step_count))
        check_interval = math.ceil(schedule.step_count / PACE_CHECKS)
        timed_step, timed_since = state.step, time.monotonic()
        with closing(self.loader.iterate_batches(steps)) as batches:
            for batch in self._log_estimated_duration(batches) if get_rank() == 0 and not self.pacer else batches:
                names = self.take_step(batch)
                advance(100 * (schedule.get_progress(state.step) - schedule.get_progress(state.step - 1)))
                if state.step % self.steps_per_epoch % LOG_STEPS == 0 or state.step in self.validated_steps:
                    self._log_losses(names)
                    if state.step in self.validated_steps:
                        validation_start = time.monotonic()
                        self._validate()
                        timed_since += (validation_seconds := time.monotonic() - validation_start)
                        if self.pacer:
                            self.pacer.record_validation(validation_seconds)
                    state.seconds = time.monotonic() - start_time
                    self._save_checkpoint()
                if self.pacer and state.step - timed_step == check_interval and state.step < schedule.step_count:
                    synchronize_device(self.device)
                    self.pacer.record_steps(check_interval, time.monotonic() - timed_since)
                    if not self.pacer.has_timed_validation and schedule.get_progress(state.step) > 0.5:
                        self.pacer.record_validation(self.validator.estimate_seconds())
                    timed_step, timed_since = state.step, time.monotonic()
                    if self._revise_schedule(self.pacer):
                        return

    def _train(self) -> None:
        start_time = time.monotonic() - self.progress.seconds
        with track_progress("training", 100, is_visible=get_rank() == 0) as advance:
            advance(100 * self.schedule.get_progress(self.progress.step))
            while self.progress.step < self.schedule.step_count:
                self._follow_schedule(advance, start_time)

    def _report_baseline(self, baseline: Baseline, outcome: Outcome) -> None:
        init, ap = self.settings.init, self.progress.best_ap
        if baseline.ap and ap < baseline.ap - AP_TOLERANCE:
            logger.warning(
                f"{self.run_directory} is worse than its start: validation AP is {ap:.1%}, and {baseline.ap:.1%} with "
                f"the weights of {init}. Keep using {init}, or train with more labels or a lower --learning-rate."
            )
        elif baseline.ap is not None:
            logger.info(f"Validation AP is {ap:.1%}, and was {baseline.ap:.1%} with the weights of {init}.")
        else:
            logger.info(f"The cache has no validation objects, so the result is not compared with {init}.")
        if outcome.threshold is not None and outcome.threshold == baseline.threshold:
            logger.info(f"The threshold stays {outcome.threshold:.3f}: validation supports no better one.")

    def run(self) -> None:
        with ExitStack() as stack:
            if get_rank() == 0:
                self.metric_logger = stack.enter_context(closing(MetricLogger(self.run_directory, self.progress.rows)))
            self._train()
        if get_rank() == 0:
            save_tensors(self.run_directory / LAST_WEIGHTS_FILE, self.train_step.averaged.state_dict())
            outcome = Outcome(
                **load_tensors(self.run_directory / BEST_WEIGHTS_FILE)[1],
                seconds=round(self.progress.seconds, 1),
                parameters=sum(parameter.numel() for parameter in self.train_step.model.parameters()),
                hardware=describe_hardware(self.device),
            )
            if outcome.threshold is None:
                logger.warning(
                    f"{self.run_directory} found no object on validation, so it has no score threshold. "
                    "Train for longer."
                )
            if self.record.baseline:
                self._report_baseline(self.record.baseline, outcome)
            self.record.model_copy(update={"outcome": outcome}).save(self.run_directory)
            (self.run_directory / CHECKPOINT_FILE).unlink(missing_ok=True)
