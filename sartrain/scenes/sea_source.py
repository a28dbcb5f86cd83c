"""A maritime scene: each window is normalised by its clutter, screened for candidates, and scored."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sarprep.geometry.windows import Window
from sarprep.products.open_product import OpenProduct
from sarprep.raster.radiometry import MAX_LEVEL_DIFFERENCE_DB
from sartrain.inference import skipping
from sartrain.inference.skipping import CELL_SIZE, CORE_TOLERANCE, OUTWARD, PackedRegions
from sartrain.inference.tiling import Tiler
from sartrain.scenes.ambiguities import PeakMap
from sartrain.scenes.clutter import (
    CLUTTER_CELL_SIZE,
    compute_peak_power,
    convert_to_db,
    dilate_cells,
    estimate_clutter,
    pad_to_cells,
)
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.contrast import ContrastImage
from sartrain.scenes.header import SceneHeader
from sartrain.scenes.hulls import HULL_COLUMNS, can_estimate_hulls, estimate_hulls
from sartrain.scenes.scoring import Scorer
from sartrain.scenes.screening import (
    Surroundings,
    describe_surroundings,
    find_offshore_cells,
    merge_clutter_cells,
    select_network_cells,
)
from sartrain.scenes.source import SceneSource, index_cells
from sartrain.scenes.windows import MIN_HALO, compute_window_cores
from sartrain.structures.instances import Instances

MAX_SHIP_LENGTH_M = 550  # including its sidelobes
MIN_GREY_POWER = 8**2  # in an 8-bit image, darker water is black
NOISE_CELL_SIZE = 64


class _WindowData(NamedTuple):
    image: ContrastImage
    surroundings: Surroundings
    regions: list[PackedRegions] | None
    is_rendered: bool  # whether the engine's pixels cover the whole window, rather than only `regions`


class SeaSource(SceneSource):
    """Windows lie on a fixed grid, and each reports the objects that are centred in its core."""

    def __init__(self, config: SceneConfig, header: SceneHeader, product: OpenProduct) -> None:
        super().__init__(config, header, product)
        pixel_size_m = None if header.pixel_size is None else float((header.pixel_size / self.zoom).mean())
        self.scorer = Scorer.from_config(config, header.is_measurement, pixel_size_m)
        self._cores = compute_window_cores(self.height, self.width, config.tiler)
        self._windows: dict[Window, _WindowData] = {}
        self._calibration = product.calibration
        self._noise = self._interpolate_noise()
        self._levels_db: list[float] = []
        self._estimates_hulls = header.is_measurement and can_estimate_hulls(header.pixel_size, self.zoom)
        self._peak_map, self._ambiguity_reach = None, 0
        offsets = product.compute_ambiguity_offsets(np.array([[0, 0], [header.width, header.height]], float))
        if offsets is not None:
            self._peak_map = PeakMap(len(self.band_names), self.height, self.width)
            self._ambiguity_reach = math.ceil(np.nanmax(np.abs(offsets * self.zoom))) + MIN_HALO

    def list_windows(self, tiler: Tiler) -> list[Window]:
        return list(self._cores)

    @property
    def level_db(self) -> float | None:
        return float(np.median(self._levels_db)) if self._levels_db else None

    def _read_masked_window(self, window: Window) -> None:
        """Record the peaks of masked land whose ambiguities can fall on the searched area."""
        reach = self._ambiguity_reach
        vicinity = Window(window.top - reach, window.left - reach, window.height + 2 * reach, window.width + 2 * reach)
        if self._peak_map and self.is_searched(vicinity.intersect(Window(0, 0, self.height, self.width)) or window):
            power = pad_to_cells(self.raster.convert_to_power(self._read_values(window)))
            self._peak_map.add_window(window, compute_peak_power(power))
        else:
            super()._read_masked_window(window)

    def _get_cell_centres(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns of the window's clutter cells, in its own pixels."""
        rows, columns = (np.arange(0, side, CLUTTER_CELL_SIZE) + CLUTTER_CELL_SIZE / 2 for side in window.shape)
        return rows, columns

    def _interpolate_noise(self) -> np.ndarray | None:
        """Return each band's thermal noise power on a coarse grid, if the product has the tables."""
        rows, columns = (
            np.arange(NOISE_CELL_SIZE / 2, side + NOISE_CELL_SIZE, NOISE_CELL_SIZE) / zoom
            for side, zoom in zip((self.height, self.width), self.zoom[::-1], strict=True)
        )
        tables = [self._calibration[name] for name in self.band_names if name in self._calibration]
        grids = [grid for table in tables if (grid := table.interpolate_noise(rows, columns)) is not None]
        return np.stack(grids) if len(grids) == len(self.band_names) else None

    def _analyse_window(self, window: Window, values: np.ndarray) -> tuple[ContrastImage, Surroundings]:
        power = self.raster.convert_to_power(values)
        power = pad_to_cells(power if self.raster.units else np.maximum(power, MIN_GREY_POWER))
        inland = is_land = is_offshore = None
        is_exact = self.config.user_land_mask is not None
        if self.mask and self.mask.inland_distance_m is not None:
            inland = self.mask.inland_distance_m[index_cells(self.mask.inland_distance_m, window, CLUTTER_CELL_SIZE)]
            is_land, is_offshore = inland > 0, find_offshore_cells(inland, is_exact)
        if (noise := self._noise) is not None:
            rows, columns = self._get_cell_centres(window)
            noise = noise[:, (rows + window.top).astype(int) // NOISE_CELL_SIZE]
            noise = noise[:, :, (columns + window.left).astype(int) // NOISE_CELL_SIZE]
        clutter = estimate_clutter(power, is_land, is_offshore, noise)
        searchable = self.get_searchable_cells(window, CLUTTER_CELL_SIZE)
        return ContrastImage(power, clutter), describe_surroundings(clutter, searchable, inland, is_exact)

    def _pack_regions(self, selected: np.ndarray) -> list[PackedRegions] | None:
        half_length = None
        if self.mask and self.mask.land:
            half_length = MAX_SHIP_LENGTH_M / 2 / (self.mask.cell_size_m / CELL_SIZE)
        return skipping.select_regions(selected, half_length)

    def _select_regions(
        self, window: Window, image: ContrastImage, surroundings: Surroundings
    ) -> list[PackedRegions] | None:
        rows, columns = self._get_cell_centres(window)
        x0, y0, x1, y1 = self._cores[window] + CLUTTER_CELL_SIZE * OUTWARD
        in_core = ((rows >= y0) & (rows < y1))[:, None] & (columns >= x0) & (columns < x1)
        selected = select_network_cells(image.clutter, surroundings, in_core, self.scorer.has_classifier)
        return self._pack_regions(merge_clutter_cells(selected))

    def _is_trained_on_level(self, level_db: float) -> bool:
        """Return whether the run must see measurements as it did in training, on one reference for all pixels."""
        reference_db = self.raster.rule.reference_db
        has_reference = reference_db is not None and abs(reference_db - level_db) < MAX_LEVEL_DIFFERENCE_DB
        return self.config.tiler.band_count > 1 or (has_reference and not self.scorer.has_classifier)

    def _read_pixels(self, window: Window) -> np.ndarray | None:
        values = self._read_values(window)
        if not values.any():  # the border of a product
            return None
        image, surroundings = self._analyse_window(window, values)
        if not image.clutter.has_data.any():
            return None
        if self._peak_map:
            self._peak_map.add_window(window, image.clutter.peak_power)
        skip_below, is_rendered = self.config.tiler.skip_below, True
        if self.raster.units:
            self._mark_data(window, merge_clutter_cells(image.clutter.has_data))
            self._levels_db.append(level_db := image.clutter.compute_median_level_db())
            regions = None if skip_below is None else self._select_regions(window, image, surroundings)
            if self._is_trained_on_level(level_db):
                pixels = self._convert_to_grey(values, level_db)
            else:
                pixels, rectangles = np.ones((1, *window.shape), np.uint8), np.array([[0, 0, *window.shape[::-1]]])
                if regions is not None and not self.config.run.settings.uses_prior:
                    rectangles, is_rendered = np.vstack([rectangles[:0], *(part.regions for part in regions)]), False
                image.render_grey(pixels[0], rectangles, self.raster.rule.knee)
        else:
            pixels, regions = self._convert_to_grey(values), None
            self._mark_data(window, pixels[0, ::CELL_SIZE, ::CELL_SIZE] > 0)
            if skip_below is not None:
                searched = dilate_cells(merge_clutter_cells(surroundings.is_searched), 3)
                regions = self._pack_regions(skipping.find_contrasting_cells(pixels, skip_below) & searched)
        self._windows[window] = _WindowData(image, surroundings, regions, is_rendered)
        return pixels

    def select_regions(self, window: Window, pixels: np.ndarray, tiler: Tiler) -> Sequence[PackedRegions] | None:
        return self._windows[window].regions

    def get_min_scores(self, window: Window) -> np.ndarray:
        return self.scorer.compute_min_scores(self._windows[window].surroundings)

    def _score_detections(self, window: Window, pixels: np.ndarray, detections: Instances) -> Instances:
        image, surroundings, _, is_rendered = self._windows.pop(window)
        objects = self.scorer.score_window(image, surroundings, detections)
        centres, core = objects.centres, self._cores[window] + CORE_TOLERANCE * OUTWARD
        objects = objects[((centres >= core[:2]) & (centres < core[2:])).all(axis=1)]
        columns, rows = (objects.points // CLUTTER_CELL_SIZE).T
        peak_powers = image.clutter.peak_power[:, rows, columns]
        objects = objects.replace(
            points=objects.points + np.array([window.left, window.top]),
            peak_bands=(peak_powers / image.clutter.sea_level[:, rows, columns]).argmax(axis=0),
            peak_powers=peak_powers[0],
        )
        if self._estimates_hulls:
            objects = objects.replace(hulls=estimate_hulls(image, objects.centres, self.scorer.pixel_size_m))
        if self.config.keep_chips and not is_rendered:
            image.render_grey(pixels[0], self._compute_chip_rectangles(objects), self.raster.rule.knee)
        return self._add_chips(window, pixels[0], objects)

    def _compute_sigma0_db(self, detections: Instances) -> np.ndarray:
        table = self._calibration[self.band_names[0]]
        gains = [table.interpolate_gain(point[1:], point[:1]).item() for point in detections.points / self.zoom]
        return convert_to_db(detections.peak_powers * gains).astype(float).round(1)

    def _find_ambiguities(self, peak_map: PeakMap, detections: Instances) -> np.ndarray:
        offsets = self.product.compute_ambiguity_offsets(detections.points / self.zoom) if len(detections) else None
        if offsets is None:
            return np.zeros(len(detections), bool)
        return peak_map.find_ambiguities(detections.points, detections.peak_bands, offsets * self.zoom)

    def finalize_detections(self, detections: Instances) -> tuple[Instances, dict[str, np.ndarray]]:
        detections, columns = super().finalize_detections(detections)
        if not len(detections):  # a scene with no searched window lacks the fields
            hulls = np.zeros((0, len(HULL_COLUMNS)))
            detections = detections.replace(points=np.zeros((0, 2), int), peak_powers=np.zeros(0), hulls=hulls)
        if self._estimates_hulls:
            columns |= dict(zip(HULL_COLUMNS, detections.hulls.round(1).T, strict=True))
        if self.band_names[0] in self._calibration:
            columns["sigma0_db"] = self._compute_sigma0_db(detections)
        if self._peak_map:
            columns["likely_ambiguity"] = is_ambiguity = self._find_ambiguities(self._peak_map, detections)
            self.ambiguity_count = int(is_ambiguity.sum())
            if not self.config.keep_ambiguities:
                return detections[~is_ambiguity], {name: values[~is_ambiguity] for name, values in columns.items()}
        return detections, columns
