from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
from rasterio.transform import Affine

from sarprep.geometry.windows import Window
from sarprep.products.discovery import find_products
from sarprep.products.mosaics import merge_abutting_products
from sarprep.products.opening import open_product
from tests.support import write_file, write_tiff

TRANSFORM = Affine(10, 0, 480_005, 0, -10, 5_900_000)
AMPLITUDES = np.random.default_rng(0).rayleigh(60, (2, 90, 120)).clip(1).astype(np.uint16)


def write_tile(name, x0, y0, x1, y1, band=0, shift=0, dtype="u2"):
    transform = TRANSFORM @ Affine.translation(x0 + shift, y0)
    write_tiff(Path("in", name), AMPLITUDES[band, y0:y1, x0:x1].astype(dtype), crs="EPSG:32631", transform=transform)


@pytest.mark.parametrize("seed", range(5))
def test_tiles_of_any_names_give_the_whole_raster(seed):
    rng = np.random.default_rng(seed)
    columns, rows = ([0, rng.integers(10, 40), rng.integers(50, 80), side] for side in (120, 90))
    spans = list(product(pairwise(columns), pairwise(rows)))
    for number, ((x0, x1), (y0, y1)) in zip(rng.permutation(len(spans)), spans, strict=True):
        for band, polarisation in enumerate(("VV", "VH")):
            write_tile(f"part{number}_{polarisation}.tif", x0, y0, x1, y1, band)
    write_file(Path("in/bad.tif"), "not an image")
    _, mosaic = merge_abutting_products(find_products("in"))
    with open_product(mosaic) as opened:
        assert opened.raster.band_names == ("VV", "VH") and opened.transform == TRANSFORM[:6]
        np.testing.assert_array_equal(opened.raster.read_values(Window(0, 0, 90, 120)), AMPLITUDES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("east_2024-01-14.tif", {}),
        ("other/east.tif", {}),
        ("east.tif", {"shift": 1}),
        ("east.tif", {"shift": -1}),
        ("east.tif", {"dtype": "f4"}),
    ],
)
def test_other_dates_directories_grids_and_formats_stay_separate(name, options):
    write_tile("west.tif", 0, 0, 60, 90)
    write_tile(name, 60, 0, 120, 90, **options)
    assert len(merge_abutting_products(find_products("in"))) == 2
