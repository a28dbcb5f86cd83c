"""One seeded scene gives the same pixels and the same ships in every product layout, unit and polarisation order."""

import itertools
from pathlib import Path

import cv2
import numpy as np
import pytest

import sartrain
from sarprep.products.discovery import find_products
from sarprep.products.opening import open_product
from tests.sarprep.geo.support import measure_distances_m
from tests.sarprep.products.layouts import ENCODERS, LAYOUT_WRITERS, compute_lonlat
from tests.sarprep.raster.support import get_full_window

# The other layouts define their units.
LAYOUTS_WITH_ANY_UNITS = ("hyp3", "dimap", "geotiff", "tiff", "netcdf")
POLARISATION_ORDERS = (("VV", "VH"), ("VH", "VV"), ("HH", "HV"), ("HV", "HH"))


def simulate_scene(seed, height=160, width=200):
    """Return co-polarised and cross-polarised sigma0, and the ships' centres. One ship lies on a tile's edge."""
    rng = np.random.default_rng(seed)
    centres = np.array([[100, 45], [40, 115], [160, 120]]) + rng.uniform(-4, 4, (3, 2))
    gain = np.ones((height, width), np.float32)
    for centre in centres:
        cv2.ellipse(gain, (centre - 0.5, (rng.uniform(18, 28), 5), rng.uniform(0, 180)), 150, cv2.FILLED)
    bands = [cv2.GaussianBlur(level * gain * rng.gamma(2, 1 / 2, gain.shape), (0, 0), 0.6) for level in (0.02, 0.003)]
    return bands, centres


def write_product(write_layout, directory, bands, units, polarisations):
    sigma0 = {polarisation: bands[polarisation[0] != polarisation[1]] for polarisation in polarisations}
    write_layout(Path(directory).absolute(), sigma0, units)
    return directory


@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_every_layout_gives_the_same_pixels_positions_and_date(write_layout):
    bands, centres = simulate_scene(LAYOUT_WRITERS.index(write_layout))
    all_units = list(ENCODERS) if any(name in write_layout.__name__ for name in LAYOUTS_WITH_ANY_UNITS) else ["power"]
    for index, (units, polarisations) in enumerate(itertools.product(all_units, POLARISATION_ORDERS)):
        (product,) = find_products(write_product(write_layout, f"set{index}", bands, units, polarisations))
        with open_product(product) as opened:
            opened.validate_for_search()
            assert opened.raster.band_names == tuple(sorted(polarisations, key=lambda name: name[0] != name[1]))
            ratios = opened.raster.read_power(get_full_window(opened.raster)) / bands
            np.testing.assert_allclose(ratios, np.median(ratios), rtol=0.04)  # digital numbers are rounded
            assert measure_distances_m(opened.georeference.to_lonlat(centres), compute_lonlat(centres)).max() < 1
            assert opened.start_time.isoformat().startswith(
                "2022-06-12T17:33:29" if opened.has_time_of_day else "2022-06-12"
            )


@pytest.mark.parametrize("seed", range(2))
def test_every_layout_gives_the_same_ships(seed):
    rng, (bands, centres) = np.random.default_rng(seed), simulate_scene(100 + seed)
    directories = [
        write_product(
            write, write.__name__, bands, str(rng.choice(list(ENCODERS))), rng.choice(POLARISATION_ORDERS).tolist()
        )
        for write in LAYOUT_WRITERS
    ]
    products = [product for directory in directories for product in find_products(directory)]
    predictions = sartrain.predict("ships", products, land="none")
    assert len(predictions) == len(directories)
    all_boxes = np.array([prediction.boxes[prediction.boxes[:, 0].argsort()] for prediction in predictions])
    assert abs((all_boxes[0, :, :2] + all_boxes[0, :, 2:]) / 2 - centres[centres[:, 0].argsort()]).max() < 3
    assert abs(all_boxes - all_boxes[0]).max() < 1
