"""A fixed grid of windows, so that an object meets the same cells and network strides in whichever contains it."""

import itertools
import math

import numpy as np

from sarprep.geometry.windows import Window
from sartrain.inference.tiling import Tiler

ALIGNMENT = 32  # the network's coarsest stride, and a multiple of both cell sizes
MIN_HALO = 64  # pixels of context around a window's core: the reach of the clutter statistics


def _split_axis(length: int, stride: int, halo: int) -> list[tuple[int, int, float, float]]:
    """Return the start and stop of each window along one axis, and those of its core."""
    spans = itertools.pairwise([-math.inf, *range(stride, length - halo, stride), math.inf])
    return [(int(max(start - halo, 0)), int(min(stop + halo, length)), start, stop) for start, stop in spans]


def compute_window_cores(height: int, width: int, tiler: Tiler) -> dict[Window, np.ndarray]:
    """Return each window with the x0 y0 x1 y1 of its core, in its own pixels. The cores partition the plane."""
    halo = max(math.ceil(tiler.overlap / 2 / ALIGNMENT) * ALIGNMENT, MIN_HALO)
    stride = max((tiler.tile_size - tiler.overlap) // ALIGNMENT * ALIGNMENT, 2 * halo)
    if tiler.is_single_window(height, width):
        stride = max(height, width)
    spans = itertools.product(_split_axis(height, stride, halo), _split_axis(width, stride, halo))
    return {
        Window(top, left, bottom - top, right - left): np.array([x0 - left, y0 - top, x1 - left, y1 - top])
        for (top, bottom, y0, y1), (left, right, x0, x1) in spans
    }
