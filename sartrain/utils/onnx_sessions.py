"""ONNX Runtime sessions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

LOG_SEVERITY_FATAL = 4  # errors are raised, so they need no log


def create_session(graph: bytes, weights: Mapping[str, np.ndarray], thread_count: int) -> Any:
    """Return an `InferenceSession` on the CPU. `weights` is the model's state, for a graph that lacks it."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, LOG_SEVERITY_FATAL
    options.enable_mem_pattern = False  # input shapes seldom repeat
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    floats = {f"model.{name}": array for name, array in weights.items() if array.dtype.kind == "f"}
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in floats.values()]
    if floats:
        options.add_external_initializers(list(floats), values)
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
