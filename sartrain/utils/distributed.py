"""Communication between the processes that torchrun starts. A single process does not import torch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

Value = TypeVar("Value")
MAIN_PROCESS_TIMEOUT = timedelta(days=30)  # torchrun itself stops every process if one exits


def _get_distributed() -> Any:
    """Return `torch.distributed` if a process group is initialised, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_initialized() else None


def get_rank() -> int:
    return dist.get_rank() if (dist := _get_distributed()) else 0


def get_world_size() -> int:
    return dist.get_world_size() if (dist := _get_distributed()) else 1


def get_local_rows(batch_size: int) -> range:
    """Return this process's canvases of each batch."""
    return range(get_rank(), batch_size, get_world_size())


def gather_values(value: Value) -> list[Value]:
    """Return every process's value, in every process."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    _get_distributed().all_gather_object(values, value)
    return values


def run_on_main_process(function: Callable[[], None]) -> None:
    """Call `function` on rank 0 while the other processes wait, beyond the timeout of the default group."""
    dist = _get_distributed()
    group = dist.new_group(backend="gloo", timeout=MAIN_PROCESS_TIMEOUT) if dist else None
    if get_rank() == 0:
        function()
    if dist:
        dist.barrier(group)


@contextmanager
def init_process_group(device_name: str | None) -> Iterator[str | None]:
    """Under torchrun, initialise the process group. Yield the name of this process's device."""
    process_count = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if process_count == 1:
        yield device_name
        return
    import torch
    import torch.distributed as dist

    from sarprep.features.devices import select_device

    device = select_device(device_name, allow_mps=True)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if dist.is_initialized():
        yield str(device)
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == str(process_count) and os.path.exists("/sys/class/net/lo"):
        for library in ("GLOO", "NCCL"):  # one machine has no need to listen on its network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield str(device)
    finally:
        dist.destroy_process_group()
