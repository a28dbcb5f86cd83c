"""Devices and their floating-point types."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sarprep import UserError
from sarprep.features.devices import select_device, supports_bf16
from sarprep.utils.terminal import OUT_OF_MEMORY_PATTERN
from sartrain.utils.distributed import get_world_size, init_process_group


def _has_fp16(device: torch.device) -> bool:
    """Return whether `device` has tensor cores, as a T4 or V100 has. The GTX 16 series lacks them."""
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device) >= (7, 0) and "GTX" not in torch.cuda.get_device_name(device)


def select_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the dtype of convolutions. `auto` is the fastest type that the hardware has."""
    if precision == "auto":
        if supports_bf16(device):
            return torch.bfloat16
        return torch.float16 if _has_fp16(device) else torch.float32
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    dtype = select_dtype(device, precision)
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)  # CUDA graphs need no cache


class _DepthwiseInFp32(TorchFunctionMode):
    """oneDNN has no fast bf16 gradients for most depthwise convolutions: some take 25 times as long as in fp32."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        is_depthwise = function is torch.conv2d and len(args) > 1 and args[0].shape[1] > args[1].shape[1] == 1
        if not is_depthwise:
            return function(*args, **kwargs or {})
        inputs, weight, *others = args
        with torch.autocast("cpu", enabled=False):
            return function(inputs.float(), weight.float(), *others, **kwargs or {}).to(inputs.dtype)


@contextmanager
def training_autocast(device: torch.device, precision: str) -> Iterator[None]:
    """As `autocast`, for a pass that is differentiated."""
    is_reduced_on_cpu = device.type == "cpu" and select_dtype(device, precision) != torch.float32
    with autocast(device, precision), _DepthwiseInFp32() if is_reduced_on_cpu else nullcontext():
        yield


def synchronize_device(device: torch.device) -> None:
    """Block until `device` has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def translate_memory_error(remedy: str) -> Iterator[None]:
    """Convert torch's out-of-memory errors to a `UserError` that ends with `remedy`."""
    try:
        yield
    except RuntimeError as error:  # only CUDA has an exception of its own for it
        if not OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        raise UserError(f"There is not enough memory. {remedy}") from None


@contextmanager
def use_training_device(name: str | None) -> Iterator[torch.device]:
    """Yield this process's device, and make it current. Under torchrun, also initialise the process group.

    Training seeds torch and enables cuDNN autotuning. Both are restored on exit.
    """
    with init_process_group(name) as device_name:
        device = select_device(device_name, allow_mps=True)
        previous_benchmark = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True  # the canvas never changes
        gpus = [device.index] if device.type != "cpu" else []
        try:
            with (
                torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
                torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            ):
                yield device
        finally:
            torch.backends.cudnn.benchmark = previous_benchmark


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else device.type.upper()
    return name if get_world_size() == 1 else f"{get_world_size()} × {name}"
