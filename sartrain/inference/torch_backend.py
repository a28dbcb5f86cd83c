"""The torch backend, for any device."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sartrain.config.settings import Settings, compute_canvas_side
from sartrain.inference.backend import MAX_CPU_WORKERS, Backend
from sartrain.inference.tiling import Tile
from sartrain.models.detector import Detector
from sartrain.models.inputs import build_inputs
from sartrain.structures.instances import Instances
from sartrain.utils.devices import autocast, describe_hardware, select_dtype, translate_memory_error
from sartrain.utils.shapes import round_up_to_power_of_two

GPU_BATCH_PIXELS = 32 * 800 * 800
GPU_BYTES_PER_PIXEL = 1500  # enough for the largest detector
GPU_WORKERS = 2  # one stages and unpacks its batch while the other's is on the GPU
BUCKET_MULTIPLE = 128  # batched canvases are rounded up to it, so that tiles of different sizes share batches


def resize_planes(planes: Tensor, size: Sequence[Any]) -> Tensor:
    """Resize (B, C, h, w) planes to the height and width `size`."""
    return functional.interpolate(planes, list(size), mode="bilinear")


@cache
def _get_gpu_pool(device: torch.device) -> ThreadPoolExecutor:
    """Return the device's worker threads. They are reused, because torch caches cuDNN's plans in each thread."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return ThreadPoolExecutor(GPU_WORKERS, initializer=torch.cuda.set_device, initargs=(index,))


def _download_detections(detections: Instances, count: int) -> list[Instances]:
    """Copy the first `count` images' detections to the host in one transfer."""
    columns = [values.reshape(*values.shape[:2], -1).float() for values in detections.get_fields().values()]
    results = []
    for padded in torch.cat(columns, dim=2)[:count].cpu().numpy():
        rows = padded[padded[:, 4] > 0]
        corners = None if detections.corners is None else rows[:, 6:].reshape(-1, 4, 2)
        results.append(Instances(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64), corners))
    return results


class TorchBackend(Backend):
    """Runs `model`, which is from `optimize_for_inference` and on `device`."""

    def __init__(self, model: Detector, settings: Settings, device: torch.device) -> None:
        self.model, self.settings, self.torch_device = model, settings, device
        self.device = str(device)
        if device.type == "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info(device)
            allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device.index))
            batch_bytes = min(free_bytes, allowed_bytes) // GPU_WORKERS
            self.batch_pixels = min(GPU_BATCH_PIXELS, batch_bytes // GPU_BYTES_PER_PIXEL)

    @property
    def description(self) -> str:
        dtype_name = str(select_dtype(self.torch_device, self.settings.precision)).removeprefix("torch.")
        return f"{describe_hardware(self.torch_device)}, torch, {dtype_name}"

    def _round_to_bucket(self, side: int) -> int:
        """The canvas of the run's typical image is a bucket of its own, so that such images get no padding."""
        bucket = math.ceil(side / BUCKET_MULTIPLE) * BUCKET_MULTIPLE
        typical_side = compute_canvas_side(self.settings.image_size)
        return typical_side if side <= typical_side < bucket else bucket

    def get_canvas_shape(self, tile: Tile) -> tuple[int, int]:
        height, width = super().get_canvas_shape(tile)
        if self.batch_pixels:
            if tile.regions:  # most regions are nearly square, so square buckets waste little and are few
                height = width = max(height, width)
            height, width = self._round_to_bucket(height), self._round_to_bucket(width)
        return max(height, self.model.min_canvas_side), max(width, self.model.min_canvas_side)

    def _upload_canvases(self, tiles: Sequence[Tile]) -> Tensor:
        """Return (B, C, H, W) float canvases from one transfer. Zeros pad B to a power of two, for cuDNN."""
        canvas_shape, is_zoomed = self.get_canvas_shape(tiles[0]), any(tile.zoom != 1 for tile in tiles)
        batch_shape = round_up_to_power_of_two(len(tiles)), len(tiles[0].planes)
        sides = np.max([tile.planes.shape[1:] for tile in tiles], axis=0).tolist() if is_zoomed else canvas_shape
        staged = torch.empty(*batch_shape, *sides, dtype=torch.uint8, pin_memory=self.torch_device.type == "cuda")
        (staged_array := staged.numpy()).fill(0)
        for slot, tile in zip(staged_array, tiles, strict=False):
            slot[:, : tile.planes.shape[1], : tile.planes.shape[2]] = tile.planes
        uploaded = staged.to(self.torch_device, non_blocking=self.torch_device.type == "cuda").float()
        if not is_zoomed:
            return uploaded
        canvases, start = uploaded.new_zeros(*batch_shape, *canvas_shape), 0
        for ((_, height, width), zoomed_shape), equal_tiles in groupby(
            tiles, lambda tile: (tile.planes.shape, tile.zoomed_shape)
        ):
            rows = slice(start, start := start + len(list(equal_tiles)))
            canvases[rows, :, : zoomed_shape[0], : zoomed_shape[1]] = resize_planes(
                uploaded[rows, :, :height, :width], zoomed_shape
            )
        return canvases

    def detect(self, tiles: Sequence[Tile], min_score: float, use_all_threads: bool = True) -> list[Instances]:
        with torch.inference_mode(), translate_memory_error("Give a smaller --tile-size, or another --device."):
            canvases = self._upload_canvases(tiles)
            features = [tile.features if tile.planes.shape[1:] == canvases.shape[2:] else {} for tile in tiles]
            features += [{}] * (len(canvases) - len(tiles))
            inputs = build_inputs(canvases, self.settings.features, features, self.model.backbone.band_count)
            with autocast(self.torch_device, self.settings.precision):
                detections = self.model.detect(inputs, min_score)
            return _download_detections(detections, len(tiles))

    @contextmanager
    def _start_host_workers(self) -> Iterator[tuple[ThreadPoolExecutor, int]]:
        thread_count = torch.get_num_threads()
        worker_count = min(thread_count, MAX_CPU_WORKERS) if self.torch_device.type == "cpu" else 1

        def set_thread_count() -> None:
            torch.get_num_threads()  # a thread's first call of torch would undo the next line
            torch.set_num_threads(thread_count // worker_count)

        try:
            with ThreadPoolExecutor(worker_count, initializer=set_thread_count) as pool:
                yield pool, worker_count
        finally:
            torch.set_num_threads(thread_count)

    @contextmanager
    def _use_gpu_workers(self) -> Iterator[tuple[ThreadPoolExecutor, int]]:
        # cuDNN's kernel benchmarking pays only when one shape repeats, as in training.
        was_benchmarking = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = False
        try:
            yield _get_gpu_pool(self.torch_device), GPU_WORKERS
        finally:
            torch.backends.cudnn.benchmark = was_benchmarking

    def start_workers(self) -> AbstractContextManager[tuple[ThreadPoolExecutor, int]]:
        return self._use_gpu_workers() if self.torch_device.type == "cuda" else self._start_host_workers()
