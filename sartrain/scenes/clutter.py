"""Local sea clutter statistics, as in CFAR detection, on a grid of 8×8 pixel cells.

Each statistic is a median over a bounded neighbourhood. Ships, slicks and land do not move it while they cover less
than half of that, it follows the edge of a wind front, and it does not depend on the window that it is computed in.
"""

from typing import NamedTuple

import cv2
import numpy as np

from sartrain.inference.skipping import PEAK_TAIL_FACTOR

CLUTTER_CELL_SIZE = 8  # pixels
NEIGHBOURHOOD_CELLS = 9  # the side of the median filter
STEPS_PER_DB = 4  # OpenCV's median filter takes uint8
DB_PER_NEPER = np.float32(10 / np.log(10))
MIN_DATA_FRACTION = 0.25  # of a cell's pixels
SMOOTHING_KERNEL = np.full(3, 1 / 3, np.float32)
STRIP_HEIGHT = 64  # rows that fit in the processor's cache
MIN_THRESHOLD_DB, MAX_THRESHOLD_DB = 5, 10
NOISE_MARGIN_DB = 3  # by which the clutter level may fall below the annotated thermal noise
WATER_SPREAD_DB = 4  # a cell that exceeds the sea level by more is not water
WATER_SEARCH_CELLS = 25  # the side of the neighbourhood in which land finds its sea level
# Texture is the median absolute deviation of the cell means. Speckle gives about 0.2 of its median peak's contrast.
MIN_LAND_TEXTURE_DB, LAND_TEXTURE_FACTOR = 0.75, 0.3
UNIFORM_SPREAD_DB, MIN_UNIFORM_FRACTION = 2, 0.12
COAST_CELLS = 7  # the side of the dilation that extends textured land to its coast, where water lowers the texture


class Clutter(NamedTuple):
    """Grids over one window, of shape (bands, h, w) or (h, w)."""

    sea_level: np.ndarray  # (bands, h, w) mean power of the water; infinite without data
    peak_power: np.ndarray  # (bands, h, w) maximum of the 3×3 mean power
    peak_db: np.ndarray  # `peak_power` over `sea_level`, in the band where that is highest
    is_candidate: np.ndarray  # the peak exceeds the sea's own peaks, in any band
    is_water: np.ndarray
    is_textured: np.ndarray  # as land is
    has_data: np.ndarray

    def compute_median_level_db(self) -> float:
        """Return the median of the sea level, averaged over the bands."""
        levels = self.sea_level.reshape(len(self.sea_level), -1)[:, np.flatnonzero(self.has_data)[::31]]
        return float(convert_to_db(np.median(levels.mean(axis=0, where=np.isfinite(levels)))))

    def compute_water_fraction(self, side: int = NEIGHBOURHOOD_CELLS) -> np.ndarray:
        """Return the fraction of water among the cells with data in each cell's `side` × `side` neighbourhood."""
        return average_neighbours(self.is_water, self.has_data, side)


def convert_to_db(power: np.ndarray) -> np.ndarray:
    return DB_PER_NEPER * np.log(np.maximum(power, np.float32(1e-30)))  # NumPy vectorises `log`, but not `log10`


def pad_to_cells(power: np.ndarray) -> np.ndarray:
    """Pad (bands, H, W) `power` with no-data to multiples of the cell size."""
    bottom, right = (-side % CLUTTER_CELL_SIZE for side in power.shape[1:])
    return np.pad(power, ((0, 0), (0, bottom), (0, right))) if bottom or right else power


def smooth_power(power: np.ndarray) -> np.ndarray:
    """Return the 3×3 mean. `cv2.blur` keeps running sums, whose rounding errors would depend on the window."""
    return cv2.sepFilter2D(power, -1, SMOOTHING_KERNEL, SMOOTHING_KERNEL)


def compute_peak_power(power: np.ndarray) -> np.ndarray:
    """Return the maximum 3×3 mean in each cell of (bands, H, W) `power`, which is padded to cells."""
    _, height, width = power.shape
    peaks = np.empty((len(power), width // CLUTTER_CELL_SIZE, height // CLUTTER_CELL_SIZE), np.float32)
    column_peaks = np.empty((height // CLUTTER_CELL_SIZE, width), np.float32)
    for band, band_peaks in zip(power, peaks, strict=True):
        for top in range(0, height, STRIP_HEIGHT):
            strip = smooth_power(band[max(top - 1, 0) : top + STRIP_HEIGHT + 1])[int(top > 0) :][:STRIP_HEIGHT]
            cell_rows = strip.reshape(-1, CLUTTER_CELL_SIZE, width)  # NumPy vectorises a reduction over whole rows
            cell_rows.max(axis=1, out=column_peaks[top // CLUTTER_CELL_SIZE :][: len(cell_rows)])
        cv2.transpose(column_peaks).reshape(-1, CLUTTER_CELL_SIZE, len(column_peaks)).max(axis=1, out=band_peaks)
    return np.ascontiguousarray(peaks.swapaxes(1, 2))


def _compute_cell_means(power: np.ndarray) -> np.ndarray:
    """Return the mean of each cell's valid pixels, or 0 if it has too few."""
    size = power.shape[1] // CLUTTER_CELL_SIZE, power.shape[0] // CLUTTER_CELL_SIZE
    means = cv2.resize(power, size, interpolation=cv2.INTER_AREA)
    if power[1::2].min() > 0:  # every other row suffices to find a border or a gap
        return means
    coverage = cv2.resize((power > 0).astype(np.float32), size, interpolation=cv2.INTER_AREA)
    return np.where(coverage >= MIN_DATA_FRACTION, means / np.maximum(coverage, MIN_DATA_FRACTION), 0)


def _filter_median(values_db: np.ndarray, has_data: np.ndarray, stride: int = 1) -> np.ndarray:
    """Return the median of the cells with data around each cell, from those in every `stride`th row and column."""
    steps, has_data = np.rint(values_db[::stride, ::stride] * STEPS_PER_DB * stride**2), has_data[::stride, ::stride]
    sample = steps[has_data][::17]
    offset = np.partition(sample, len(sample) // 2)[len(sample) // 2] - 128 if len(sample) else 0
    radius = NEIGHBOURHOOD_CELLS // 2 // stride
    inner = np.s_[radius:-radius, radius:-radius]
    # Cells without data alternate between 0 and 255, which cancel in a median.
    padded = np.zeros(np.add(steps.shape, 2 * radius), np.uint8)
    padded[::2, ::2] = padded[1::2, 1::2] = 255
    np.copyto(padded[inner], (steps - offset).clip(1, 254), "unsafe", where=has_data)
    median = cv2.medianBlur(padded, 2 * radius + 1)[inner]
    median_db = np.where((median > 1) & (median < 254), median + offset, steps) / np.float32(STEPS_PER_DB * stride**2)
    return median_db.repeat(stride, axis=1).repeat(stride, axis=0)[: len(values_db), : values_db.shape[1]]


def average_neighbours(values: np.ndarray, has_data: np.ndarray, side: int = NEIGHBOURHOOD_CELLS) -> np.ndarray:
    """Return the mean of `values` over the cells with data in each cell's `side` × `side` neighbourhood."""
    total, count = (
        cv2.boxFilter(grid.astype(np.float32), -1, (side, side), normalize=False, borderType=cv2.BORDER_CONSTANT)
        for grid in (values & has_data, has_data)
    )
    return total / np.maximum(count, 1)


def dilate_cells(grid: np.ndarray, side: int) -> np.ndarray:
    """Return the maximum over each cell's `side` × `side` neighbourhood."""
    kernel = np.ones((side, side), np.uint8)
    return cv2.dilate(grid.view(np.uint8), kernel).view(bool) if grid.dtype == bool else cv2.dilate(grid, kernel)


def _find_bright_sea(means_db: np.ndarray, darkest_db: np.ndarray, has_data: np.ndarray) -> np.ndarray:
    """Return the cells whose neighbourhood has 3×3 patches without texture that are brighter than `darkest_db`."""
    spread_db = dilate_cells(means_db, 3) + dilate_cells(-means_db, 3)
    is_uniform = (spread_db < UNIFORM_SPREAD_DB) & (means_db > darkest_db + WATER_SPREAD_DB)
    return average_neighbours(is_uniform, has_data) >= MIN_UNIFORM_FRACTION


def _propagate_nearest(grids: np.ndarray, is_source: np.ndarray) -> np.ndarray:
    """Return (bands, h, w) `grids` with each cell's value replaced by that of the nearest source cell."""
    _, labels = cv2.distanceTransformWithLabels(
        (~is_source).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return grids[:, is_source][:, labels.astype(np.int32, copy=False) - 1]


def estimate_clutter(
    power: np.ndarray,
    is_land: np.ndarray | None = None,
    is_offshore: np.ndarray | None = None,
    noise_power: np.ndarray | None = None,
) -> Clutter:
    """Estimate the clutter of one window.

    The sea level is the median power around a cell. Land, which is textured and brighter than the water nearby in
    every band, takes the level of that water instead, so that it stays bright.

    Args:
        power: (bands, H, W) float32, padded to cells, with 0 for no-data.
        is_land, is_offshore: (h, w) cells that a mask declares to be land, and to be far from land.
        noise_power: (bands, h, w) thermal noise. The level is never far below it, as border noise can be.
    """
    means, peak_power = np.stack([_compute_cell_means(band) for band in power]), compute_peak_power(power)
    band_has_data, means_db, peaks_db = means > 0, convert_to_db(means), convert_to_db(peak_power)
    has_data = band_has_data.any(axis=0)
    local_db, darkest_db, threshold_db = np.full((3, *means.shape), np.inf, np.float32)
    is_textured = np.zeros_like(has_data)
    bands = np.flatnonzero(band_has_data.any(axis=(1, 2))).tolist()
    for band in bands:
        valid = band_has_data[band]
        median_db = _filter_median(means_db[band], valid)
        typical_peak_db = _filter_median(peaks_db[band] - median_db, valid, stride=2)
        threshold_db[band] = (PEAK_TAIL_FACTOR * typical_peak_db).clip(MIN_THRESHOLD_DB, MAX_THRESHOLD_DB)
        if band == bands[-1]:  # a cross-polarised band, if there is one: it shows land, but hardly any wind
            texture_db = _filter_median(np.abs(means_db[band] - median_db), valid, stride=2)
            is_textured = valid & (texture_db > np.maximum(LAND_TEXTURE_FACTOR * typical_peak_db, MIN_LAND_TEXTURE_DB))
        if noise_power is not None:
            median_db = np.maximum(median_db, convert_to_db(noise_power[band]) - NOISE_MARGIN_DB)
        # The greatest of the adjacent levels, so that the bright side of an edge has no contrast.
        np.copyto(local_db[band], dilate_cells(np.where(valid, median_db, -np.inf), 3), where=valid)
        darkest_db[band] = -dilate_cells(np.where(valid, -median_db, -np.inf), WATER_SEARCH_CELLS)

    has_cross_polarisation = len(bands) > 1  # wind and slicks can texture a co-polarised band
    if is_offshore is not None and not has_cross_polarisation:
        is_textured &= ~is_offshore
    may_be_land = dilate_cells(is_textured if is_offshore is None else is_textured & ~is_offshore, COAST_CELLS)
    if may_be_land.any():  # crowded ships and the edges of slicks are textured too, but have uniform sea between them
        may_be_land &= ~_find_bright_sea(means_db[bands[-1]], darkest_db[bands[-1]], has_data)
    if is_land is not None:
        may_be_land |= is_land
        is_inland = may_be_land if has_cross_polarisation else is_land
        if is_inland.any() and (is_sea := has_data & ~may_be_land).any():
            np.minimum(darkest_db, _propagate_nearest(local_db, is_sea), out=darkest_db, where=is_inland)
    is_raised = (local_db > darkest_db + WATER_SPREAD_DB) | ~band_has_data
    sea_db = np.where(may_be_land & is_raised.all(axis=0) & band_has_data, darkest_db, local_db)
    contrast_db = peaks_db - sea_db
    return Clutter(
        sea_level=np.exp(sea_db / DB_PER_NEPER),
        peak_power=peak_power,
        peak_db=contrast_db.max(axis=0),
        is_candidate=(contrast_db > threshold_db).any(axis=0),
        is_water=has_data & (means_db < sea_db + WATER_SPREAD_DB).all(axis=0),
        is_textured=is_textured,
        has_data=has_data,
    )
