"""Tensors in a safetensors file, with metadata and a checksum. Reading them as arrays does not import torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sarprep import UserError
from sarprep.utils.files import write_atomically
from sarprep.utils.hashing import hash_bytes, hash_values

if TYPE_CHECKING:
    import numpy as np
    import torch


def compute_checksum(arrays: Mapping[str, "np.ndarray"]) -> str:
    return hash_values({name: hash_bytes(array.reshape(-1)) for name, array in arrays.items()})


def save_tensors(path: Path, tensors: Mapping[str, "torch.Tensor"], metadata: dict[str, Any] | None = None) -> None:
    from safetensors.numpy import save

    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    header = json.dumps({"checksum": compute_checksum(arrays), **(metadata or {})})
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(arrays, {"sartrain": header}))


def load_arrays(path: Path) -> tuple[dict[str, "np.ndarray"], dict[str, Any]]:
    """Return a checkpoint's arrays and metadata. They are copies, so the file can be replaced, on Windows too."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
            metadata = json.loads(file.metadata()["sartrain"])
        if metadata.pop("checksum") == compute_checksum(arrays):
            return arrays, metadata
    except (SafetensorError, OSError, ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is missing or damaged. Restore it from a copy, or train again.")


def convert_to_tensors(arrays: Mapping[str, "np.ndarray"]) -> dict[str, "torch.Tensor"]:
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def load_tensors(path: Path) -> tuple[dict[str, "torch.Tensor"], dict[str, Any]]:
    arrays, metadata = load_arrays(path)
    return convert_to_tensors(arrays), metadata
