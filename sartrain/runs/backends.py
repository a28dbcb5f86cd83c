"""Backend selection: ONNX Runtime where a run supports it and it is faster, and otherwise torch."""

import ctypes
import os
import sys
from contextlib import suppress

from sartrain.inference.backend import Backend
from sartrain.runs.run import Run

GPU_DRIVERS = ("libcuda.so.1", "nvcuda.dll")


def _may_have_gpu() -> bool:
    """Test for a GPU driver without importing torch, which takes longer than most predictions."""
    if sys.platform == "darwin" or os.path.exists("/dev/kfd"):  # Apple's, and AMD's
        return True
    for name in GPU_DRIVERS:
        with suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False


def create_backend(run: Run, device: str | None) -> Backend:
    """Return the fastest backend for `run` on `device`, which defaults to the best available one."""
    if device in (None, "auto") and not _may_have_gpu():
        device = "cpu"
    if device == "cpu" and run.onnx_backend:
        return run.onnx_backend
    from sarprep.features.devices import select_device
    from sartrain.inference.torch_backend import TorchBackend

    torch_device = select_device(device, allow_mps=True)
    if torch_device.type == "cpu" and run.onnx_backend:
        return run.onnx_backend
    return TorchBackend(run.get_detector(torch_device), run.settings, torch_device)
