"""Running a detector over images of any size. Validation, `eval` and `predict` all use it."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sarprep.geometry.windows import Window
from sartrain.inference.backend import Backend
from sartrain.inference.tile_merge import merge_tiles
from sartrain.inference.tiling import ImageSource, SourceOpener, Tile, Tiler
from sartrain.structures.instances import Instances
from sartrain.utils.prefetch import iterate_in_background, prefetch_results

MAX_PENDING_TILES = 512
PREFETCHED_BATCHES = 8
SOURCES_PER_LOADER = 4


@dataclass
class _ImageState:
    index: int
    windows: list[Window]
    detections: dict[Window, Instances] = field(default_factory=dict)


@dataclass
class _WindowState:
    """Collects the detections of a window's tiles, which may be in different batches."""

    image: _ImageState
    source: ImageSource
    window: Window
    pixels: np.ndarray | None  # None for a skipped window
    tile_count: int
    parts: dict[int, Instances] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.Lock)

    def add_detections(self, tile_index: int, detections: Instances) -> Instances | None:
        """Return the window's filtered detections in image pixels if this tile was its last, and otherwise None."""
        with self.lock:
            self.parts[tile_index] = detections
            if len(self.parts) < self.tile_count:
                return None
        if self.tile_count > 1:
            detections = Instances.concatenate([self.parts[index] for index in range(self.tile_count)])
            detections = detections[np.argsort(-detections.scores, kind="stable")]
        if self.pixels is not None:
            detections = self.source.filter_detections(self.window, self.pixels, detections)
        return detections.transform((self.window.left, self.window.top))


class _TileTask(NamedTuple):
    state: _WindowState
    tile_index: int
    tile: Tile | None  # None for a window without tiles

    @property
    def ends_tiled_image(self) -> bool:
        windows = self.state.image.windows
        return len(windows) > 1 and self.state.window == windows[-1] and self.tile_index + 1 >= self.state.tile_count


_Batch = list[_TileTask]
_WindowResult = tuple[_ImageState, Window, Instances]


class Engine:
    """A backend with its tiler. Images are read on other threads while the backend runs."""

    def __init__(self, backend: Backend, tiler: Tiler) -> None:
        self.backend, self.tiler = backend, tiler
        self._no_detections = Instances.create_empty(tiler.settings.is_oriented)

    def _create_tasks(self, index: int, source: ImageSource) -> Iterator[_TileTask]:
        image = _ImageState(index, source.list_windows(self.tiler))
        if not image.windows:  # one skipped window, so that the image still has a result
            image.windows = [Window(0, 0, source.height, source.width)]
            yield _TileTask(_WindowState(image, source, image.windows[0], None, 0), 0, None)
            return
        for window in image.windows:
            pixels = source.read_window(window)
            if pixels is not None and not pixels.any():  # all no-data
                pixels = None
            tiles = [] if pixels is None else self.tiler.create_tiles(source, window, pixels)
            state = _WindowState(image, source, window, pixels, len(tiles))
            yield from [_TileTask(state, *item) for item in enumerate(tiles)] or [_TileTask(state, 0, None)]

    def _load_tasks(self, index: int, open_source: SourceOpener) -> list[_TileTask]:
        with open_source() as source:
            return list(self._create_tasks(index, source))

    def _iterate_tasks(self, sources: Iterable[ImageSource | SourceOpener]) -> Generator[_TileTask, None, None]:
        """Yield the tasks of every window, in the order of `sources`."""
        thread_count = self.backend.count_loader_threads()
        with ThreadPoolExecutor(thread_count) as pool:
            indexed_sources: Iterator[tuple[int, Any]] = enumerate(sources)
            for is_opener, group in itertools.groupby(indexed_sources, lambda item: callable(item[1])):
                if is_opener:
                    loaders = (partial(self._load_tasks, *item) for item in group)
                    with closing(prefetch_results(loaders, pool, SOURCES_PER_LOADER * thread_count)) as loaded:
                        yield from itertools.chain.from_iterable(loaded)
                else:
                    for index, source in group:
                        yield from self._create_tasks(index, source)

    def _iterate_batches(self, sources: Iterable[ImageSource | SourceOpener]) -> Generator[_Batch, None, None]:
        """Group tiles by canvas. A canvas depends on its tile alone, so a result does not depend on its batch."""
        pending: dict[tuple[int, int], _Batch] = defaultdict(list)
        with closing(self._iterate_tasks(sources)) as tasks:
            for task in tasks:
                if task.tile is None:
                    yield [task]
                else:
                    canvas_shape = self.backend.get_canvas_shape(task.tile)
                    pending[canvas_shape].append(task)
                    if len(pending[canvas_shape]) >= self.backend.get_batch_size(canvas_shape):
                        yield pending.pop(canvas_shape)
                    elif sum(map(len, pending.values())) > MAX_PENDING_TILES:
                        yield pending.pop(max(pending, key=lambda shape: len(pending[shape])))
                if task.ends_tiled_image:  # a large image's result must not wait for the next image's tiles
                    while pending:
                        yield pending.popitem()[1]
        yield from pending.values()

    def _run_batch(self, batch: _Batch, min_score: float, use_all_threads: bool) -> list[_WindowResult]:
        outputs = [self._no_detections]
        if tiles := [task.tile for task in batch if task.tile]:
            pairs = zip(tiles, self.backend.detect(tiles, min_score, use_all_threads), strict=True)
            outputs = [tile.map_to_window(detections.apply_oriented_nms()) for tile, detections in pairs]
        results = []
        for (state, tile_index, _), output in zip(batch, outputs, strict=True):
            if (detections := state.add_detections(tile_index, output)) is not None:
                results.append((state.image, state.window, detections))
        return results

    def _run_batches(self, batches: Iterator[_Batch], min_score: float) -> Generator[list[_WindowResult], None, None]:
        first_batches = list(itertools.islice(batches, 2))
        if len(first_batches) < 2:
            yield from (self._run_batch(batch, min_score, True) for batch in first_batches)
            return
        calls = (partial(self._run_batch, batch, min_score, False) for batch in itertools.chain(first_batches, batches))
        with self.backend.start_workers() as (pool, worker_count):
            depth = worker_count * (2 if self.backend.batch_pixels else PREFETCHED_BATCHES)
            yield from prefetch_results(calls, pool, depth)

    def stream(
        self,
        sources: Iterable[ImageSource | SourceOpener],
        min_score: float,
        advance: Callable[[float], None] = lambda _: None,
    ) -> Generator[tuple[int, Instances], None, None]:
        """Yield each source's index and its detections by descending score, in the order of completion.

        Args:
            sources: An `ImageSource` is read fully before the next item is taken. Consecutive openers run concurrently.
            min_score: The lowest score that the backend returns.
            advance: Is called with the fraction of an image that each completed window represents.
        """
        batches = iterate_in_background(self._iterate_batches(sources), PREFETCHED_BATCHES)
        with closing(batches), closing(self._run_batches(batches, min_score)) as results:
            for image, window, detections in itertools.chain.from_iterable(results):
                image.detections[window] = detections
                advance(1 / len(image.windows))
                if len(image.detections) == len(image.windows):
                    yield image.index, merge_tiles(image.windows, [image.detections[key] for key in image.windows])

    def detect(
        self,
        sources: Iterable[ImageSource | SourceOpener],
        min_score: float,
        advance: Callable[[float], None] = lambda _: None,
    ) -> list[Instances]:
        """Return the detections of `stream`, in the order of `sources`."""
        detections = dict(self.stream(sources, min_score, advance))
        return [detections[index] for index in range(len(detections))]
