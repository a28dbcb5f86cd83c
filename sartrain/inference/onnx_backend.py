"""The ONNX Runtime backend. On a CPU it starts in a twentieth of torch's time, and runs faster."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from sartrain.inference.backend import MAX_CPU_WORKERS, Backend, count_threads
from sartrain.inference.tiling import Tile
from sartrain.structures.instances import Instances
from sartrain.utils.onnx_sessions import create_session


class OnnxBackend(Backend):
    """Runs a graph from `sartrain.onnx.tracing.build_run_graph`, with the weights that it names."""

    device = "cpu"

    def __init__(self, graph: bytes, weights: Mapping[str, np.ndarray]) -> None:
        self.graph, self.weights = graph, weights
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    @property
    def description(self) -> str:
        return f"{count_threads()} CPU threads, ONNX Runtime, float32"

    def _get_session(self, thread_count: int) -> Any:
        with self._lock:
            if thread_count not in self._sessions:
                self._sessions[thread_count] = create_session(self.graph, self.weights, thread_count)
            return self._sessions[thread_count]

    def _detect_tile(self, tile: Tile, min_score: float, thread_count: int) -> Instances:
        inputs = {
            "image": np.ascontiguousarray(tile.planes[0] if len(tile.planes) == 1 else tile.planes),
            "min_score": np.array(min_score, np.float32),
            "least_scores": np.zeros((1, 1), np.float32) if tile.min_scores is None else tile.min_scores,
        }
        detections = Instances(*self._get_session(thread_count).run(None, inputs))
        return detections[(detections.scores >= min_score) & (detections.scores > 0)]

    def detect(self, tiles: Sequence[Tile], min_score: float, use_all_threads: bool = True) -> list[Instances]:
        thread_count = count_threads() if use_all_threads else max(count_threads() // MAX_CPU_WORKERS, 1)
        return [self._detect_tile(tile, min_score, thread_count) for tile in tiles]

    @contextmanager
    def start_workers(self) -> Iterator[tuple[ThreadPoolExecutor, int]]:
        worker_count = min(count_threads(), MAX_CPU_WORKERS)
        with ThreadPoolExecutor(worker_count) as pool:
            yield pool, worker_count
