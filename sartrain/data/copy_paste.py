"""Copy-paste augmentation: downscaled, dimmed copies of isolated objects around a labelled one.

A model that is trained only on isolated large ships classifies the dense boats of an anchorage as land.
"""

import math

import numpy as np

from sarprep.geometry.boxes import clip_boxes, compute_areas, compute_intersection_areas
from sartrain.config.settings import Fitted, Settings
from sartrain.data.clutter import ClutterIndex
from sartrain.data.crops import (
    EXPAND,
    CropTransforms,
    RowGroups,
    sample_orientations,
    transform_boxes,
    transform_objects,
)
from sartrain.data.training_data import TrainingData
from sartrain.structures.instances import Instances

MAX_ATTEMPTS = 16  # copies tried in one crowd
MEAN_COPIES = 6  # the capacity of a batch, per expected crowd
PATCH_SIDE = 48  # of the largest copy with its margin, in canvas pixels
SIDES = (8, 24)  # the square root of a copy's area on the canvas, before its individual variation
GAINS = (0.45, 1.1)
MARGIN = 2  # canvas pixels that are copied around a box
ISOLATION = 8  # image pixels around a source object that hold no other object and no clutter
MAX_OVERLAP = 0.15  # of a copy's area, with all other boxes


class CopyPaste:
    """Samples the copies for a batch. Their sources are the isolated objects of `images`."""

    def __init__(
        self, data: TrainingData, settings: Settings, fitted: Fitted, clutter: ClutterIndex, images: np.ndarray
    ) -> None:
        self.data, self.settings, self.fitted, self.clutter = data, settings, fitted, clutter
        objects = data.objects
        rows = np.flatnonzero(np.isin(objects.images, images) & ~objects.ignored)
        windows, owners = objects.boxes[rows] + ISOLATION * EXPAND, objects.images[rows].astype(np.int64)
        is_inside = ((windows[:, :2] >= 0) & (windows[:, 2:] <= data.sizes[owners, ::-1])).all(axis=1)
        neighbours, pairs = RowGroups(objects.images, len(data)).expand_rows(owners)
        is_intersecting = compute_intersection_areas(objects.boxes[neighbours], windows[pairs]) > 0
        rows = rows[is_inside & (np.bincount(pairs, is_intersecting) == 1) & ~clutter.find_overlaps(owners, windows)]
        self._sources = rows[np.argsort(objects.labels[rows], kind="stable")]
        self._by_class = RowGroups(objects.labels[self._sources], len(data.classes))

    def get_capacity(self, crop_count: int) -> int:
        """Return the most copies in a batch of `crop_count` crops. It is fixed, so that tensor shapes are."""
        return MAX_ATTEMPTS + math.ceil(crop_count * self.settings.crowds * MEAN_COPIES)

    def _sample_candidates(
        self, hosts: CropTransforms, anchors: Instances, rng: np.random.Generator
    ) -> tuple[CropTransforms, Instances]:
        """Return a few copies around each anchor. Row k of `hosts` is the crop that shows anchor k."""
        objects, count = self.data.objects, len(anchors)
        attempts = rng.integers(2, MAX_ATTEMPTS, count, endpoint=True)
        side, gain = np.exp(rng.uniform(math.log(SIDES[0]), math.log(SIDES[1]), count)), rng.uniform(*GAINS, count)
        crowd = np.repeat(np.arange(count), attempts)
        rows = self._sources[self._by_class.sample_rows(anchors.labels[crowd], rng)]
        zoom = side[crowd] * np.exp(rng.uniform(-0.25, 0.25, len(rows))) / np.sqrt(compute_areas(objects.boxes[rows]))
        zoom = np.minimum(zoom, np.abs(hosts.linear).max(axis=(1, 2))[crowd])
        linear = zoom[:, None, None] * sample_orientations(rng, len(rows), self.settings)
        boxes, anchor = transform_boxes(objects.boxes[rows], linear), anchors.boxes[crowd]
        radius = (anchor[:, 2:] - anchor[:, :2]) / 2 + (side * np.sqrt(attempts))[crowd, None]
        offset = (anchor[:, :2] + anchor[:, 2:] - boxes[:, :2] - boxes[:, 2:]) / 2
        offset += radius * rng.uniform(-1, 1, offset.shape)
        regions = np.round(boxes + np.tile(offset, 2) + MARGIN * EXPAND).astype(np.int64)
        gain = (gain * hosts.gain)[crowd] * rng.uniform(0.8, 1.2, len(rows))
        copies = CropTransforms(objects.images[rows], hosts.canvases[crowd], linear, offset, regions, gain)

        hosts, (height, width) = hosts.select_rows(crowd), self.data.sizes[hosts.images[crowd]].T
        in_image = hosts.map_to_images(regions)
        is_usable = (clip_boxes(regions, hosts.regions) == regions).all(axis=1)
        is_usable &= (in_image[:, :2] >= 0).all(axis=1) & (in_image[:, 2] <= width) & (in_image[:, 3] <= height)
        is_usable &= (regions[:, 2:] - regions[:, :2]).max(axis=1) <= PATCH_SIDE
        is_usable &= ~self.clutter.find_overlaps(hosts.images, hosts.map_to_images(regions - 2 * MARGIN * EXPAND))
        copies = copies.select_rows(is_usable)
        return copies, transform_objects(objects[rows[is_usable]], copies, self.fitted)

    def sample_copies(
        self, crops: CropTransforms, instances: Instances, owners: np.ndarray, rng: np.random.Generator
    ) -> tuple[CropTransforms, Instances]:
        """Return the transforms of the copies, and their objects.

        Args:
            crops: The crops of a batch.
            instances: The objects that they show.
            owners: For each instance, its row in `crops`.
            rng: The batch's generator.
        """
        has_crowd = rng.random(len(crops.images)) < self.settings.crowds
        eligible = has_crowd[owners] & ~instances.ignored & (self._by_class.counts[instances.labels] > 0)
        shuffled = rng.permutation(np.flatnonzero(eligible))
        anchors = shuffled[np.unique(owners[shuffled], return_index=True)[1]]
        copies, pasted = self._sample_candidates(crops.select_rows(owners[anchors]), instances[anchors], rng)

        def compute_overlaps(others: Instances) -> np.ndarray:
            areas = compute_intersection_areas(others.boxes, pasted.boxes[:, None])
            return areas * (others.canvases == pasted.canvases[:, None]) / compute_areas(pasted.boxes)[:, None]

        overlap = compute_overlaps(instances).sum(axis=1)
        mutual = compute_overlaps(pasted) * (overlap <= MAX_OVERLAP)
        overlap += np.tril(np.maximum(mutual, mutual.T), -1).sum(axis=1)  # earlier copies have priority
        kept = np.flatnonzero(overlap <= MAX_OVERLAP)[: self.get_capacity(len(crops.images))]
        return copies.select_rows(kept), pasted[kept]
