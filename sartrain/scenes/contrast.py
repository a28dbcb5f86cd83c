"""The pixels of one window relative to the sea around them."""

from dataclasses import dataclass

import cv2
import numpy as np

from sarprep.raster.radiometry import GreyRule, compute_grey
from sartrain.scenes.clutter import CLUTTER_CELL_SIZE, Clutter, convert_to_db, smooth_power

MAX_SHIP_LENGTH_PX = 56  # 400 m, the blur of the radar and its sidelobes, at 10 m per pixel
# An echo's pixels exceed the sea by the first, lie within the second of its peak, and have half of its decibels.
ECHO_MIN_DB, ECHO_RANGE_DB = 5, 20
GLARE_RADIUS_PX, GLARE_DB = 24, 15  # a ship's moving parts and sidelobes appear this near to it, and this much fainter
ECHO_GAP_KERNEL = np.ones((5, 5), np.uint8)  # a hull's scatterers may be separated by darker deck


@dataclass(frozen=True)
class ContrastImage:
    """Points are integer x and y in the window, and rectangles are x0 y0 x1 y1."""

    power: np.ndarray  # (bands, H, W), padded to cells
    clutter: Clutter

    def _compute_mean_contrast(self, rectangle: np.ndarray) -> np.ndarray:
        """Return the power over the sea level in a rectangle of whole cells, with the bands' amplitudes averaged."""
        x0, y0, x1, y1 = (rectangle // CLUTTER_CELL_SIZE).tolist()
        level = self.clutter.sea_level[:, y0:y1, x0:x1]
        power = self.power[:, rectangle[1] : rectangle[3], rectangle[0] : rectangle[2]]
        band_count = np.isfinite(level).sum(axis=0, dtype=np.float32).clip(1)
        gain = (1 / (level * band_count**2)).repeat(CLUTTER_CELL_SIZE, axis=2)[:, :, None]
        amplitudes = np.sqrt(power.reshape(len(power), -1, CLUTTER_CELL_SIZE, power.shape[2]) * gain)
        return np.square(amplitudes.sum(axis=0)).reshape(power.shape[1:])

    def render_grey(self, grey: np.ndarray, rectangles: np.ndarray, knee: float) -> None:
        """Fill `rectangles` of the window's (H, W) `grey` by the grey rule, with the local sea as its reference."""
        cells = np.hstack([rectangles[:, :2] // CLUTTER_CELL_SIZE, -(-rectangles[:, 2:] // CLUTTER_CELL_SIZE)])
        for rectangle in (CLUTTER_CELL_SIZE * cells).clip(0, np.tile(self.power.shape[:0:-1], 2)):
            x0, y0, x1, y1 = rectangle.tolist()
            target, contrast = grey[y0:y1, x0:x1], self._compute_mean_contrast(rectangle)
            target[:] = compute_grey(contrast, GreyRule(knee=knee), 0)[: len(target), : target.shape[1]]

    def extract_chip(self, point: np.ndarray, side: int) -> np.ndarray:
        """Return (bands, side, side) power around `point`, over the sea level there. It is 0 without data."""
        (x, y), (left, top) = point.tolist(), (point - side // 2).tolist()
        crop = self.power[:, max(top, 0) : top + side, max(left, 0) : left + side]
        chip = np.zeros((len(crop), side, side), np.float32)
        level = self.clutter.sea_level[:, y // CLUTTER_CELL_SIZE, x // CLUTTER_CELL_SIZE, None, None]
        chip[:, max(-top, 0) :, max(-left, 0) :][:, : crop.shape[1], : crop.shape[2]] = crop / level
        return chip

    def extract_db_chips(self, points: np.ndarray, side: int) -> np.ndarray:
        """Return the (n, 2, side, side) input of the simulation-trained networks, with NaN for what is missing."""
        chips = np.full((len(points), 2, side, side), np.nan, np.float32)
        for chip, point in zip(chips, points, strict=True):
            contrast = self.extract_chip(point, side)[:2]
            np.copyto(chip[: len(contrast)], convert_to_db(contrast), where=contrast > 0)
        return chips

    def find_peaks(self, rectangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the point with the highest 3×3 contrast of any band in each rectangle, and that contrast in dB."""
        points, peaks = np.zeros((len(rectangles), 2), int), np.zeros(len(rectangles), np.float32)
        size = np.array(self.power.shape[:0:-1])
        starts = np.floor(rectangles[:, :2]).astype(int).clip(0, size - 1)
        ends = np.ceil(rectangles[:, 2:]).astype(int).clip(starts + 1, size)
        for index, ((x0, y0), (x1, y1)) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            left, top = max(x0 - 1, 0), max(y0 - 1, 0)
            levels = self.clutter.sea_level[:, (y0 + y1) // 2 // CLUTTER_CELL_SIZE, (x0 + x1) // 2 // CLUTTER_CELL_SIZE]
            crops = self.power[:, top : y1 + 1, left : x1 + 1] / levels[:, None, None]
            contrast = np.max([smooth_power(crop) for crop in crops], axis=0)
            _, peaks[index], _, (x, y) = cv2.minMaxLoc(contrast[y0 - top : y1 - top, x0 - left : x1 - left])
            points[index] = x0 + x, y0 + y
        return points, convert_to_db(peaks)

    def segment_echo(self, point: np.ndarray) -> np.ndarray | None:
        """Return the (n, 2) bright pixels that are connected to the peak at `point`.

        Return None if the peak is a part or a sidelobe of a higher one, or if the data ends among them.
        """
        radius = MAX_SHIP_LENGTH_PX
        chip = self.extract_chip(point, 2 * radius + 1)
        contrast = np.max([smooth_power(band) for band in chip], axis=0)
        peak = contrast[radius, radius]
        vicinity = slice(radius - GLARE_RADIUS_PX, radius + GLARE_RADIUS_PX + 1)
        if contrast[vicinity, vicinity].max() > peak * 10 ** (GLARE_DB / 10):
            return None
        is_bright = contrast >= min(max(10 ** (ECHO_MIN_DB / 10), peak / 10 ** (ECHO_RANGE_DB / 10), peak**0.5), peak)
        connected = cv2.dilate(is_bright.view(np.uint8), ECHO_GAP_KERNEL)
        cv2.floodFill(connected, np.zeros(np.add(connected.shape, 2), np.uint8), (radius, radius), (2,))
        is_echo = is_bright & (connected == 2)
        is_highest = np.where(is_echo, contrast, 0).argmax() == contrast.size // 2  # of equal peaks, the first is
        is_missing = cv2.morphologyEx((chip.max(axis=0) == 0).view(np.uint8), cv2.MORPH_OPEN, ECHO_GAP_KERNEL)
        if not is_highest or is_missing[is_echo].any():
            return None
        return np.argwhere(is_echo)[:, ::-1] + point - radius
