"""A run's detections on the images of a cache. They are stored in the run, so that `compare` needs no model."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from sarprep import Cache
from sarprep.utils.files import write_atomically
from sarprep.utils.hashing import hash_values
from sarprep.utils.terminal import track_progress
from sartrain.config.settings import Fitted, get_prior_rule
from sartrain.inference.engine import Engine
from sartrain.inference.stored_layers import read_prior, read_stored_features
from sartrain.inference.tiling import ArraySource, Tiler
from sartrain.runs.backends import create_backend
from sartrain.runs.run import SCORES_DIRECTORY, Run
from sartrain.structures.instances import Instances
from sartrain.utils.distributed import gather_values, get_rank, get_world_size, init_process_group

MIN_SCORE = 0.02  # before calibration, which must not change AP


def compute_min_score(fitted: Fitted, threshold: float | None = None) -> float:
    """Return the score from which a run's detections count: that of `MIN_SCORE`, or `threshold` if it is lower."""
    return min(fitted.calibrate_score(MIN_SCORE), 1 if threshold is None else threshold)


def read_input_image(run: Run, cache: Cache, index: int) -> ArraySource:
    """Return the bands of the image `index` that `run` takes, or its grey image."""
    return ArraySource(
        cache.read_bands(index, run.fitted.bands) if run.fitted.bands else cache.read_layer("image", index)
    )


def detect_images(
    engine: Engine, cache: Cache, indices: np.ndarray, title: str | None = None, min_score: float | None = None
) -> list[Instances]:
    """Return the detections of each image in `indices`, with the run's labels.

    Under torchrun the images are distributed over the processes. A progress bar is shown if `title` is given.
    """
    min_score = compute_min_score(engine.tiler.fitted) if min_score is None else min_score
    settings, local_indices = engine.tiler.settings, indices[get_rank() :: get_world_size()].tolist()
    prior_rule, is_on_cpu = get_prior_rule(settings, engine.tiler.fitted), engine.backend.device == "cpu"

    def read_image(index: int) -> ArraySource:
        if bands := engine.tiler.fitted.bands:  # the stored priors and features are those of the grey image
            return ArraySource(cache.read_bands(index, bands))
        return ArraySource(
            cache.read_layer("image", index),
            partial(read_prior, cache, index, prior_rule) if prior_rule else None,
            partial(read_stored_features, cache, index, settings.features, is_on_cpu),
        )

    def open_image(index: int) -> AbstractContextManager[ArraySource]:
        return nullcontext(read_image(index))

    images = (
        partial(open_image, index) if engine.tiler.is_single_window(*cache.sizes[index]) else read_image(index)
        for index in local_indices
    )
    with track_progress(title or "", len(local_indices), bool(title) and get_rank() == 0) as advance:
        by_rank = gather_values(engine.detect(images, min_score, advance))
    return [by_rank[index % len(by_rank)][index // len(by_rank)] for index in range(len(indices))]


def _load_detections(path: Path) -> list[Instances] | None:
    """Return None if the file is missing or truncated."""
    with suppress(OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile), np.load(path) as arrays:
        fields = dict(arrays)
        counts = fields.pop("counts")
        detections = Instances(**fields)
        return [detections[end - count : end] for count, end in zip(counts, counts.cumsum(), strict=True)]
    return None


def _save_detections(path: Path, detections: list[Instances]) -> None:
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, counts=list(map(len, detections)), **Instances.concatenate(detections).get_fields())


def detect_split(
    run: Run,
    cache: Cache,
    split: str,
    device: str | None,
    dense: bool = False,
    reuse: bool = False,
    threshold: float | None = None,
) -> list[Instances]:
    """Return the detections of each image of `split`, with the run's labels.

    Those of a finished run are stored in it, under a digest of all that they depend on. `reuse` loads them if present.
    """
    indices, min_score = cache.get_split_indices(split), compute_min_score(run.fitted, threshold)
    # The digest is of the grey image. A pack is named by its content, including the bands.
    columns = [cache.get_column(name) for name in (("pack", "slot") if run.fitted.bands else ("digest",))]
    key = hash_values(
        [column[index] for column in columns for index in indices],
        [run.weights_digest, run.settings.model_dump(), run.fitted.model_dump()],
        [device, dense, min_score, version("sarprep")],
    )
    path, is_stored = run.folder / SCORES_DIRECTORY / f"{key}.npz", run.is_finished and not run.is_pretrained
    if reuse and is_stored and (detections := _load_detections(path)):
        return detections
    with init_process_group(device) as local_device:
        engine = Engine(create_backend(run, local_device), Tiler(run.settings, run.fitted, dense=dense))
        detections = detect_images(engine, cache, indices, split, min_score)
        if is_stored and get_rank() == 0 and os.access(run.folder, os.W_OK):
            _save_detections(path, detections)
    return detections
