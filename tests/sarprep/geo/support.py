"""Georeferences with known positions, and a circular orbit solved by brute force as an oracle."""

from datetime import datetime

import numpy as np
import pyproj
import rasterio
from rasterio.transform import Affine
from scipy.optimize import brentq
from scipy.spatial.transform import Rotation

from sarprep.geo.georeference import Georeference
from sarprep.geo.projection import LocalProjection

GEOD = pyproj.Geod(ellps="WGS84")
TO_ECEF = pyproj.Transformer.from_crs(4979, 4978, always_xy=True)
FIRST_LINE_TIME = datetime(2022, 6, 12, 17, 33, 29, 384150)


def measure_distances_m(first, second):
    return GEOD.inv(*np.transpose(first), *np.transpose(second))[2]


def create_projection(longitude, latitude, side=400, pixel_size_m=10):
    """Return the projection of a square, north-up scene with this centre."""
    crs = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    transform = Affine.scale(pixel_size_m, -pixel_size_m) @ Affine.translation(-side / 2, -side / 2)
    with rasterio.open("scene", "w+", "MEM", side, side, 1, crs, transform, "uint8") as dataset:
        return LocalProjection(Georeference.from_dataset(dataset), side, side)


def compute_satellite_position(seconds):
    """Return the Earth-fixed position on a Sentinel-1-like orbit that ascends past the North Sea at 0 s."""
    rotation = Rotation.from_euler("zxz", [53 + 0.06077 * seconds, 98.18, 9 - 0.004178 * seconds], degrees=True)
    return rotation.apply([7_070_000, 0, 0])


def compute_satellite_velocity(seconds):
    return (compute_satellite_position(seconds + 0.01) - compute_satellite_position(seconds - 0.01)) / 0.02


def create_state_vectors():
    return tuple((t, *compute_satellite_position(t), *compute_satellite_velocity(t)) for t in range(-60, 90, 10))


def solve_zero_doppler(lonlat, height_m=0, target_velocity=(0, 0, 0)):
    """Return the seconds at which a target's range rate is zero, and its slant range then."""
    target = np.array(TO_ECEF.transform(*lonlat, height_m))

    def compute_doppler(seconds):
        return (compute_satellite_position(seconds) - target) @ (compute_satellite_velocity(seconds) - target_velocity)

    seconds = brentq(compute_doppler, -200, 200)
    return seconds, np.linalg.norm(compute_satellite_position(seconds) - target)
