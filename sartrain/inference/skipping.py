"""Skipping empty background: the network sees only the regions around local contrast, each on a small canvas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sarprep.priors.contrast import BACKGROUND_WINDOW_CELLS, compute_peak_contrast
from sartrain.structures.instances import Instances

CELL_SIZE = 16  # pixels
MARGIN_CELLS = 2  # context around each selected cell
MAX_SEARCHED_FRACTION = 0.75  # of the image's area; larger canvases save too little
THRESHOLD_GRID = (3, 2.5, 2, 1.6, 1.3, 1, 0.8, 0.65, 0.5, 0.4, 0.3)
# The background's highest peaks, about 1 cell in 10,000, have this multiple of the median peak's contrast.
PEAK_TAIL_FACTOR = 2.5
TYPICAL_PEAK_CELLS = 9  # the side of that median's neighbourhood
MIN_RECALL = 0.997  # of each class's training objects
THRESHOLD_MARGIN = 0.8  # new images contain fainter objects than the training split
MIN_SKIPPED_FRACTION = 0.25  # of the pixels
MIN_SPLIT_CELLS = 12  # minimum side of a region that is split
MAX_SPLIT_AREA_FRACTION = 0.9  # a split must reduce the area below this fraction
WIDTH_FACTORS = (0, 0.8, 1, 1.2, 1.5, 2, 3)  # a canvas's width over the root of its area
CORE_TOLERANCE = 4  # pixels by which two views of one object may disagree on its centre
OUTWARD = np.array([-1, -1, 1, 1])  # grows an x0 y0 x1 y1 rectangle


def find_regions(selected: np.ndarray) -> np.ndarray:
    """Return (n, 4) disjoint x0 y0 x1 y1 rectangles, in pixels, around the true cells of `selected`."""
    covered = cv2.dilate(selected.astype(np.uint8), np.ones((2 * MARGIN_CELLS + 1,) * 2, np.uint8))
    while True:  # the bounding rectangles of two components may intersect, and are then merged
        components = cv2.connectedComponentsWithStats(covered, connectivity=4)[2][1:].astype(np.int64)
        rectangles = np.hstack([components[:, :2], components[:, :2] + components[:, 2:4]])
        if (components[:, 2] * components[:, 3] == components[:, 4]).all():
            return CELL_SIZE * rectangles
        for x0, y0, x1, y1 in rectangles.tolist():
            covered[y0:y1, x0:x1] = 1


def _sum_areas(regions: list[np.ndarray]) -> int:
    return sum(int((region[2:] - region[:2]).prod()) for region in regions)


def _split_rectangle(selected: np.ndarray, core: np.ndarray, margin: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Bisect a rectangle recursively while that reduces the searched area, as it does along a diagonal coast.

    Args:
        selected: uint8 mask of the cells to search.
        core: x0 y0 x1 y1, in cells.
        margin: Cells of context around the selected cells.

    Returns:
        Regions, which may overlap, and their disjoint cores.
    """
    left, top, width, height = cv2.boundingRect(selected[core[1] : core[3], core[0] : core[2]])
    if not width:
        return [], []
    bounds = np.tile(core[:2], 2) + np.array([left, top, left + width, top + height])
    unsplit = [(bounds + margin * OUTWARD).clip(0, np.tile(selected.shape[::-1], 2))]
    if max(width, height) >= MIN_SPLIT_CELLS:
        axis, first, second = int(height > width), core.copy(), core.copy()
        first[axis + 2] = second[axis] = (bounds[axis] + bounds[axis + 2]) // 2
        first_regions, first_cores = _split_rectangle(selected, first, margin)
        second_regions, second_cores = _split_rectangle(selected, second, margin)
        if _sum_areas(first_regions + second_regions) < MAX_SPLIT_AREA_FRACTION * _sum_areas(unsplit):
            return first_regions + second_regions, first_cores + second_cores
    return unsplit, [core]


def split_regions(selected: np.ndarray, half_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rectangles of `find_regions`, split further, and their cores.

    An object of up to 2 * `half_length` pixels is complete in the region whose core contains its centre.
    """
    selected, margin = selected.astype(np.uint8), max(MARGIN_CELLS, math.ceil(half_length / CELL_SIZE))
    regions: list[np.ndarray] = []
    cores: list[np.ndarray] = []
    for rectangle in find_regions(selected) // CELL_SIZE:
        part_regions, part_cores = _split_rectangle(selected, rectangle, margin)
        is_split = len(part_regions) > 1
        regions += part_regions if is_split else [rectangle]
        cores += part_cores if is_split else [rectangle]
    return CELL_SIZE * np.array(regions, np.int64).reshape(-1, 4), CELL_SIZE * np.array(cores, np.int64).reshape(-1, 4)


class PackedRegions(NamedTuple):
    """Regions of one image, side by side on a canvas of `height` × `width` pixels."""

    regions: np.ndarray  # (n, 4) x0 y0 x1 y1 in the image
    origins: np.ndarray  # (n, 2) x and y of each region's top left corner on the canvas
    height: int
    width: int
    cores: np.ndarray | None = None  # (n, 4) from `split_regions`, if the regions may overlap

    @classmethod
    def _pack_shelves(cls, regions: np.ndarray, cores: np.ndarray | None, width_factor: float) -> "PackedRegions":
        sizes = regions[:, 2:] - regions[:, :2]
        max_width = max(sizes[:, 0].max(initial=0), width_factor * math.sqrt(sizes.prod(axis=1).sum()))
        origins = np.zeros_like(sizes)
        x = y = height = 0
        for index in np.argsort(-sizes[:, 1], kind="stable"):
            if x + sizes[index, 0] > max_width:
                x, y = 0, height
            origins[index] = x, y
            x, height = x + sizes[index, 0], max(height, y + sizes[index, 1])
        return cls(regions, origins, int(height), int((origins + sizes)[:, 0].max(initial=0)), cores)

    @classmethod
    def from_regions(cls, regions: np.ndarray, cores: np.ndarray | None = None) -> "PackedRegions":
        """Shelf-pack `regions`, tallest first, into the smallest canvas of several widths."""
        factors = WIDTH_FACTORS if len(regions) > 1 else WIDTH_FACTORS[:1]
        layouts = (cls._pack_shelves(regions, cores, factor) for factor in factors)
        return min(layouts, key=lambda layout: layout.height * layout.width)

    def pack(self, planes: np.ndarray, stride: int = 1) -> np.ndarray:
        """Copy the regions of (C, H, W) `planes`, which have one value per `stride` pixels, to the canvas."""
        packed = np.zeros((len(planes), self.height // stride, self.width // stride), planes.dtype)
        for x0, y0, x1, y1, left, top in (np.hstack([self.regions, self.origins]) // stride).tolist():
            crop = planes[:, y0:y1, x0:x1]
            packed[:, top : top + crop.shape[1], left : left + crop.shape[2]] = crop
        return packed

    def unpack(self, detections: Instances) -> Instances:
        """Map detections from the canvas to the image. Each belongs to the region that contains its centre."""
        centres, ends = detections.centres[:, None], self.origins + self.regions[:, 2:] - self.regions[:, :2]
        rows, region_indices = ((centres >= self.origins) & (centres < ends)).all(axis=2).nonzero()
        regions = self.regions[region_indices]
        detections = detections[rows].transform(regions[:, :2] - self.origins[region_indices])
        boxes = detections.boxes.clip(np.tile(regions[:, :2], 2), np.tile(regions[:, 2:], 2))
        detections = detections.replace(boxes=boxes)
        if self.cores is None:
            return detections
        centres, cores = detections.centres, self.cores[region_indices] + CORE_TOLERANCE * OUTWARD
        return detections[((centres >= cores[:, :2]) & (centres < cores[:, 2:])).all(axis=1)].apply_nms()


def _count_canvas_cells(canvases: Sequence[PackedRegions]) -> float:
    return sum(canvas.height * canvas.width for canvas in canvases) / CELL_SIZE**2


def select_regions(selected: np.ndarray, half_length: float | None = None) -> list[PackedRegions] | None:
    """Return the canvases of the regions around the true cells of `selected`, or None to search the whole image.

    Each region has a separate canvas, so that no other affects its scores. If `half_length`, that of the longest
    object in pixels, is not None, regions are split, and the pieces share one canvas.
    """
    if selected.size <= BACKGROUND_WINDOW_CELLS**2:  # an object raises its own background, and there is little to save
        return None
    regions, cores = (find_regions(selected),) * 2 if half_length is None else split_regions(selected, half_length)
    is_split = (cores != regions).any(axis=1)
    canvases = [PackedRegions.from_regions(region[None]) for region in regions[~is_split]]
    if is_split.any():
        canvases.append(PackedRegions.from_regions(regions[is_split], cores[is_split]))
    return canvases if _count_canvas_cells(canvases) <= MAX_SEARCHED_FRACTION * selected.size else None


def compute_cell_peaks(image: np.ndarray) -> np.ndarray:
    """Return the maximum local contrast in each cell of an (H, W) uint8 image."""
    return compute_peak_contrast(image, CELL_SIZE)


def find_contrasting_cells(pixels: np.ndarray, max_threshold: float) -> np.ndarray:
    """Return the cells of a (bands, H, W) uint8 image whose peak contrast exceeds that of the background's peaks.

    The threshold follows the median peak around each cell, up to `max_threshold`, which keeps the training objects.
    """
    peaks = np.max([compute_cell_peaks(band) for band in pixels], axis=0)
    typical_peaks = cv2.medianBlur((100 * peaks).clip(0, 255).astype(np.uint8), TYPICAL_PEAK_CELLS) / np.float32(100)
    thresholds = np.minimum((PEAK_TAIL_FACTOR * typical_peaks).clip(min=THRESHOLD_GRID[-1]), max_threshold)
    return np.asarray(peaks > thresholds)


def _find_covered_boxes(boxes: np.ndarray, peaks: np.ndarray, threshold: float) -> np.ndarray:
    regions = find_regions(peaks > threshold)
    is_inside = (boxes[:, None, :2] >= regions[:, :2]) & (boxes[:, None, 2:] <= regions[:, 2:])
    return np.any(np.all(is_inside, axis=2), axis=1)


def fit_skip_threshold(
    examples: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]], typical_peaks: Sequence[np.ndarray]
) -> float | None:
    """Return the contrast below which a cell can be skipped, or None if no threshold keeps the objects and saves time.

    Args:
        examples: The cell peaks, boxes and labels of training images that contain objects.
        typical_peaks: The cell peaks of a random sample of all training images.
    """
    labels = np.concatenate([labels for _, _, labels in examples])
    for threshold in THRESHOLD_GRID:
        is_covered = np.concatenate([_find_covered_boxes(boxes, peaks, threshold) for peaks, boxes, _ in examples])
        if (np.bincount(labels, is_covered) >= MIN_RECALL * np.bincount(labels)).all():
            break
    else:
        return None
    threshold = round(THRESHOLD_MARGIN * threshold, 3)
    searched_cells = 0.0
    for peaks in typical_peaks:
        canvases = select_regions(peaks > threshold)
        searched_cells += peaks.size if canvases is None else _count_canvas_cells(canvases)
    total_cells = sum(peaks.size for peaks in typical_peaks)
    return threshold if searched_cells <= (1 - MIN_SKIPPED_FRACTION) * total_cells else None
