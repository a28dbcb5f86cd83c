"""Trial steps before a run, which are undone: they set the micro-batch count, the speed-up and the step count."""

import gc
import itertools
import logging
import math
import time
from contextlib import closing

import torch

from sarprep import UserError
from sarprep.utils.terminal import is_main_process
from sartrain.data.loader import TrainLoader
from sartrain.training.forecast import estimate_validation_cost
from sartrain.training.speedups import apply_speedup, list_speedups
from sartrain.training.step import TrainStep
from sartrain.utils.devices import synchronize_device
from sartrain.utils.distributed import gather_values

STEP_MEMORY_FRACTION = 0.7  # of a GPU; the update, validation and batches with more boxes need the rest
WARM_STEPS = 3
TIMED_FRACTION, MAX_TIMED_SECONDS = 0.01, 3
VALIDATION_FRACTION = 0.05  # of a run's minutes, at most
logger = logging.getLogger(__name__)


class AutoTuner:
    """Chooses the machine-dependent settings. `settings` holds the result."""

    def __init__(self, loader: TrainLoader, train_step: TrainStep) -> None:
        self.loader, self.train_step, self.settings = loader, train_step, loader.settings
        self.device = train_step.device

    def _fits_in_memory(self) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        available = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        allowed = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
        try:
            self.train_step.backward(self.loader.load_batch(0))
            torch.cuda.reset_peak_memory_stats()  # cuDNN's search for kernels takes whatever is free
            self.train_step.backward(self.loader.load_batch(1))
        except torch.OutOfMemoryError:
            return False
        return torch.cuda.max_memory_allocated() < STEP_MEMORY_FRACTION * min(available, allowed)

    def fit_batch_to_memory(self) -> None:
        """Split each batch into the fewest equal micro-batches that fit in the GPU's memory."""
        row_count = len(self.loader.rows)
        with self.train_step.preserve_state():
            for count in (count for count in range(1, row_count + 1) if row_count % count == 0):
                self.train_step.micro_batches = count
                if count == row_count or all(gather_values(self._fits_in_memory())):
                    break
        self.settings = self.settings.model_copy(update={"micro_batches": count})
        if count > 1 and is_main_process():
            logger.info(f"{row_count} canvases exceed this GPU's memory, so gradients accumulate over {count} steps.")

    def choose_speedup(self, step_count: int) -> None:
        if names := list_speedups(self.settings, step_count, self.device, self.train_step.model.fixed_shapes):
            apply_speedup(self.train_step, names, [self.loader.load_batch(step) for step in (0, 1)])

    def _measure_step_seconds(self, seconds: float) -> float:
        def time_steps(count: int) -> float:
            start_time = time.monotonic()
            for batch in itertools.islice(batches, count):
                self.train_step(batch, 0)
            synchronize_device(self.device)
            return max(gather_values(time.monotonic() - start_time)) / count

        steps = zip(itertools.count(), itertools.repeat(0))
        with closing(self.loader.iterate_batches(steps)) as batches, self.train_step.preserve_state():
            return time_steps(max(math.ceil(seconds / time_steps(WARM_STEPS)), WARM_STEPS))

    def fit_steps_to_time(self, deadline: float, keep_validations: bool) -> None:
        """Plan the number of steps, so that the last validation ends at the monotonic time `deadline`."""
        minutes = self.settings.minutes or 0
        step_seconds = self._measure_step_seconds(min(TIMED_FRACTION * 60 * minutes, MAX_TIMED_SECONDS))
        sampler = self.loader.sampler
        validation_seconds = step_seconds * estimate_validation_cost(sampler.data, self.settings, sampler.fitted)
        validations = self.settings.validations
        if not keep_validations:
            max_count = int(VALIDATION_FRACTION * 60 * minutes / max(validation_seconds, 1e-3))
            validations = max(min(validations, max_count), 1)
        training_seconds = min(gather_values(deadline - time.monotonic())) - validations * validation_seconds
        if (steps := int(training_seconds / step_seconds)) < 1:
            raise UserError(
                f"--minutes {minutes:g} leaves no time to train: starting and validating take "
                f"{minutes - training_seconds / 60:.2g} minutes here. Pass a larger value."
            )
        self.settings = self.settings.model_copy(update={"steps": steps, "validations": validations})
