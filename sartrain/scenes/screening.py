"""Which cells of a window lie in open water, which are reported, and which the network has to see."""

from typing import NamedTuple

import cv2
import numpy as np

from sartrain.scenes.clutter import Clutter, average_neighbours, dilate_cells

SHORE_ZONE_M = 4000  # a harbour that is newer than the coastline may extend this far from it
OPEN_WATER_FRACTION = (0.55, 0.75)  # of the cells around an object; beside a quay it is about half
MIN_WATER_FRACTION = 0.2  # in a narrow dock
DOCK_CELLS = 5
MIN_SHORE_PEAK_DB = 18  # beside land, rocks, banks and fields reach this contrast
MIN_NETWORK_PEAK_DB = 12  # the network recognises no smaller object that is fainter
MIN_EXTENDED_CELLS = 3


class Surroundings(NamedTuple):
    """Grids of clutter cells that describe what lies around an object."""

    is_searched: np.ndarray  # an object may be centred here
    open_water_weight: np.ndarray  # from 0 beside land to 1 in open water
    shore_weight: np.ndarray  # from 0 to 1: how far the run's `shore_threshold` applies
    min_peak_db: np.ndarray  # the contrast that an object's peak needs, in a run with the classifier


def apply_ramp(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """Map `limits` linearly to 0 and 1, and clip."""
    return ((values - limits[0]) / (limits[1] - limits[0])).clip(0, 1)


def find_offshore_cells(inland_distance_m: np.ndarray, is_exact: bool) -> np.ndarray:
    """Return the cells that the land mask alone shows to be water."""
    return inland_distance_m < (0 if is_exact else -SHORE_ZONE_M)


def describe_surroundings(
    clutter: Clutter, searchable: np.ndarray | None, inland_distance_m: np.ndarray | None, is_exact: bool
) -> Surroundings:
    """Combine the pixels' evidence of land with the mask's.

    Args:
        clutter: The window's.
        searchable, inland_distance_m: The search mask's grids, on the clutter cells.
        is_exact: Whether the land mask is the user's own. The coastline may be off, and lacks newer harbours.
    """
    water_fraction = clutter.compute_water_fraction()
    open_water_weight = apply_ramp(water_fraction, OPEN_WATER_FRACTION) * ~dilate_cells(clutter.is_textured, 3)
    is_searched = np.ones(water_fraction.shape, bool) if searchable is None else searchable
    is_beside_land, shore_weight = open_water_weight == 0, np.zeros_like(open_water_weight)
    if inland_distance_m is None:
        is_beside_land &= water_fraction < OPEN_WATER_FRACTION[1]  # texture alone may be that of a rough sea
    else:
        is_offshore = find_offshore_cells(inland_distance_m, is_exact)
        is_beside_land &= ~is_offshore
        if not is_exact:
            is_afloat = np.maximum(water_fraction, clutter.compute_water_fraction(DOCK_CELLS)) >= MIN_WATER_FRACTION
            is_searched, shore_weight = is_searched & (is_afloat | is_offshore), 1 - open_water_weight
    min_peak_db = np.where(is_beside_land, np.float32(MIN_SHORE_PEAK_DB), -np.inf)
    return Surroundings(is_searched, open_water_weight, shore_weight, min_peak_db)


def merge_clutter_cells(grid: np.ndarray) -> np.ndarray:
    """Return a grid of clutter cells on the engine's cells, which are twice as large, as the maximum of each."""
    return dilate_cells(np.pad(grid, (0, 1), "edge"), 2)[1::2, 1::2]


def select_network_cells(
    clutter: Clutter, surroundings: Surroundings, in_core: np.ndarray, has_classifier: bool
) -> np.ndarray:
    """Return the clutter cells around which the network runs.

    Args:
        clutter, surroundings: The window's.
        in_core: The cells whose objects this window reports. Echoes that lie outside them are left to its neighbours.
        has_classifier: Whether faint specks in open water are left to the classifier.
    """
    selected = clutter.is_candidate & dilate_cells(surroundings.is_searched, 3)
    if has_classifier:
        is_extended = average_neighbours(clutter.is_candidate, clutter.has_data, 3) >= MIN_EXTENDED_CELLS / 9
        selected &= (clutter.peak_db >= MIN_NETWORK_PEAK_DB) | is_extended
        selected &= clutter.peak_db >= surroundings.min_peak_db
    if selected.any() and not in_core.all():
        echo_count, echoes = cv2.connectedComponents(dilate_cells(selected, 3).view(np.uint8))
        selected &= (np.bincount(echoes[in_core], minlength=echo_count) > 0)[echoes.astype(np.int32, copy=False)]
    return selected
