"""Hull dimensions. A ship's echo is longer than its hull, and several times as wide."""

import numpy as np

from sartrain.scenes.contrast import ContrastImage
from sartrain.simulation.networks import HULL_CHIP_SIZE, estimate_hull_dimensions

HULL_COLUMNS = ("length_m", "length_low_m", "length_high_m", "beam_m")
NETWORK_PIXEL_SIZE_M = 10
# The pixel sizes for which the network holds: of the searched raster, and the largest of the file.
PIXEL_SIZE_RANGE_M, MAX_FILE_PIXEL_SIZE_M = (6.5, 15), 21


def can_estimate_hulls(pixel_size: np.ndarray | None, zoom: np.ndarray) -> bool:
    """Return whether the network holds for a file's `pixel_size` in metres, searched at `zoom`."""
    if pixel_size is None or pixel_size.max() > MAX_FILE_PIXEL_SIZE_M:
        return False
    return bool(PIXEL_SIZE_RANGE_M[0] <= (pixel_size / zoom).mean() <= PIXEL_SIZE_RANGE_M[1])


def estimate_hulls(image: ContrastImage, centres: np.ndarray, pixel_size_m: float) -> np.ndarray:
    """Return (n, 4) values of `HULL_COLUMNS` for the ships at `centres`."""
    if not len(centres):
        return np.zeros((0, len(HULL_COLUMNS)))
    points = centres.round().astype(int).clip(0, np.subtract(image.power.shape[:0:-1], 1))
    hulls = estimate_hull_dimensions(image.extract_db_chips(points, HULL_CHIP_SIZE))
    dimensions = np.column_stack([getattr(hulls, name) for name in HULL_COLUMNS]).astype(float)
    return dimensions * pixel_size_m / NETWORK_PIXEL_SIZE_M
