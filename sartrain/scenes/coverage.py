"""Which part of a scene was searched, and with which parameters."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep.geometry.windows import Window
from sartrain.inference.skipping import CELL_SIZE
from sartrain.scenes.source import SceneSource, index_cells

if TYPE_CHECKING:
    import shapely


def _get_searched_cells(source: SceneSource) -> np.ndarray:
    searchable = source.get_searchable_cells(Window(0, 0, source.height, source.width))
    return source.has_data if searchable is None else source.has_data & searchable


def compute_searched_footprint(source: SceneSource) -> "shapely.Geometry | None":
    """Return the searched area in longitude and latitude, or None without a georeference."""
    header = source.header
    if header.georeference is None:
        return None
    from sarprep.geo.search_mask import compute_footprint

    cells = _get_searched_cells(source)
    return compute_footprint(header.georeference, cells, CELL_SIZE / source.zoom, header.height, header.width)


def _measure_masked_fractions(source: SceneSource) -> dict[str, float]:
    """Return the fraction of the scene that each cause left unsearched. Masked cells are not read."""
    whole, mask = Window(0, 0, source.height, source.width), source.mask
    in_area = searchable = np.ones_like(source.has_data)
    if mask:
        in_area, searchable = (grid[index_cells(grid, whole)] for grid in (mask.in_area, mask.searchable))
    causes = {"no_data": searchable & ~source.has_data, "outside_area": ~in_area, "land": in_area & ~searchable}
    return {cause: float(cells.mean()) for cause, cells in causes.items()}


def _find_unsearched_reason(source: SceneSource, searched: np.ndarray) -> str | None:
    """Return why no sea was searched, or None if some was. The shore alone does not count if the sea lacks data."""
    mask = source.mask
    if mask and not mask.searchable.any():
        return "land" if mask.in_area.any() else "outside_area"
    if mask and mask.land and mask.inland_distance_m is not None:
        is_sea = mask.searchable & (mask.inland_distance_m < -mask.land.buffer_m)
        is_sea = is_sea[index_cells(is_sea, Window(0, 0, source.height, source.width))]
        if is_sea.any() and not searched[is_sea].any():
            return "no_data"
    return None if searched.any() else "no_data"


def summarise_search(source: SceneSource) -> dict[str, Any]:
    """Return `SceneResult.search`."""
    header, land = source.header, source.mask.land if source.mask else None
    searched = _get_searched_cells(source)
    searched_fraction = float(searched.mean())
    pixel_size = searched_pixel_size = searched_km2 = masked_km2 = None
    if header.pixel_size is not None:
        pixel_size = header.pixel_size.round(2).tolist()
        searched_pixel_size = (header.pixel_size / source.zoom).round(2).tolist()
        ground_size = header.pixel_size
        if header.georeference:
            ground_size = header.georeference.compute_pixel_size(header.height, header.width)
        scene_km2 = header.height * header.width * float(np.prod(ground_size)) / 1e6
        searched_km2 = round(searched_fraction * scene_km2, 2)
        masked_km2 = {
            cause: round(fraction * scene_km2, 2) for cause, fraction in _measure_masked_fractions(source).items()
        }
    return {
        "band": " + ".join(source.band_names),
        "units": source.raster.units or "8-bit",
        "time": header.time.isoformat().replace("+00:00", "Z") if header.time else None,
        "has_time_of_day": source.product.has_time_of_day,
        "threshold": source.config.min_score,
        "pixel_size_m": pixel_size,
        "searched_pixel_size_m": searched_pixel_size,
        "searched_km2": searched_km2,
        "searched_share": round(searched_fraction, 4),
        "land": land.name if land else None,
        "masked_km2": masked_km2,
        "unsearched_reason": _find_unsearched_reason(source, searched),
        "ambiguity_count": source.ambiguity_count,
    }
