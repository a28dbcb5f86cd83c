"""`sartrain profile`: a run's parameter count, FLOPs and throughput."""

import os
import time
from typing import Any

import numpy as np

from sarprep import Cache, UserError, open_cache
from sartrain.evaluation.cache_detections import read_input_image
from sartrain.inference.engine import Engine
from sartrain.inference.tiling import ArraySource, Tiler
from sartrain.runs.backends import create_backend
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run, open_run

FLOP_IMAGE_COUNT, TIMING_IMAGE_COUNT, WARM_UP_IMAGE_COUNT = 4, 32, 4
MIN_TIMING_SECONDS = 2


def _load_images(run: Run, cache: str | os.PathLike[str] | Cache | None) -> tuple[list[ArraySource], str]:
    """Return the images to measure on, and a description of them. sarnet's cost depends on their content."""
    try:
        opened_cache = open_cache(cache or run.record.cache)
    except UserError:
        if cache:
            raise
        side = round(run.fitted.typical_side)
        sea = (
            np.random.default_rng(0)
            .rayleigh(25, (len(run.fitted.bands) or 1, side, side))
            .clip(1, 255)
            .astype(np.uint8)
        )
        return [ArraySource(sea)] * TIMING_IMAGE_COUNT, f"simulated empty sea of {side}×{side} pixels (no --cache)"
    split = next(split for split in ("test", "val", "train") if len(opened_cache.get_split_indices(split)))
    indices = opened_cache.get_split_indices(split)
    indices = indices[:: max(len(indices) // TIMING_IMAGE_COUNT, 1)][:TIMING_IMAGE_COUNT]
    images = [read_input_image(run, opened_cache, index) for index in indices]
    return images, f"{len(images)} {split} images of {opened_cache.url}"


def _count_flops(run: Run, images: list[ArraySource]) -> float:
    """Return the mean FLOPs of a dense search, over a sample of `images`."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from sartrain.inference.torch_backend import TorchBackend

    settings = run.settings.model_copy(update={"precision": "fp32"})
    backend = TorchBackend(run.load_model().requires_grad_(False), settings, torch.device("cpu"))
    tiler, sample = Tiler(settings, run.fitted, dense=True), images[:: max(len(images) // FLOP_IMAGE_COUNT, 1)]
    with FlopCounterMode(display=False) as counter:  # it counts only this thread, so `Engine` cannot be used
        for image in sample:
            for window in image.list_windows(tiler):
                for tile in tiler.create_tiles(image, window, image.read_window(window)):
                    backend.detect([tile], run.threshold)
    return counter.get_total_flops() / len(sample)


def _measure_throughput(engine: Engine, images: list[ArraySource], threshold: float) -> float:
    """Return images per second."""
    engine.detect(images[:WARM_UP_IMAGE_COUNT], threshold)
    start_time, image_count = time.monotonic(), 0
    while not image_count or time.monotonic() - start_time < MIN_TIMING_SECONDS:
        image_count += len(engine.detect(images, threshold))
    return image_count / (time.monotonic() - start_time)


def profile(
    run: str | os.PathLike[str] | Run,
    cache: str | os.PathLike[str] | Cache | None = None,
    *,
    device: str | None = None,
    plugin: PluginArgument = None,
) -> dict[str, Any]:
    """Measure a run's size and speed.

    Args:
        run: A run directory, "ships" or the result of `open_run`.
        cache: The source of the images. The default is the cache that the run was trained on.
        device: Such as "cpu" or "cuda:1". The default is the fastest that works.
        plugin: The file or class that the run was trained with, or a list of them.

    Returns:
        `parameters`; `flops` of convolutions and matrix products per densely searched image, two per multiply-add;
        `images_per_second` as `predict` runs, from pixels in memory; and the `hardware` and images of the measurement.
    """
    run = open_run(run, plugin)
    images, description = _load_images(run, cache)
    engine = Engine(create_backend(run, device), Tiler(run.settings, run.fitted))
    return {
        "run": run.name,
        "parameters": run.outcome.parameters,
        "images_per_second": _measure_throughput(engine, images, run.threshold),
        "flops": _count_flops(run, images),
        "hardware": engine.backend.description,
        "measured_on": description,
    }
