"""A scene as the inference engine reads it: at the model's pixel size, and within its search mask."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from sarprep import UserError
from sarprep.geometry.windows import Window
from sarprep.products.open_product import OpenProduct
from sarprep.raster.base import Raster
from sarprep.raster.resampling import ResampledRaster
from sartrain.inference.skipping import CELL_SIZE, OUTWARD, PackedRegions, find_contrasting_cells, select_regions
from sartrain.inference.tiling import ImageSource, Tiler
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.header import SceneHeader, compute_search_zoom, convert_to_user_error
from sartrain.scenes.overview import OverviewBuilder
from sartrain.scenes.result import Chip
from sartrain.structures.instances import Instances

if TYPE_CHECKING:
    from sarprep.geo.search_mask import SearchMask

MIN_CHIP_SIDE, CHIP_CONTEXT = 48, 1.6  # pixels; the chip's side over the box's longer side


def _create_search_mask(config: SceneConfig, header: SceneHeader, zoom: np.ndarray) -> "SearchMask | None":
    uses_coastline = config.land == "auto" and config.is_maritime
    if not (header.georeference and (uses_coastline or config.user_land_mask or config.area_source)):
        return None
    from sarprep.geo.projection import LocalProjection
    from sarprep.geo.search_mask import GSHHG_LAND, SearchMask

    cell_size = CELL_SIZE / zoom
    cell_size_m = float((cell_size * header.georeference.compute_pixel_size(header.height, header.width)).max())
    projection = LocalProjection(header.georeference, header.height, header.width)
    land = GSHHG_LAND if uses_coastline else config.user_land_mask
    return SearchMask(projection, cell_size, cell_size_m, land, config.area_source)


def _select_bands(config: SceneConfig, raster: Raster, name: str) -> Raster:
    """Return the bands that the run was trained on. A run of one grey channel takes all, or that of `--band`."""
    bands = config.run.fitted.bands
    if not bands or (len(bands) == 1 and config.band is not None):
        return raster
    if not set(bands) <= set(raster.band_names):
        raise UserError(
            f"The run {config.run.name} takes the bands {', '.join(bands)}, but {name} gives "
            f"{', '.join(raster.band_names)}. Give a product that has them, without --band."
        )
    return raster.select_bands(bands)


def index_cells(grid: np.ndarray, window: Window, stride: int = CELL_SIZE) -> tuple[np.ndarray, ...]:
    """Return the index into `grid`, a scene's cells, of each `stride` × `stride` block of `window`."""
    rows = (window.top + stride // 2 + np.arange(0, window.height, stride)) // CELL_SIZE
    columns = (window.left + stride // 2 + np.arange(0, window.width, stride)) // CELL_SIZE
    return np.ix_(rows.clip(max=grid.shape[0] - 1), columns.clip(max=grid.shape[1] - 1))


class SceneSource(ImageSource):
    """Reads the windows that `mask` leaves, and keeps what the result needs of their pixels.

    A file may be truncated far beyond its header. The first error is stored in `error`, and ends the reading.
    """

    def __init__(self, config: SceneConfig, header: SceneHeader, product: OpenProduct) -> None:
        self.config, self.header, self.product = config, header, product
        self.viewing_geometry = product.viewing_geometry  # it must be read while the product is open
        self.zoom = compute_search_zoom(config, header)
        self.raster = _select_bands(config, product.raster, header.name)
        self.band_names = self.raster.band_names
        if (self.zoom != 1).any():
            self.raster = ResampledRaster(self.raster, self.zoom)
        self.height, self.width = self.raster.height, self.raster.width
        self.mask = _create_search_mask(config, header, self.zoom)
        self.overview = OverviewBuilder(self.raster, self.mask) if config.keep_overview else None
        self.has_data = np.zeros((math.ceil(self.height / CELL_SIZE), math.ceil(self.width / CELL_SIZE)), bool)
        self.ambiguity_count: int | None = None  # None if they cannot be located
        self.error: UserError | None = None

    @property
    def level_db(self) -> float | None:
        """The reference of the overview's grey levels, if it is not the overview's own median."""
        return None

    def get_searchable_cells(self, window: Window, stride: int = CELL_SIZE) -> np.ndarray | None:
        return self.mask.searchable[index_cells(self.mask.searchable, window, stride)] if self.mask else None

    def is_searched(self, window: Window) -> bool:
        searchable = self.get_searchable_cells(window)
        return searchable is None or bool(searchable.any())

    def _read_values(self, window: Window) -> np.ndarray:
        values = self.raster.read_values(window)
        if self.overview:
            self.overview.add_window(window, values)
        return values

    def _convert_to_grey(self, values: np.ndarray, level_db: float | None = None) -> np.ndarray:
        if self.config.tiler.band_count > 1:
            return self.raster.convert_to_grey_bands(values, level_db)
        return self.raster.convert_to_grey(values, level_db)[None]

    def _mark_data(self, window: Window, has_data: np.ndarray) -> None:
        self.has_data[index_cells(self.has_data, window)] |= has_data

    def _read_pixels(self, window: Window) -> np.ndarray | None:
        """Return the network's input for a window that is searched."""
        pixels = self._convert_to_grey(self._read_values(window))
        self._mark_data(window, pixels[0, ::CELL_SIZE, ::CELL_SIZE] > 0)
        return pixels

    def _read_masked_window(self, window: Window) -> None:
        if self.overview and self.overview.intersects(window):
            self._read_values(window)

    def read_window(self, window: Window) -> np.ndarray | None:
        if self.error:
            return None
        try:
            if self.is_searched(window):
                return self._read_pixels(window)
            self._read_masked_window(window)
        except Exception as error:
            self.error = convert_to_user_error(error, self.header.name)
        return None

    def select_regions(self, window: Window, pixels: np.ndarray, tiler: Tiler) -> Sequence[PackedRegions] | None:
        searchable = self.get_searchable_cells(window)
        if searchable is None or tiler.skip_below is None:
            return tiler.select_regions(pixels)
        return select_regions(searchable & find_contrasting_cells(pixels, tiler.skip_below))

    @staticmethod
    def _compute_chip_rectangles(detections: Instances) -> np.ndarray:
        longer_sides = (detections.boxes[:, 2:] - detections.boxes[:, :2]).max(axis=1, keepdims=True)
        radii = np.maximum(CHIP_CONTEXT * longer_sides, MIN_CHIP_SIDE) // 2
        return (np.tile(detections.centres.round(), 2) + radii * OUTWARD).astype(int)

    def _add_chips(self, window: Window, grey: np.ndarray, detections: Instances) -> Instances:
        """Return `detections` with the field `chips`, if the configuration keeps them."""
        if not self.config.keep_chips:
            return detections
        chips = np.empty(len(detections), object)
        for index, (x0, y0, x1, y1) in enumerate(self._compute_chip_rectangles(detections).tolist()):
            pixels = cv2.getRectSubPix(grey, (x1 - x0, y1 - y0), ((x0 + x1 - 1) / 2, (y0 + y1 - 1) / 2))
            chips[index] = Chip(pixels, np.array([x0 + window.left, y0 + window.top]) / self.zoom, self.zoom)
        return detections.replace(chips=chips)

    def _score_detections(self, window: Window, pixels: np.ndarray, detections: Instances) -> Instances:
        return self._add_chips(window, pixels[0], detections[detections.scores >= self.config.min_score])

    def filter_detections(self, window: Window, pixels: np.ndarray, detections: Instances) -> Instances:
        try:
            return self._score_detections(window, pixels, detections)
        except Exception as error:
            self.error = convert_to_user_error(error, self.header.name)
            return detections[:0]

    def finalize_detections(self, detections: Instances) -> tuple[Instances, dict[str, np.ndarray]]:
        """Return the scene's merged detections that pass the exact mask, and their additional columns."""
        if self.mask is None:
            return detections, {}
        points = self.mask.projection.project_pixels(detections.centres / self.zoom)
        short_sides = (detections.boxes[:, 2:] - detections.boxes[:, :2]).min(axis=1)
        keep, distances = self.mask.filter_detections(points, short_sides / 2 * self.mask.cell_size_m / CELL_SIZE)
        return detections[keep], {} if distances is None else {"shore_distance_m": distances[keep].round()}
