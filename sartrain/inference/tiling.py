"""Cutting images of any size into the tiles that a backend runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from sarprep import UserError
from sarprep.geometry.windows import Window, compute_tile_windows
from sartrain.config.settings import Fitted, Settings, compute_canvas_side, compute_zoom, get_prior_rule
from sartrain.inference.skipping import CELL_SIZE, PackedRegions, find_contrasting_cells, select_regions
from sartrain.inference.stored_layers import StoredFeatures, compute_prior
from sartrain.structures.instances import Instances

TILE_CANVAS_SIDE = 1024
MAX_UNTILED_CANVAS_SIDE = 1664
MIN_TILE_SIZE, MIN_OVERLAP = 64, 8


class ImageSource(ABC):
    """An image that is read in windows. Subclasses may override each step around the detector.

    `filter_detections` runs on any worker thread. All other methods run on the thread that opened the source.
    """

    height: int
    width: int

    @abstractmethod
    def read_window(self, window: Window) -> np.ndarray | None:
        """Return (bands, h, w) uint8 pixels with 0 for no-data, or None to skip the window."""

    def list_windows(self, tiler: "Tiler") -> list[Window]:
        return tiler.compute_windows(self.height, self.width)

    def select_regions(self, window: Window, pixels: np.ndarray, tiler: "Tiler") -> Sequence[PackedRegions] | None:
        """Return the regions of each of the window's tiles, or None for one tile of the whole window."""
        return tiler.select_regions(pixels)

    def get_min_scores(self, window: Window) -> np.ndarray | None:
        """Return a float32 map of the window's cells: the score under which `filter_detections` keeps nothing."""
        return None

    def filter_detections(self, window: Window, pixels: np.ndarray, detections: Instances) -> Instances:
        """Return the window's final detections, in its own pixels. It is also called if the window had no tile."""
        return detections

    def read_prior(self) -> np.ndarray | None:
        """Return the whole image's stored prior, or None to have it computed."""
        return None

    def read_features(self) -> StoredFeatures:
        """Return those of the whole image's features that are stored."""
        return {}


class ArraySource(ImageSource):
    """An (H, W) or (bands, H, W) uint8 image in memory, with optional readers of its stored layers."""

    def __init__(
        self,
        pixels: np.ndarray,
        prior_reader: Callable[[], np.ndarray] | None = None,
        feature_reader: Callable[[], StoredFeatures] = dict,
    ) -> None:
        self.pixels = pixels[None] if pixels.ndim == 2 else pixels
        self.height, self.width = pixels.shape[-2:]
        self._prior_reader, self._feature_reader = prior_reader, feature_reader

    def read_window(self, window: Window) -> np.ndarray:
        top, left, height, width = window
        return self.pixels[:, top : top + height, left : left + width]

    def read_prior(self) -> np.ndarray | None:
        return self._prior_reader() if self._prior_reader else None

    def read_features(self) -> StoredFeatures:
        return self._feature_reader()


# Opens a source of one window, on any thread. The engine decodes and tiles several of these concurrently.
SourceOpener = Callable[[], AbstractContextManager[ImageSource]]


class Tile(NamedTuple):
    """The input of one canvas."""

    planes: np.ndarray  # (C, h, w) uint8: the bands and then any prior, of the window or of `regions`
    zoom: float
    window_shape: tuple[int, int]
    regions: PackedRegions | None
    min_scores: np.ndarray | None  # a map of the cells of `planes`; a backend may drop detections under it
    features: Mapping[str, np.ndarray]  # those that need not be computed

    @property
    def zoomed_shape(self) -> tuple[int, int]:
        """The height and width of `planes` on the canvas."""
        height, width = (max(round(side * self.zoom), 1) for side in self.planes.shape[1:])
        return height, width

    def map_to_window(self, detections: Instances) -> Instances:
        """Convert `detections` from canvas pixels to window pixels, and drop those outside the window."""
        detections = detections.transform(scale=np.divide(self.planes.shape[1:], self.zoomed_shape)[::-1])
        if self.regions:
            detections = self.regions.unpack(detections)
        boxes = detections.boxes.clip(0, self.window_shape[::-1] * 2)
        return detections.replace(boxes=boxes)[np.all(boxes[:, 2:] > boxes[:, :2], axis=1)]


class Tiler:
    """Chooses an image's windows, and builds the tiles of each.

    Args:
        settings, fitted: The model's.
        tile_size, overlap: Of the windows of a large image, in its own pixels. The defaults follow from the model.
        dense: Run on every pixel, even if the model has a skip threshold.
    """

    def __init__(
        self,
        settings: Settings,
        fitted: Fitted,
        tile_size: int | None = None,
        overlap: int | None = None,
        dense: bool = False,
    ) -> None:
        self.settings, self.fitted = settings, fitted
        self.band_count = len(fitted.normalisation["image"][0])
        self.zoom = compute_zoom(settings, fitted)
        self.tile_size = tile_size or round(TILE_CANVAS_SIDE / self.zoom)
        default_overlap = min(max(round(fitted.object_side), 32), self.tile_size // 8)
        self.overlap = default_overlap if overlap is None else overlap
        if self.tile_size < MIN_TILE_SIZE or not MIN_OVERLAP <= self.overlap <= self.tile_size // 2:
            raise UserError(
                f"--tile-size must be at least {MIN_TILE_SIZE}, and --overlap from {MIN_OVERLAP} to half of it; "
                f"they are {self.tile_size} and {self.overlap}."
            )
        default_side = 1.25 * fitted.largest_side if settings.resize_each else MAX_UNTILED_CANVAS_SIDE / self.zoom
        self.max_untiled_side = tile_size or default_side
        self.skip_below = None if dense else fitted.skip_below

    def is_single_window(self, height: int, width: int) -> bool:
        return max(height, width) <= self.max_untiled_side

    def compute_windows(self, height: int, width: int) -> list[Window]:
        if self.is_single_window(height, width):
            return [Window(0, 0, height, width)]
        return compute_tile_windows(height, width, self.tile_size, self.overlap)

    def select_regions(self, pixels: np.ndarray) -> Sequence[PackedRegions] | None:
        """Return `ImageSource.select_regions` around the cells with local contrast in any band."""
        return None if self.skip_below is None else select_regions(find_contrasting_cells(pixels, self.skip_below))

    def create_tiles(self, source: ImageSource, window: Window, pixels: np.ndarray) -> list[Tile]:
        """Return the tiles of a `window` of `source`, whose `pixels` have been read."""
        if len(pixels) != self.band_count:
            raise UserError(f"The model takes {self.band_count} band(s), but the image has {len(pixels)}.")
        selected = source.select_regions(window, pixels, self)
        if selected is not None and not selected:
            return []
        shape, planes = window.shape, pixels
        is_whole = shape == (source.height, source.width)
        zoom = compute_zoom(self.settings, self.fitted, max(shape)) if is_whole else self.zoom
        if rule := get_prior_rule(self.settings, self.fitted):
            prior = source.read_prior() if is_whole else None
            planes = np.concatenate([pixels, (compute_prior(pixels[0], rule) if prior is None else prior)[None]])
        min_scores = source.get_min_scores(window)
        if selected is None:
            is_unchanged = is_whole and zoom == 1 and tuple(map(compute_canvas_side, shape)) == shape
            return [Tile(planes, zoom, shape, None, min_scores, source.read_features() if is_unchanged else {})]
        tiles = []
        for regions in selected:
            packed_scores = None if min_scores is None else regions.pack(min_scores[None], CELL_SIZE)[0]
            tiles.append(Tile(regions.pack(planes), zoom, shape, regions, packed_scores, {}))
        return tiles
