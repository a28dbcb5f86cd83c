"""Axis-aligned transforms from images to training canvases, and the objects that they move. One row per crop."""

from typing import NamedTuple

import numpy as np

from sartrain.config.sections import AugmentationSettings
from sartrain.config.settings import Fitted
from sartrain.structures.instances import Instances

EXPAND = np.array([-1, -1, 1, 1])  # times a margin, the change of x0 y0 x1 y1 that adds it on every side


class CropTransforms(NamedTuple):
    """canvas point = linear @ image point + offset, inside region. An unused crop has an empty region."""

    images: np.ndarray  # (n,) indices in the cache
    canvases: np.ndarray  # (n,) indices in the batch
    linear: np.ndarray  # (n, 2, 2) a zoom times one of a square's eight symmetries
    offset: np.ndarray  # (n, 2)
    regions: np.ndarray  # (n, 4) integer x0 y0 x1 y1
    gain: np.ndarray  # (n,)

    def select_rows(self, rows: np.ndarray) -> "CropTransforms":
        return CropTransforms(*(column[rows] for column in self))

    def map_to_images(self, boxes: np.ndarray) -> np.ndarray:
        """Return (n, 4) canvas boxes in the pixels of each crop's image."""
        inverse = self.linear.mT / np.abs(self.linear).max(axis=(1, 2), keepdims=True) ** 2
        return transform_boxes(boxes - np.tile(self.offset, 2), inverse)


def transform_objects(objects: Instances, crops: CropTransforms, fitted: Fitted) -> Instances:
    """Return `objects` in canvas coordinates, each under the crop in its row of `crops`, with the field `canvases`.

    If a cache's labels are all offset in one direction, they keep that direction under every flip and rotation.
    """
    shifts = np.array([fitted.label_shift, *fitted.other_label_shifts])[objects.cache_indices]
    zooms = np.abs(crops.linear).max(axis=(1, 2))[:, None]
    offset = crops.offset + zooms * shifts - (crops.linear @ shifts[..., None])[..., 0]
    boxes = transform_boxes(objects.boxes, crops.linear) + np.tile(offset, 2)
    corners = objects.corners @ crops.linear.mT + offset[:, None]
    return objects.replace(boxes=boxes, corners=corners, canvases=crops.canvases)


def transform_boxes(boxes: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Return (n, 4) boxes under (n, 2, 2) axis-aligned maps."""
    return np.sort(boxes.reshape(-1, 2, 2) @ linear.mT, axis=1).reshape(-1, 4)


def sample_orientations(rng: np.random.Generator, count: int, settings: AugmentationSettings) -> np.ndarray:
    """Return (count, 2, 2) horizontal flips, of which `turn_share` are instead any of a square's eight symmetries."""
    can_rotate = rng.random(count) < settings.turns * settings.turn_share
    flip_x, flip_y, transpose = rng.random((3, count)) < 0.5
    matrices = np.eye(2) * np.where(np.stack([flip_x, flip_y & can_rotate], axis=1), -1, 1)[:, None]
    return np.where((transpose & can_rotate)[:, None, None], matrices[:, ::-1], matrices)


class RowGroups:
    """The row ranges of a table that is sorted by an integer key."""

    def __init__(self, keys: np.ndarray, key_count: int) -> None:
        self.counts = np.bincount(keys, minlength=key_count)
        self.starts = self.counts.cumsum() - self.counts

    def expand_rows(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every row of each of `keys`, and for each row its index in `keys`."""
        counts = self.counts[keys]
        owners = np.repeat(np.arange(len(keys)), counts)
        return np.arange(len(owners)) + (self.starts[keys] - counts.cumsum() + counts)[owners], owners

    def sample_rows(self, keys: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one uniformly sampled row for each of `keys`, none of which may be empty."""
        return self.starts[keys] + rng.integers(self.counts[keys])
