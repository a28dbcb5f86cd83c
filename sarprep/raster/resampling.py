"""Resampling a raster to the pixel size that a model was trained on."""

import math

import cv2
import numpy as np

from sarprep.geometry.windows import Window
from sarprep.raster.base import Raster

MAX_SIZE_RATIO = 1.5  # a model tolerates pixels this many times larger or smaller than its own
MAX_ASPECT_RATIO = 1.15  # more elongated pixels are made square
MAX_ZOOM = 4  # on coarser pixels a ship is a point, however much it is enlarged
MAX_READ_PIXELS = 16_000_000
INTERPOLATION_MARGIN = 3  # source pixels


def compute_pixel_zoom(target_size: float | None, pixel_size: np.ndarray | None) -> np.ndarray:
    """Return the zoom in x and y that brings `pixel_size` to `target_size`, or ones if it is within tolerance."""
    if target_size is None or pixel_size is None:
        return np.ones(2)
    zoom = pixel_size / target_size
    is_square = zoom.max() <= MAX_ASPECT_RATIO * zoom.min()
    if is_square and zoom.min() >= 1 / MAX_SIZE_RATIO and zoom.max() <= MAX_SIZE_RATIO:
        return np.ones(2)
    return zoom * min(MAX_ZOOM / zoom.max(), 1)


class ResampledRaster(Raster):
    """`source` scaled by `zoom` in x and y. Its values are power, whatever its `units`, which are those of `source`.

    Downsampling averages power, as multilooking does. Upsampling interpolates amplitude.
    """

    def __init__(self, source: Raster, zoom: np.ndarray) -> None:
        self.source, self.zoom = source, zoom
        self.units, self.rule, self.band_names = source.units, source.rule, source.band_names
        self.width, self.height = np.maximum(np.round(zoom * (source.width, source.height)), 1).astype(int).tolist()

    @property
    def level_db(self) -> float | None:
        return self.source.level_db

    def _resample_window(self, window: Window) -> np.ndarray:
        start, size = np.array([window.left, window.top]), np.array([window.width, window.height])
        is_upsampled, source_size = self.zoom > 1, np.array([self.source.width, self.source.height])
        # Interpolation needs neighbours outside the window. Averaging needs none, and is off by half a pixel at most.
        margin = INTERPOLATION_MARGIN * is_upsampled
        source_start = np.round(start / self.zoom - margin).clip(0, source_size - 1).astype(int)
        source_stop = np.round((start + size) / self.zoom + margin).clip(source_start + 1, source_size).astype(int)
        (left, top), (width, height) = source_start.tolist(), (source_stop - source_start).tolist()

        averaged_size = np.where(is_upsampled, (width, height), size).tolist()
        scale = np.where(is_upsampled, 1 / self.zoom, 1)
        shift = np.where(is_upsampled, (start + 0.5) * scale - 0.5 - source_start, 0)
        matrix, flags = np.column_stack([np.diag(scale), shift]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

        def resample_band(power: np.ndarray) -> np.ndarray:
            valid_fraction = cv2.resize((power > 0).astype(np.float32), averaged_size, interpolation=cv2.INTER_AREA)
            power = cv2.resize(power, averaged_size, interpolation=cv2.INTER_AREA)
            if self.units:  # in an 8-bit image 0 is also black
                power = np.where(valid_fraction > 0.5, power / np.maximum(valid_fraction, 0.5), 0)
            if not is_upsampled.any():
                return power
            amplitude = np.sqrt(power)
            return cv2.warpAffine(amplitude, matrix, size.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE) ** 2

        return np.stack([resample_band(power) for power in self.source.read_power(Window(top, left, height, width))])

    def read_values(self, window: Window) -> np.ndarray:
        top, left, height, width = window
        row_count = math.ceil(MAX_READ_PIXELS * self.zoom.prod() / width)
        strip_tops = range(top, top + height, row_count)
        strips = (Window(row, left, min(row_count, top + height - row), width) for row in strip_tops)
        return np.concatenate([self._resample_window(strip) for strip in strips], axis=1)

    def _select_band_indices(self, indices: list[int]) -> "ResampledRaster":
        return ResampledRaster(self.source.select_bands([self.band_names[index] for index in indices]), self.zoom)

    def convert_to_power(self, values: np.ndarray) -> np.ndarray:
        return values

    def sample_mean_power(self) -> np.ndarray:
        return self.source.sample_mean_power()
