"""The learning rate and weight averaging at each step, and revising a run's length to meet its deadline."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from sartrain.config.settings import Settings

WARMUP_FRACTION, MAX_WARMUP_STEPS = 0.05, 500
FINAL_RATE = 0.01
PACE_CHECKS = 50  # in a run of a set time
PACE_WINDOW = 3  # checks over which the step time is averaged
TOLERANCE = 0.015  # of a run's time: a smaller forecast error leaves its length as it is
Revision = tuple[int, int]  # from this step on, the run has this many steps


class Schedule:
    """A run's progress is linear in the step between revisions, so a revision changes no earlier step."""

    def __init__(self, settings: Settings, revisions: Sequence[Revision]) -> None:
        """The first of `revisions` is at step 0."""
        self.settings, self.revisions = settings, list(revisions)
        self.step_count = revisions[-1][1]
        self._progress = [0.0]
        for first_step, _ in revisions[1:]:
            self._progress.append(self._interpolate_progress(first_step, len(self._progress) - 1))

    def _interpolate_progress(self, step: int, index: int) -> float:
        (first_step, step_count), start = self.revisions[index], self._progress[index]
        return start + (1 - start) * (step - first_step) / (step_count - first_step)

    def _find_revision(self, step: int) -> int:
        return bisect_right(self.revisions, step, key=lambda revision: revision[0]) - 1

    def get_progress(self, step: int) -> float:
        return self._interpolate_progress(step, self._find_revision(step))

    def get_learning_rate(self, step: int) -> float:
        """A linear warm-up into a cosine."""
        warmup = min((step + 1) / min(WARMUP_FRACTION * self.revisions[0][1], MAX_WARMUP_STEPS), 1)
        cosine = (1 + math.cos(math.pi * self.get_progress(step))) / 2
        return self.settings.learning_rate * warmup * (FINAL_RATE + (1 - FINAL_RATE) * cosine)

    def get_average_weight(self, step: int) -> float:
        """Return the weight of this step's parameters in their exponential moving average."""
        window = min(self.settings.averaging * self.revisions[self._find_revision(step)][1], step / 5)
        return 1 / max(window, 1)

    def list_validation_steps(self, unit: int) -> set[int]:
        """Return the step counts after which to validate: evenly spread multiples of `unit`, and the last."""
        count, steps = self.settings.validations, {self.step_count}
        ends = [first_step for first_step, _ in self.revisions[1:]] + [self.step_count]
        for (first_step, step_count), end in zip(self.revisions, ends, strict=True):
            planned = (math.ceil(step_count / unit * number / count) * unit for number in range(1, count))
            steps |= {step for step in planned if first_step < step <= end}
        return steps


class Pacer:
    """Forecasts how many steps fit before `deadline`, from the time that the latest ones took."""

    def __init__(self, deadline: float, total_seconds: float, validation_cost: float) -> None:
        """`validation_cost` is the time of one validation in steps. It is replaced once one has been timed."""
        self.deadline, self.total_seconds, self.validation_cost = deadline, total_seconds, validation_cost
        self.has_timed_validation = False
        self._intervals: deque[tuple[int, float]] = deque(maxlen=PACE_WINDOW)

    @property
    def step_seconds(self) -> float:
        return max(sum(seconds for _, seconds in self._intervals) / sum(steps for steps, _ in self._intervals), 1e-9)

    def record_steps(self, step_count: int, seconds: float) -> None:
        self._intervals.append((step_count, seconds))

    def record_validation(self, seconds: float) -> None:
        if self._intervals:
            self.validation_cost, self.has_timed_validation = seconds / self.step_seconds, True

    def forecast_steps(self, now: float, planned_steps: int, validation_count: int) -> int:
        """Return the number of steps still to take: `planned_steps`, unless those would miss the deadline."""
        if len(self._intervals) < PACE_WINDOW:  # one slow step must not end a short run
            return planned_steps
        available_steps = (self.deadline - now) / self.step_seconds - validation_count * self.validation_cost
        if abs(available_steps - planned_steps) * self.step_seconds <= TOLERANCE * self.total_seconds:
            return planned_steps
        return max(int(available_steps), 1)
