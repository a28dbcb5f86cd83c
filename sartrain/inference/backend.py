"""The interface between the engine and a runtime that executes a detector."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from sartrain.config.settings import compute_canvas_side
from sartrain.inference.tiling import Tile
from sartrain.structures.instances import Instances

MAX_CPU_WORKERS = 8  # more would contend for the GIL; further cores go to each worker's convolutions
MAX_BATCH_SIZE = 64
MAX_LOADER_THREADS = 6  # more would contend for the GIL


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_threads() -> int:
    """Return the thread count that torch would use, without importing it."""
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(requested), 1)
    return count_cores()


class Backend(ABC):
    device: str  # in torch's notation, such as "cpu" or "cuda:0"
    batch_pixels = 0  # the maximum canvas pixel count of a batch; with 0, each batch has one tile

    @property
    @abstractmethod
    def description(self) -> str:
        """The hardware, the runtime and the number format."""

    def get_canvas_shape(self, tile: Tile) -> tuple[int, int]:
        height, width = tile.zoomed_shape
        return compute_canvas_side(height), compute_canvas_side(width)

    def get_batch_size(self, canvas_shape: tuple[int, int]) -> int:
        """Return the tile count of a full batch of `canvas_shape`: a power of two."""
        return 2 ** int(math.log2(min(max(self.batch_pixels / math.prod(canvas_shape), 1), MAX_BATCH_SIZE)))

    def count_loader_threads(self) -> int:
        """Return the number of threads that decode and tile small images. On a CPU, the model needs most cores."""
        thread_count = count_threads() // 4 if self.device == "cpu" else count_cores() // 2
        return min(max(thread_count, 1), MAX_LOADER_THREADS)

    @abstractmethod
    def detect(self, tiles: Sequence[Tile], min_score: float, use_all_threads: bool = True) -> list[Instances]:
        """Return the detections on each tile's canvas. A call from `start_workers` must not `use_all_threads`."""

    @abstractmethod
    def start_workers(self) -> AbstractContextManager[tuple[ThreadPoolExecutor, int]]:
        """Provide a pool of threads that each run one batch, and its size. Small models scale badly within a batch."""
