"""Azimuth ambiguities: the faint copies of a bright target that lie before and behind it along the track."""

import math

import numpy as np

from sarprep.geometry.windows import Window
from sartrain.scenes.clutter import CLUTTER_CELL_SIZE

# Sentinel-1's first ambiguities are over 20 dB weaker than their source, and being defocused lowers their peaks.
MIN_ATTENUATION_DB = 16
# Cells around the predicted source. A copy is smeared, and displaced in range by a few pixels.
SEARCH_RADIUS_CELLS = 2


class PeakMap:
    """The peak power of every cell of a scene that has been read, masked land included."""

    def __init__(self, band_count: int, height: int, width: int) -> None:
        shape = (math.ceil(side / CLUTTER_CELL_SIZE) for side in (height, width))
        self._peaks = np.zeros((band_count, *shape), np.float32)

    def add_window(self, window: Window, peak_power: np.ndarray) -> None:
        top, left = window.top // CLUTTER_CELL_SIZE, window.left // CLUTTER_CELL_SIZE
        self._peaks[:, top : top + peak_power.shape[1], left : left + peak_power.shape[2]] = peak_power

    def get_peaks(self, points: np.ndarray, radius: int = 0) -> np.ndarray:
        """Return (bands, ...) the highest peak within `radius` cells of (..., 2) points, or 0 outside the scene."""
        steps = np.arange(-radius, radius + 1)
        cells = np.floor(np.nan_to_num(points, nan=-1e6) / CLUTTER_CELL_SIZE).astype(int)
        columns, rows = cells[..., 0, None, None] + steps, cells[..., 1, None, None] + steps[:, None]
        _, height, width = self._peaks.shape
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return (self._peaks[:, rows.clip(0, height - 1), columns.clip(0, width - 1)] * is_inside).max(axis=(-2, -1))

    def find_ambiguities(self, points: np.ndarray, bands: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return whether a far brighter target lies where the source of each detection would, if it were a copy.

        Args:
            points: (n, 2) the detections' peaks.
            bands: (n,) the band in which each has its highest contrast.
            offsets: (n, k, 2) possible displacements of a copy, in either direction.
        """
        sources = points[:, None] + np.concatenate([offsets, -offsets], axis=1)
        rows = np.arange(len(points))
        source_peaks = self.get_peaks(sources, SEARCH_RADIUS_CELLS)[bands, rows].max(axis=1, initial=0)
        return np.asarray(source_peaks >= self.get_peaks(points)[bands, rows] * 10 ** (MIN_ATTENUATION_DB / 10))
