"""A downsampled copy of a scene, built from the windows that the search reads anyway."""

import math
from typing import TYPE_CHECKING

import cv2
import numpy as np

from sarprep.geometry.windows import Window
from sarprep.raster.base import Raster
from sarprep.raster.radiometry import compute_median_db
from sartrain.inference.skipping import CELL_SIZE
from sartrain.scenes.result import Overview

if TYPE_CHECKING:
    from sarprep.geo.search_mask import SearchMask

MAX_SIDE = 4096
MAX_LAND_SAMPLES = 1500  # along each side of the overview


class OverviewBuilder:
    """Builds the overview of the part of `raster` that contains the area of interest of `mask`."""

    def __init__(self, raster: Raster, mask: "SearchMask | None") -> None:
        self.raster, self.mask = raster, mask
        self.extent = Window(0, 0, raster.height, raster.width)
        if mask and mask.in_area.any():
            left, top, width, height = (CELL_SIZE * side for side in cv2.boundingRect(mask.in_area.view(np.uint8)))
            self.extent = Window(top, left, height, width).intersect(self.extent) or self.extent
        self.stride = math.ceil(max(self.extent.shape) / MAX_SIDE)
        self._power = np.zeros([math.ceil(side / self.stride) for side in self.extent.shape], np.float32)

    def intersects(self, window: Window) -> bool:
        return window.intersect(self.extent) is not None

    def add_window(self, window: Window, values: np.ndarray) -> None:
        """Add the raster's stored `values` of `window`."""
        if (visible := window.intersect(self.extent)) is None:
            return
        step = max(self.stride // 2, 1)  # about four samples per pixel suffice to reduce the speckle
        rows, columns = visible.get_slices(window)
        power = self.raster.convert_to_mean_power(values[:, rows, columns][:, ::step, ::step])
        rows, columns = (
            slice(span.start // self.stride, math.ceil(span.stop / self.stride))
            for span in visible.get_slices(self.extent)
        )
        target = self._power[rows, columns]
        target[:] = cv2.resize(power, target.shape[::-1], interpolation=cv2.INTER_AREA)

    def _compute_land_mask(self, zoom: np.ndarray) -> np.ndarray | None:
        if self.mask is None or self.mask.land is None:
            return None
        top, left, height, width = self.extent
        step = max(self.stride, max(height, width) / MAX_LAND_SAMPLES)
        columns = (left + np.arange(step / 2, width + step / 4, step)) / zoom[0]
        rows = (top + np.arange(step / 2, height + step / 4, step)) / zoom[1]
        distance = self.mask.compute_inland_distance(columns, rows, step * self.mask.cell_size_m / CELL_SIZE)
        return cv2.resize(distance, self._power.shape[::-1]) > 0

    def build(self, level_db: float | None, zoom: np.ndarray) -> Overview:
        """Return the overview.

        Args:
            level_db: The reference of the grey levels. The default is the overview's median.
            zoom: The raster's pixels per file pixel, in x and y.
        """
        level_db = compute_median_db(self._power[::4, ::4]) if level_db is None else level_db
        pixels = self.raster.convert_power_to_grey(self._power, level_db or 0)
        origin = np.array([self.extent.left, self.extent.top]) / zoom
        return Overview(pixels, self._compute_land_mask(zoom), origin, zoom / self.stride)
