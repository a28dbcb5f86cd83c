"""The caches that a run trains on, as one table of images and one of objects."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sarprep import Cache, UserError, open_cache
from sarprep.datasets.files import fold_case
from sartrain.inference.stored_layers import Rule, read_prior
from sartrain.structures.instances import Instances

READER_THREADS = 8
CacheSource = str | os.PathLike[str] | Cache


def get_cache_name(address: str) -> str:
    return Path(address).name.removesuffix(".zarr")


def match_classes(classes: Sequence[str], reference: Sequence[str]) -> np.ndarray:
    """Return the index in `reference` of each of `classes`, or -1. Two single classes match, whatever their names."""
    if len(classes) == len(reference) == 1:
        return np.zeros(1, np.int64)
    indices = {fold_case(name): index for index, name in enumerate(reference)}
    return np.array([indices.get(fold_case(name), -1) for name in classes])


class TrainingData:
    """Images are numbered consecutively through `caches`. The first cache defines the classes and the priors."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        self.caches, self.main_cache, self.classes = list(caches), caches[0], caches[0].classes
        self.addresses = [cache.location.address for cache in caches]
        self.names = [get_cache_name(address) for address in self.addresses]
        if len(set(self.addresses)) < len(caches):
            raise UserError(f"--cache lists a cache twice: {', '.join(cache.url for cache in caches)}.")
        self.label_maps = [self._map_labels(cache) for cache in caches]
        image_counts = np.array([len(cache) for cache in caches])
        self._starts = image_counts.cumsum() - image_counts
        self.cache_indices = np.repeat(np.arange(len(caches)), image_counts)  # of each image
        self.sizes = np.concatenate([cache.sizes for cache in caches])
        self.frames = np.hstack([np.zeros_like(self.sizes), self.sizes[:, ::-1]]).astype(np.int64)  # as boxes
        self._splits = np.concatenate([cache.get_column("split") for cache in caches])
        self.clutter_keys: dict[Any, np.ndarray] = {}  # memoised by `ClutterIndex`: a fit creates several samplers

    def _map_labels(self, cache: Cache) -> np.ndarray:
        labels = match_classes(cache.classes, self.classes) if cache is not self.main_cache else None
        if labels is not None and sorted(labels) != list(range(len(self.classes))):
            raise UserError(
                f"{cache.url} has the classes {', '.join(cache.classes)}, but {self.main_cache.url} has "
                f"{', '.join(self.classes)}. Make them equal with `sarprep build --rename`."
            )
        return np.arange(len(self.classes)) if labels is None else labels

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def objects(self) -> Instances:
        """Sorted by `images`, with the fields `ignored` and `cache_indices`."""
        parts = [
            Instances(
                cache.objects.boxes,
                labels=self.label_maps[index][cache.objects.labels],
                corners=cache.objects.corners,
                images=cache.objects.images + self._starts[index],
                ignored=cache.objects.ignored,
                cache_indices=np.full(len(cache.objects.images), index),
            )
            for index, cache in enumerate(self.caches)
        ]
        return Instances.concatenate(parts)

    @cached_property
    def negatives(self) -> Instances:
        """The hard negatives, sorted by `images`."""
        pairs = zip(self.caches, self._starts, strict=True)
        parts = [Instances(cache.negatives.boxes, images=cache.negatives.images + start) for cache, start in pairs]
        return Instances.concatenate(parts)

    def get_split_indices(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self._splits, splits))

    def get_objects(self, *splits: str) -> Instances:
        """Return the objects of `splits` that are not ignored."""
        return self.objects[np.isin(self.objects.images, self.get_split_indices(*splits)) & ~self.objects.ignored]

    def locate_image(self, index: int) -> tuple[Cache, int]:
        """Return the cache that has image `index`, and the image's index in it."""
        cache_index = self.cache_indices[index]
        return self.caches[cache_index], int(index - self._starts[cache_index])

    def read_bands(self, index: int, names: Sequence[str]) -> np.ndarray:
        """Return (C, H, W) uint8: the bands `names`, or the grey image if `names` is empty."""
        cache, local_index = self.locate_image(index)
        return cache.read_bands(local_index, names) if names else cache.read_layer("image", local_index)[None]

    def read_prior(self, index: int, rule: Rule) -> np.ndarray:
        return read_prior(*self.locate_image(index), rule)


def open_training_data(source: CacheSource | Sequence[CacheSource] | TrainingData) -> TrainingData:
    if isinstance(source, TrainingData):
        return source
    sources = [source] if isinstance(source, str | os.PathLike | Cache) else source
    return TrainingData([open_cache(cache) for cache in sources])
