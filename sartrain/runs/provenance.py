"""The images that a run was trained on, and the images of a split that leak from them."""

from collections.abc import Sequence

import numpy as np

from sarprep import Cache
from sarprep.priors.parameters import PriorRule
from sarprep.store.leaks import find_leaks
from sarprep.utils.hashing import hash_bytes, hash_values
from sartrain.runs.run import Run, TrainingImage


def _list_images(cache: Cache) -> list[TrainingImage]:
    return list(map(TrainingImage, cache.get_column("digest"), cache.names, cache.get_column("split")))


def _hash_cache(cache: Cache, prior: PriorRule) -> str:
    objects, is_used = cache.objects, np.array(cache.get_column("split")) != "test"
    images = [(image.digest, image.split) for image in _list_images(cache) if image.split != "test"]
    rows, numbers = is_used[objects.images], is_used.cumsum()
    arrays = [numbers[objects.images[rows]], objects.boxes[rows], objects.labels[rows], objects.ignored[rows]]
    if (rows := is_used[cache.negatives.images]).any():
        arrays += [numbers[cache.negatives.images[rows]], cache.negatives.boxes[rows]]
    return hash_values(images, cache.classes, prior.model_dump(), [hash_bytes(array) for array in arrays])


def _hash_corners(cache: Cache) -> str:
    is_used = np.array(cache.get_column("split")) != "test"
    return hash_bytes(cache.objects.corners[is_used[cache.objects.images]])


def compute_data_digest(caches: Sequence[Cache], prior: PriorRule) -> str:
    """Return a digest of the images and boxes that training and validation read, and of the run's prior."""
    return "+".join(_hash_cache(cache, prior) for cache in caches)


def compute_corners_digest(caches: Sequence[Cache]) -> str:
    """Return a digest of the oriented boxes that training and validation read."""
    return "+".join(map(_hash_corners, caches))


def list_training_images(caches: Sequence[Cache], splits: list[str], previous_run: Run | None) -> list[TrainingImage]:
    """Return the images of `previous_run`, then those of a new run that trains on `splits` and validates."""
    images = [image for cache in caches for image in _list_images(cache) if image.split != "test"]
    images = [image._replace(split="train") if image.split in splits else image for image in images]
    return (previous_run.read_training_images() if previous_run else []) + images


def find_leaked_images(run: Run, cache: Cache, split: str) -> np.ndarray:
    """Return, for each image of `split`, whether it shares pixels with an image of `run` or of its earlier stages."""
    scored, seen = [image for image in _list_images(cache) if image.split == split], run.read_training_images()
    if split == "val":  # an image that the run validated on is not a leak of itself
        validated = set(scored)
        has_unknown_splits = any(image.split is None for image in seen)
        if has_unknown_splits and run.record.data_digest == compute_data_digest([cache], run.fitted.prior):
            validated |= {image._replace(split=None) for image in scored}
        seen = [image for image in seen if image not in validated]
    digests, names, _ = zip(*seen, *scored, strict=True)
    leaks = find_leaks(names, ["train"] * len(seen) + ["test"] * len(scored), digests)
    is_leaked = np.array([len(seen) + index in leaks for index in range(len(scored))])
    seen_digests = {image.digest for image in seen}
    is_seen = np.array([digest in seen_digests for digest in cache.get_column("digest")])
    first, second = cache.overlapping_pairs.T
    return is_leaked | np.isin(cache.get_split_indices(split), [*first[is_seen[second]], *second[is_seen[first]]])
