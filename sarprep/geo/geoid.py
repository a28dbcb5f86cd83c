"""The EGM96 geoid (NGA and NASA, public domain), on which the sea's surface lies.

`egm96.npy` has every fourth node of PROJ's `egm96_15.gtx`: int16 centimetres at each whole degree, in rows from 90° S
to 90° N and columns from 180° W to 180° E.
"""

from functools import cache
from pathlib import Path

import numpy as np


@cache
def _load_grid() -> np.ndarray:
    return np.load(Path(__file__).with_name("egm96.npy")) / 100


def compute_geoid_heights(lonlat: np.ndarray) -> np.ndarray:
    """Return the (n,) heights in metres of the geoid above the WGS 84 ellipsoid, by bilinear interpolation."""
    grid, x, y = _load_grid(), (lonlat[:, 0] + 180) % 360, np.clip(lonlat[:, 1] + 90, 0, 180)
    columns, rows = np.minimum(x.astype(int), 359), np.minimum(y.astype(int), 179)
    south, north = (
        grid[row, columns] + (x - columns) * (grid[row, columns + 1] - grid[row, columns]) for row in (rows, rows + 1)
    )
    return south + (y - rows) * (north - south)
