"""Speed-ups of the training step. One that does not reproduce the eager step's results falls back to the next."""

import gc
import importlib.util
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sartrain.config.settings import Settings
from sartrain.data.loader import PackedBatch
from sartrain.structures.batch import Batch
from sartrain.training.cuda_graphs import CudaGraphFunction
from sartrain.training.step import TrainStep
from sartrain.utils.distributed import get_world_size

COMPILE_PIXELS, COMPILE_MINUTES = 4e10, 10  # compiling takes about a minute and saves about a quarter of each step
# Other kernels round differently, and in 16 bits that changes which anchors and regions are chosen.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.05, 0.5
Backward = Callable[..., dict[str, Tensor]]
logger = logging.getLogger(__name__)


def can_compile() -> bool:
    """For a GPU, torch.compile needs Triton, and Triton a C compiler."""
    compilers = os.environ.get("CC", "cc"), "gcc", "clang"
    return importlib.util.find_spec("triton") is not None and any(map(shutil.which, compilers))


def list_speedups(settings: Settings, step_count: int, device: torch.device, fixed_shapes: bool) -> list[str]:
    """Return the speed-ups that a run may use, the fastest first."""
    graphs = ["graphs"] if device.type == "cuda" and fixed_shapes and settings.speedup != "none" else []
    is_long = step_count * settings.batch_size * settings.crop**2 > COMPILE_PIXELS * get_world_size()
    if settings.minutes:  # the step count depends on the speed-up
        is_long = settings.minutes >= COMPILE_MINUTES
    if settings.speedup == "compile" or (settings.speedup == "auto" and graphs and is_long and can_compile()):
        return ["compile", *graphs]
    return graphs


def _create_backward(name: str, train_step: TrainStep) -> Backward:
    backward: Backward = train_step.backward
    if name == "compile":
        backward = partial(backward, dense=torch.compile(train_step.model, dynamic=False))
    return (
        CudaGraphFunction(backward) if train_step.device.type == "cuda" and train_step.model.fixed_shapes else backward
    )


def _compute_gradients(
    backward: Backward, train_step: TrainStep, batches: Sequence[Batch | PackedBatch]
) -> tuple[float, Tensor]:
    """Return the last batch's loss and gradients. A graph is captured on the first, so stale inputs are detected."""
    for batch in batches:
        torch.manual_seed(0)
        losses = backward(batch)
    return float(sum(losses.values())), train_step.gradients.to("cpu", copy=True)


def _describe_mismatch(expected: tuple[float, Tensor], actual: tuple[float, Tensor]) -> str | None:
    if not abs(actual[0] - expected[0]) <= LOSS_TOLERANCE * abs(expected[0]):
        return f"its loss is {actual[0]:.4g}, and the eager step's {expected[0]:.4g}"
    is_comparable = expected[1].isfinite().all()  # in fp16 the first gradients may overflow, and are then skipped
    if is_comparable and not (actual[1] - expected[1]).norm() <= GRADIENT_TOLERANCE * expected[1].norm():
        return "its gradients differ from the eager step's"
    return None


def apply_speedup(train_step: TrainStep, names: Sequence[str], batches: Sequence[Batch | PackedBatch]) -> str:
    """Install the first of `names` that matches the eager step in `train_step`. Return its name, or "none".

    Args:
        train_step: Its weights and batch-norm statistics are preserved.
        names: From `list_speedups`.
        batches: Two different batches.
    """
    with train_step.preserve_state():
        expected = _compute_gradients(train_step.backward, train_step, batches[-1:])
        for name in names:
            try:
                train_step.fast_backward = _create_backward(name, train_step)
                failure = _describe_mismatch(
                    expected, _compute_gradients(train_step.fast_backward, train_step, batches)
                )
                if failure is None and isinstance(train_step.fast_backward, CudaGraphFunction):
                    train_step.fast_update = CudaGraphFunction(train_step.update)
                    train_step.fast_update()  # captured now, because its warm-up takes steps that must be undone
            except Exception as error:  # compilers and CUDA share no base class
                failure = str(error).strip().partition("\n")[0] or type(error).__name__
            if failure is None:
                return name
            # The exception's traceback holds the failed step's memory until the `except` block ends.
            train_step.fast_backward = train_step.fast_update = None
            gc.collect()
            torch.cuda.empty_cache()
            logger.warning(f"Training without the speed-up {name!r}: {failure}")
    return "none"
