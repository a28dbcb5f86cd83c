"""A simulated scene, so that `predict` can be tried without a download. It is no measure of accuracy."""

from pathlib import Path

import cv2
import numpy as np
import rasterio
from rasterio.transform import Affine

from sarprep.datasets.demo import LOOK_COUNT, make_ship_outline
from sarprep.geo.georeference import Georeference
from sarprep.geo.projection import LocalProjection
from sarprep.geo.search_mask import GSHHG_LAND, SearchMask

HEIGHT, WIDTH, PIXEL_SIZE_M = 1000, 1500, 10
CRS, TRANSFORM = "EPSG:32631", Affine(PIXEL_SIZE_M, 0, 380_000, 0, -PIXEL_SIZE_M, 5_668_000)  # off Dover
SHIP_COUNT = 24
MIN_SHORE_DISTANCE_M = 600
SEA_AMPLITUDE, LAND_AMPLITUDE, HULL_AMPLITUDE = 60, 170, 700


def write_demo_scene(directory: Path) -> Path:
    """Write a GeoTIFF of amplitudes with speckled sea, land inside the real coastline, and ships. Return its path."""
    rng, path = np.random.default_rng(0), directory / "demo.tif"
    with rasterio.open(path, "w", "GTiff", WIDTH, HEIGHT, 1, CRS, TRANSFORM, "uint16") as dataset:
        georeference = Georeference.from_dataset(dataset)
        assert georeference
        mask = SearchMask(LocalProjection(georeference, HEIGHT, WIDTH), np.ones(2), PIXEL_SIZE_M, GSHHG_LAND, None)
        inland_distance = mask.inland_distance_m
        assert inland_distance is not None
        land_texture = cv2.resize(rng.lognormal(0, 0.3, (HEIGHT // 12, WIDTH // 12)), (WIDTH, HEIGHT))
        amplitude = np.where(inland_distance > 0, LAND_AMPLITUDE * land_texture, SEA_AMPLITUDE)
        grid_points = 50 + 100 * np.argwhere(inland_distance[50::100, 50::100] < -MIN_SHORE_DISTANCE_M)[:, ::-1]
        for centre in rng.permutation(grid_points)[:SHIP_COUNT] + rng.uniform(-25, 25, (SHIP_COUNT, 2)):
            outline = make_ship_outline(rng.uniform(7, 18)) * np.exp(1j * rng.normal(-0.7, 0.5)) + complex(*centre)
            vertices = np.rint(np.column_stack([outline.real, outline.imag])).astype(np.int32)
            cv2.fillPoly(amplitude, [vertices], (HULL_AMPLITUDE,))
        speckle = np.sqrt(rng.gamma(LOOK_COUNT, 1 / LOOK_COUNT, amplitude.shape))
        dataset.write((cv2.GaussianBlur(amplitude * speckle, (0, 0), 0.6) + 1).astype(np.uint16), 1)
    return path
