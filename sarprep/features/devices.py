"""Selection of a torch device, and its capabilities."""

import logging
from functools import cache

import torch

from sarprep.utils.errors import UserError

logger = logging.getLogger(__name__)


def _get_device_error(name: str) -> str | None:
    """Return why the device `name` is unusable, or None. Only a kernel launch shows that torch was built for a GPU."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return str(error).splitlines()[0]
    return None


@cache
def _find_default_device(allow_mps: bool) -> str:
    is_available = {"cuda": torch.cuda.is_available(), "mps": allow_mps and torch.backends.mps.is_available()}
    for name in filter(is_available.get, is_available):
        if (error := _get_device_error(name)) is None:
            return name
        logger.warning("Not using %s: this build of torch cannot run on it (%s). See pytorch.org.", name, error)
    return "cpu"


def select_device(name: str | None, allow_mps: bool = False) -> torch.device:
    """Return the device `name`, or the fastest usable one.

    Args:
        name: Such as "cpu" or "cuda:1". None and "auto" select automatically.
        allow_mps: Whether Apple's GPU may be selected. It is not thread-safe, and a build uses many threads.
    """
    if name is None or name == "auto":
        name = _find_default_device(allow_mps)
    elif error := _get_device_error(name):
        raise UserError(f"The device {name!r} cannot be used ({error}). Try --device cpu.")
    return torch.empty(0, device=name).device


def supports_bf16(device: torch.device) -> bool:
    """Return True if `device` has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
