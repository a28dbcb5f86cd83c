"""Sampling the augmentation of a whole batch as arrays. This transforms the boxes, and `rendering` the pixels."""

from typing import NamedTuple

import numpy as np

from sarprep.geometry.boxes import clip_boxes, compute_areas
from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.data.clutter import ClutterIndex
from sartrain.data.copy_paste import CopyPaste
from sartrain.data.crops import CropTransforms, RowGroups, sample_orientations, transform_boxes, transform_objects
from sartrain.data.epochs import EpochSampler
from sartrain.data.training_data import CacheSource, TrainingData, open_training_data
from sartrain.structures.batch import RANDOM_VALUE_COUNT
from sartrain.structures.instances import Instances

MIN_VISIBLE_FRACTION = 0.8  # an object that is less visible is ignored: its clipped box would be loose
UNSCALED_FRACTION = 0.3  # resampling smooths speckle, and prediction often does none
BLUR_SIGMAS = (0.3, 1.5)  # in image pixels; 1.5 is about the loss of three times coarser pixels
CLUTTER_WEIGHT = 0.6  # an image's mosaic weight is its object count plus this times the root of its clutter cell count


class Augmentation(NamedTuple):
    """One batch: B canvases, each the weighted sum of L layers, each of Q crops that meet at one point."""

    crops: CropTransforms  # B · L · Q rows; quadrants are in reading order
    layer_weights: np.ndarray  # (B, L)
    copies: CropTransforms  # single objects that are pasted on top
    blur: np.ndarray  # (B,) the Gaussian's sigma in canvas pixels
    speckle: np.ndarray  # (B,) the deviation of the noise on the power: 1 is single-look, 0.5 is four looks
    noise_offsets: np.ndarray  # (B, 2) in 0..1
    instances: Instances
    random_values: np.ndarray  # (B, RANDOM_VALUE_COUNT)


class AugmentationSampler:
    """A batch depends only on the seed and the step, so a resumed run, and every process, samples the same one."""

    def __init__(self, data: CacheSource | TrainingData, settings: Settings, fitted: Fitted) -> None:
        self.data = data = open_training_data(data)
        self.settings, self.fitted = settings, fitted
        self._epochs = epochs = EpochSampler(data, settings)
        self.images, self.steps_per_epoch = np.union1d(epochs.labelled, epochs.empty), epochs.steps_per_epoch
        self.shape = settings.batch_size, 2 if settings.mixup else 1, 4 if settings.mosaic else 1
        objects, longer_sides = data.objects, data.sizes.max(axis=1)
        self._objects = RowGroups(objects.images, len(data))
        self._zooms = np.array([compute_zoom(settings, fitted, side) for side in longer_sides.tolist()])
        self._longest_objects = np.zeros(len(data))
        np.maximum.at(self._longest_objects, objects.images, (objects.boxes[:, 2:] - objects.boxes[:, :2]).max(axis=1))

        # The targets of `focus` are the objects and the hard negatives.
        target_images = np.append(objects.images, data.negatives.images)
        self._target_boxes = np.vstack([objects.boxes, data.negatives.boxes])[np.argsort(target_images, kind="stable")]
        self._targets = RowGroups(target_images, len(data))

        weights = np.ones(len(data))
        self._clutter, self.copy_paste = None, None
        if settings.clutter and fitted.contrast:
            self._clutter = ClutterIndex(data, fitted.contrast, self.images)
            weights = self._targets.counts + CLUTTER_WEIGHT * np.sqrt(self._clutter.counts)
            if settings.crowds:
                self.copy_paste = CopyPaste(data, settings, fitted, self._clutter, epochs.labelled)
        weights, cache_indices = weights[epochs.labelled], data.cache_indices[epochs.labelled]
        totals = np.bincount(cache_indices, weights)
        self._cumulative_weights = (weights * (totals.max() / totals[cache_indices])).cumsum()  # equal for each cache

    def _sample_images(self, step: int, rng: np.random.Generator) -> np.ndarray:
        """Return (B, L, Q) indices. Each canvas starts with the epoch's next image, and samples the rest by weight."""
        points = rng.random(self.shape) * self._cumulative_weights[-1]
        images = self._epochs.labelled[np.searchsorted(self._cumulative_weights, points)]
        images[:, 0, 0] = self._epochs.get_batch_images(step)
        return images

    def _sample_regions(self, first_images: np.ndarray, can_mix: bool, rng: np.random.Generator) -> np.ndarray:
        """Return (B, L, Q, 4) regions. Without a mosaic, the first covers the canvas and the others are empty."""
        side = self.settings.crop
        is_mosaic = rng.random(first_images.shape) < can_mix * self.settings.mosaic
        if self.settings.focus:  # a quarter of the canvas would seldom show a long ship whole
            is_mosaic &= self._longest_objects[first_images] * self._zooms[first_images] <= side / 2
        x, y = np.where(is_mosaic, rng.integers(side // 4, 3 * side // 4, (2, *is_mosaic.shape), endpoint=True), side)
        start, end = np.zeros_like(x), np.full_like(x, side)
        quadrants = [[start, start, x, y], [x, start, end, y], [start, y, x, end], [x, y, end, end]]
        return np.array(quadrants[: self.shape[2]]).transpose(2, 3, 0, 1)

    def _sample_crops(self, images: np.ndarray, regions: np.ndarray, rng: np.random.Generator) -> CropTransforms:
        settings, count = self.settings, len(images)
        jitter = rng.uniform(-1, 1, count) * settings.scale_jitter * (rng.random(count) > UNSCALED_FRACTION)
        linear = (self._zooms[images] * np.exp(jitter))[:, None, None] * sample_orientations(rng, count, settings)
        frames = self.data.frames[images].astype(np.float64)

        # A crop contains its target: one object, one clutter cell, or as much of the image as fits.
        targets = frames.copy()
        is_focused = (rng.random(count) < settings.focus) & (self._targets.counts[images] > 0)
        targets[is_focused] = self._target_boxes[self._targets.sample_rows(images[is_focused], rng)]
        if self._clutter:
            is_cluttered = ~is_focused & (self._clutter.counts[images] > 0)
            targets[is_cluttered] = self._clutter.sample_cells(images[is_cluttered], rng)
        frames, spans = transform_boxes(frames, linear), regions - transform_boxes(targets, linear)
        limits = np.sort((regions - frames).reshape(-1, 2, 2), axis=1)  # it covers the region, or lies inside it
        offset = np.round(spans[:, :2] + rng.random((count, 2)) * (spans[:, 2:] - spans[:, :2]))
        offset = offset.clip(limits[:, 0], limits[:, 1])
        if settings.resize_each and not settings.scale_jitter:  # top left, as in prediction
            offset = np.where((compute_areas(regions) == settings.crop**2)[:, None], -frames[:, :2], offset)
        gain = np.exp(rng.uniform(-1, 1, count) * settings.gain_jitter)
        return CropTransforms(images, np.arange(count) * self.shape[0] // count, linear, offset, regions, gain)

    def _crop_objects(self, crops: CropTransforms) -> tuple[Instances, np.ndarray]:
        """Return the visible objects, and the row of each one's crop."""
        rows, owners = self._objects.expand_rows(crops.images)
        instances = transform_objects(self.data.objects[rows], crops.select_rows(owners), self.fitted)
        frames = transform_boxes(self.data.frames[crops.images], crops.linear) + np.tile(crops.offset, 2)
        whole = clip_boxes(instances.boxes, frames[owners])
        boxes = clip_boxes(whole, crops.regions[owners])
        areas, whole_areas = compute_areas(boxes), compute_areas(whole)
        instances.corners[areas < whole_areas] = np.nan  # its far end is not visible
        ignored = instances.ignored | (areas <= MIN_VISIBLE_FRACTION * whole_areas)
        return instances.replace(boxes=boxes, ignored=ignored)[areas > 0], owners[areas > 0]

    def _sample_degradation(self, zooms: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return each canvas's blur and speckle. A degraded canvas gets one of them, or sometimes both."""
        is_degraded = rng.random(len(zooms)) < self.settings.degrade
        kind, strength = rng.random((2, len(zooms)))
        blur = zooms * rng.uniform(*BLUR_SIGMAS, len(zooms)) * (is_degraded & (kind >= 0.5))
        return blur, np.minimum(1.3 * strength, 1) * (is_degraded & (kind < 0.6))

    def sample_batch(self, step: int, progress: float = 0) -> Augmentation:
        """Return the batch of `step`. `progress` is the finished fraction of the run, which ends mosaic and MixUp."""
        settings, rng = self.settings, np.random.default_rng([self.settings.seed, 1, step])
        can_mix = progress < settings.mosaic_until
        images = self._sample_images(step, rng)
        is_used = np.ones(self.shape[:2], bool)
        is_used[:, 1:] = rng.random((len(images), 1)) < can_mix * settings.mixup
        regions = self._sample_regions(images[..., 0], can_mix, rng) * is_used[..., None, None]
        crops = self._sample_crops(images.ravel(), regions.reshape(-1, 4), rng)
        instances, owners = self._crop_objects(crops)
        copies = crops.select_rows(np.arange(0))
        if self.copy_paste:
            copies, pasted = self.copy_paste.sample_copies(crops, instances, owners, rng)
            instances = Instances.concatenate([instances, pasted])
        blur, speckle = self._sample_degradation(self._zooms[images[:, 0, 0]], rng)
        layer_weights, noise_offsets = is_used / is_used.sum(axis=1, keepdims=True), rng.random((len(images), 2))
        random_values = rng.random((len(images), RANDOM_VALUE_COUNT), np.float32)
        return Augmentation(crops, layer_weights, copies, blur, speckle, noise_offsets, instances, random_values)
