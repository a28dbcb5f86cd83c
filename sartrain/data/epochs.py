"""The images of each epoch, balanced between caches and between labelled and empty images."""

import math
from functools import lru_cache

import numpy as np

from sartrain.config.settings import Settings
from sartrain.data.training_data import TrainingData


def _select_fraction(images: np.ndarray, settings: Settings) -> np.ndarray:
    shuffled = np.random.default_rng([settings.seed, 2]).permutation(images)
    return np.sort(shuffled[: math.ceil(settings.train_share * len(images))])


class EpochSampler:
    """`labelled` are the training images with an object or a hard negative, and `empty` the others."""

    def __init__(self, data: TrainingData, settings: Settings) -> None:
        self.settings = settings
        images = data.get_split_indices(*settings.training_splits)
        is_labelled = np.isin(images, data.get_objects(*settings.training_splits).images)
        is_labelled |= np.isin(images, data.negatives.images)
        self._labelled_by_cache = [
            _select_fraction(images[is_labelled & (data.cache_indices[images] == index)], settings)
            for index in range(len(data.caches))
        ]
        self.labelled = np.concatenate(self._labelled_by_cache)
        self.empty = _select_fraction(images[~is_labelled], settings)
        self._count_per_cache = math.ceil(len(self.labelled) / len(data.caches))
        max_empty_count = math.ceil(len(self.labelled) * settings.empty_share / max(1 - settings.empty_share, 1e-9))
        self._empty_count = min(len(self.empty), max_empty_count)
        image_count = self._count_per_cache * len(data.caches) + self._empty_count
        self.steps_per_epoch = math.ceil(image_count / settings.batch_size)
        self._get_epoch_images = lru_cache(2)(self._shuffle_epoch)

    def _take_round_robin(self, images: np.ndarray, count: int, epoch: int) -> np.ndarray:
        shuffled = np.random.default_rng(self.settings.seed).permutation(images)
        return shuffled.take(np.arange(epoch * count, (epoch + 1) * count), mode="wrap")

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return equally many labelled images of each cache, which for one cache is all, and the next empty ones."""
        parts = [
            np.sort(self._take_round_robin(images, self._count_per_cache, epoch)) for images in self._labelled_by_cache
        ]
        parts.append(self._take_round_robin(self.empty, self._empty_count, epoch))
        return np.random.default_rng([self.settings.seed, 0, epoch]).permutation(np.concatenate(parts))

    def get_batch_images(self, step: int) -> np.ndarray:
        epoch, epoch_step = divmod(step, self.steps_per_epoch)
        rows = epoch_step * self.settings.batch_size + np.arange(self.settings.batch_size)
        return self._get_epoch_images(epoch).take(rows, mode="wrap")
