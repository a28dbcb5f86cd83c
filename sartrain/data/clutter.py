"""The cells where the contrast prior is set outside every object. They are harder negatives than empty sea."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np

from sarprep.priors.brightness import compute_pixel_bounds
from sarprep.priors.parameters import ContrastRule
from sartrain.data.crops import EXPAND, RowGroups
from sartrain.data.training_data import READER_THREADS, TrainingData

CELL = 16
MIN_PIXELS = 12  # of the prior, in a cell of clutter
OBJECT_MARGIN = 4  # a ship's sidelobes are not clutter
KEY_BITS = 16  # for a cell's row, and for its column


def _encode_keys(images: np.ndarray | int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return (((images << KEY_BITS) + rows) << KEY_BITS) + columns


def _find_cells(data: TrainingData, rule: ContrastRule, image: int) -> np.ndarray:
    prior, (cache, index) = np.array(data.read_prior(image, rule)).view(np.uint8), data.locate_image(image)
    bounds = compute_pixel_bounds(cache.objects.boxes[cache.objects.get_rows(index)]) + OBJECT_MARGIN * EXPAND
    for x0, y0, x1, y1 in bounds.clip(0).tolist():
        prior[y0:y1, x0:x1] = 0
    counts = np.diff(np.diff(cv2.integral(prior)[::CELL, ::CELL], axis=0), axis=1)
    return _encode_keys(image, *np.nonzero(counts >= MIN_PIXELS))


class ClutterIndex:
    """The clutter cells of `images`, which are in ascending order."""

    def __init__(self, data: TrainingData, rule: ContrastRule, images: np.ndarray) -> None:
        if (key := (rule, images.tobytes())) not in data.clutter_keys:
            with ThreadPoolExecutor(READER_THREADS) as pool:
                cells = pool.map(partial(_find_cells, data, rule), images.tolist())
                data.clutter_keys[key] = np.concatenate(list(cells))
        self._keys = data.clutter_keys[key]
        self._groups = RowGroups(self._keys >> 2 * KEY_BITS, len(data))
        self.counts = self._groups.counts

    def sample_cells(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the (n, 4) box of one random cell of each of `images`, which all have clutter."""
        keys = self._keys[self._groups.sample_rows(images, rng)]
        corners = CELL * (np.stack([keys, keys >> KEY_BITS], axis=1) % (1 << KEY_BITS))
        return np.hstack([corners, corners + CELL])

    def find_overlaps(self, images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return (n,) bool: whether each box, in the pixels of its image, touches a clutter cell."""
        left, top, right, bottom = (boxes.clip(0) // CELL).astype(np.int64).T[..., None]
        rows = np.minimum(top + np.arange((bottom - top).max(initial=0) + 1), bottom)
        first = np.searchsorted(self._keys, _encode_keys(images[:, None], rows, left))
        return (np.searchsorted(self._keys, _encode_keys(images[:, None], rows, right), "right") > first).any(axis=1)
