"""The open-water classifier and the hull network, run with ONNX Runtime.

Both take (N, 2, S, S) chips of 10 m pixels, centred on a candidate, with rows roughly along the track. A value is
10·log10 of the power over the band's local mean sea power. The bands are the co- and the cross-polarised one, and
NaN marks a missing band, no-data or land. Larger chips are cropped to their centre.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sartrain.utils.onnx_sessions import create_session

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
CLASSIFIER_FILE, HULL_FILE = "open-water.onnx", "hull.onnx"
CLASSIFIER_CHIP_SIZE, HULL_CHIP_SIZE = 32, 48
MIN_PEAK_CONTRAST_DB = 7.0  # of the 3×3 mean power of the candidates that the classifier is trained on
LENGTH_QUANTILES = (0.5, 0.05, 0.95)
INPUT_RANGE_DB = (-10, 55)
MAX_FILTER_CONTRAST_DB = 35  # the 8-bit images that a filter is trained on saturate above it
BATCH_SIZE, MAX_SESSION_COUNT = 64, 16


class HullDimensions(NamedTuple):
    length_m: np.ndarray  # (N,) the median
    length_low_m: np.ndarray  # (N,) the ends of a 90% interval
    length_high_m: np.ndarray
    beam_m: np.ndarray
    axis_deg: np.ndarray  # (N,) from +x towards +y, in [0, 180)
    centre_offset: np.ndarray  # (N, 2) x and y in pixels from the chip's centre


def encode_chips(chips: np.ndarray, size: int) -> np.ndarray:
    """Return the (N, 4, size, size) network input: the scaled bands, then their validity masks."""
    if chips.ndim != 4 or chips.shape[1] != 2 or min(chips.shape[2:]) < size:
        raise ValueError(f"chips must have the shape (N, 2, S, S) with S >= {size}, not {chips.shape}")
    top, left = ((side - size) // 2 for side in chips.shape[2:])
    values = chips[:, :, top : top + size, left : left + size].astype(np.float32)
    is_valid = ~np.isnan(values)
    return np.concatenate([np.where(is_valid, values.clip(*INPUT_RANGE_DB) / 10, 0), is_valid], axis=1)


def encode_filter_chips(chips: np.ndarray) -> np.ndarray:
    """Return a false positive filter's input for (N, S, S) `chips` of one band. Other scenes may lack the second."""
    bands = [np.minimum(chips, MAX_FILTER_CONTRAST_DB), np.full_like(chips, np.nan)]
    return encode_chips(np.stack(bands, axis=1), CLASSIFIER_CHIP_SIZE)


@cache
def _read_graph(file_name: str) -> bytes:
    return (WEIGHTS_DIRECTORY / file_name).read_bytes()


@lru_cache(MAX_SESSION_COUNT)
def _load_session(graph: bytes) -> Any:
    return create_session(graph, {}, thread_count=1)


def _run_network(graph: bytes, inputs: np.ndarray) -> np.ndarray:
    batches = np.split(inputs, range(BATCH_SIZE, len(inputs), BATCH_SIZE))
    return np.concatenate([_load_session(graph).run(None, {"chips": batch})[0] for batch in batches])


def compute_ship_logits(chips: np.ndarray) -> np.ndarray:
    """Return the (N,) log odds that each chip's central peak is a ship, in a sea with one ship per 50 km²."""
    inputs = encode_chips(chips, CLASSIFIER_CHIP_SIZE)
    return _run_network(_read_graph(CLASSIFIER_FILE), inputs)[:, 0] if len(inputs) else np.zeros(0, np.float32)


def compute_rejection_logits(graphs: Sequence[bytes], chips: np.ndarray) -> np.ndarray:
    """Return the (N,) highest log odds, of any filter in `graphs`, that each chip shows a kind of false positive."""
    inputs = encode_filter_chips(chips[:, 0])
    return np.max([_run_network(graph, inputs)[:, 0] for graph in graphs], axis=0) if len(inputs) else np.zeros(0)


def estimate_hull_dimensions(chips: np.ndarray) -> HullDimensions:
    """Return the hull of the ship at each chip's centre, averaged over the chip's four reflections."""
    inputs = encode_chips(chips, HULL_CHIP_SIZE)
    outputs = np.zeros((len(inputs), 8), np.float32)
    for x, y in ((1, 1), (-1, 1), (1, -1), (-1, -1)) if len(inputs) else ():
        outputs += (
            _run_network(_read_graph(HULL_FILE), inputs[:, :, ::y, ::x]) * np.array([1, 1, 1, 1, 1, x * y, x, y]) / 4
        )
    length_m, length_low_m, length_high_m, beam_m = np.exp(outputs[:, :4]).T
    axis_deg = np.degrees(np.arctan2(outputs[:, 5], outputs[:, 4])) / 2 % 180
    return HullDimensions(length_m, length_low_m, length_high_m, beam_m, axis_deg, outputs[:, 6:])
