"""Simulated seas with ships at known positions. They test geometry and masking, and do not measure accuracy."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pyproj
import shapely
from rasterio.transform import Affine

import sartrain
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.detection import detect_scene
from tests.support import write_file, write_tiff

UTM = "EPSG:32631"
OPEN_SEA = Affine(10, 0, 480_000, 0, -10, 5_900_000)  # the middle of the North Sea
DOVER = Affine(10, 0, 380_000, 0, -10, 5_668_000)  # land to the north-west
TO_LONLAT = pyproj.Transformer.from_crs(UTM, "EPSG:4326", always_xy=True)
UNIT_HULL = np.array([-1 - 1j, 0.7 - 1j, 1, 0.7 + 1j, -1 + 1j])


@cache
def open_ships():
    return sartrain.open_run("ships")


def detect(source, run=None, **options):
    return detect_scene(SceneConfig(run or open_ships(), device="cpu", **options), source)


def create_hull(length=30, beam=6, degrees=30):
    """Return (5, 2) x and y about the centre, rotated from the x axis towards the y axis."""
    points = (UNIT_HULL.real * length / 2 + 1j * UNIT_HULL.imag * beam / 2) * np.exp(1j * np.radians(degrees))
    return np.column_stack([points.real, points.imag])


def simulate_sea(height, width, centres=(), level=60, hull=None, gains=10, seed=0):
    """Return uint16 amplitudes. `level`, the sea's, may be a map; `gains` are the ships' amplitudes over it."""
    amplitude = np.ones((height, width), np.float32)
    for centre, gain in zip(centres, np.broadcast_to(gains, len(centres)).tolist(), strict=True):
        outline = (create_hull() if hull is None else hull) + centre - 0.5
        cv2.fillPoly(amplitude, [np.rint(16 * outline).astype("i4")], gain, shift=4)
    speckle = np.sqrt(np.random.default_rng(seed).standard_gamma(4, amplitude.shape, np.float32) / 4)
    return (cv2.GaussianBlur(amplitude * speckle, (0, 0), 0.6) * level).clip(1, 65535).astype(np.uint16)


def convert_to_lonlat(transform, pixels):
    return np.column_stack(TO_LONLAT.transform(*transform @ np.transpose(pixels)))


def write_scene(values, transform=OPEN_SEA, crs=UTM, name="scene.tif", **profile):
    return write_tiff(Path(name), values, crs=crs, transform=transform, **profile)


def write_rectangle(name, x0, y0, x1, y1):
    """Write a GeoJSON polygon, given in the pixels of `OPEN_SEA`."""
    ring = convert_to_lonlat(OPEN_SEA, [(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    return write_file(Path(name), shapely.to_geojson(shapely.Polygon(ring)))


def match_ships(result, centres, max_distance=6):
    """Return the sorted index of the ship at each detection. Fail if a detection is at none."""
    distances = np.linalg.norm(result.instances.centres[:, None] - np.array(centres), axis=2)
    assert (distances.min(axis=1) < max_distance).all(), result.instances
    return sorted(distances.argmin(axis=1).tolist())
