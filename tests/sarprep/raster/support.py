"""Speckled backscatter with one bright ship, and the documented grey rule as an oracle."""

from pathlib import Path

import numpy as np
import rasterio

from sarprep.geometry.windows import Window
from sarprep.products.opening import open_raster
from sarprep.raster.radiometry import GreyRule, apply_band_and_units
from tests.support import write_tiff

_RNG = np.random.default_rng(0)
SHIP_GAIN = np.ones((48, 64))
SHIP_GAIN[10:18, 20:40] = 200
VV, VH = (level * SHIP_GAIN * _RNG.gamma(4, 0.25, SHIP_GAIN.shape) for level in (0.01, 0.002))
VV_DB, VH_DB = 10 * np.log10([VV, VH])
ANGLE = np.broadcast_to(np.linspace(38, 39, 64), VV.shape)
MASK = (SHIP_GAIN > 1) + 1.0
COMPLEX = 300 * np.sqrt(SHIP_GAIN) * (_RNG.normal(size=VV.shape) + 1j * _RNG.normal(size=VV.shape))
AMPLITUDE = np.rint(abs(COMPLEX) + 1).astype(np.uint16)


def get_full_window(raster):
    return Window(0, 0, raster.height, raster.width)


def read_grey(source, band=None, units=None):
    with open_raster(source, *apply_band_and_units(GreyRule(), band, units)) as raster:
        return raster.read_grey(get_full_window(raster)).astype(int)


def assert_grey_of(grey, power, reference=None):
    power = power.astype(float)
    expected = 255 * np.sqrt(power / (power + 64 * (reference or np.median(power[power > 0]))))
    assert abs(grey - np.rint(expected)).max() <= 1


def write_bands(bands, names=(), dtype="f4", path="stack.tif", **profile):
    path = write_tiff(Path(path), np.array(bands, dtype), **profile)
    with rasterio.open(path, "r+") as dataset:
        for number, name in enumerate(names, 1):
            dataset.set_band_description(number, name)
    return path
