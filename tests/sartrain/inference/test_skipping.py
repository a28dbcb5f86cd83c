import numpy as np
import pytest

import sartrain
from sartrain.inference.engine import Engine
from sartrain.inference.skipping import (
    CELL_SIZE,
    MARGIN_CELLS,
    PackedRegions,
    compute_cell_peaks,
    find_contrasting_cells,
    find_regions,
    fit_skip_threshold,
    select_regions,
)
from sartrain.inference.tiling import ArraySource, Tiler
from sartrain.runs.backends import create_backend
from sartrain.structures.instances import Instances
from tests.sartrain.scenes.support import simulate_sea


@pytest.mark.parametrize("seed", range(20))
def test_packing_copies_each_selected_cell_with_its_margin_once(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(1, 256, (1, *rng.integers(40, 700, 2)), np.uint8)
    peaks = (rng.random(-(-np.array(image.shape[1:]) // CELL_SIZE)) < rng.uniform(0, 0.02)).astype("f4")
    packed = PackedRegions.from_regions(find_regions(peaks > 0.5))
    coverage, canvas = np.zeros(image.shape[1:], int), packed.pack(image)
    for x0, y0, x1, y1 in packed.regions:
        coverage[y0:y1, x0:x1] += 1
    assert coverage.max() <= 1 and np.count_nonzero(canvas) == coverage.sum()
    margin = CELL_SIZE * MARGIN_CELLS
    for y, x in CELL_SIZE * np.argwhere(peaks):
        assert coverage[max(y - margin, 0) : y + CELL_SIZE + margin, max(x - margin, 0) : x + CELL_SIZE + margin].all()
    points = np.argwhere(canvas[0])[::97, ::-1]
    x, y = packed.unpack(Instances(np.hstack([points, points + 1]).astype("f4"))).boxes[:, :2].astype(int).T
    assert np.array_equal(image[0, y, x], canvas[0, points[:, 1], points[:, 0]])


def create_examples(object_level, clutter_fraction=0):
    """Return the cell peaks, boxes and labels of ten images, each with one object."""
    rng, examples = np.random.default_rng(0), []
    for _ in range(10):
        image, (x, y) = rng.normal(40, 4, (384, 384)), rng.integers(0, 350, 2)
        image[rng.random(image.shape) < clutter_fraction] = 255
        image[y : y + 10, x : x + 30] = object_level
        boxes = np.array([[x, y, x + 30, y + 10]])
        examples.append((compute_cell_peaks(image.clip(0, 255).astype(np.uint8)), boxes, np.zeros(1, int)))
    return examples


def fit_threshold(examples):
    return fit_skip_threshold(examples, [peaks for peaks, _, _ in examples])


def test_fitted_threshold_keeps_the_faintest_class_or_is_none():
    bright, faint = create_examples(250), create_examples(110)
    assert 0 < fit_threshold(faint) < (110 - 40) / 60 < fit_threshold(bright)
    rare_class = [(peaks, boxes, labels + 1) for peaks, boxes, labels in faint[:1]]
    assert fit_threshold(bright * 40 + rare_class) == fit_threshold(faint)
    assert fit_threshold(create_examples(20)) is None  # darker than the background
    assert fit_threshold(create_examples(110, clutter_fraction=0.1)) is None  # nothing to skip


def test_small_image_is_searched_whole():
    assert select_regions(np.zeros((4, 6), bool)) is None
    assert select_regions(np.zeros((20, 30), bool)) == []


def test_skipping_gives_the_dense_detections_from_a_fraction_of_the_pixels(monkeypatch):
    run, centres = sartrain.open_run("ships"), [(90 + 160 * index, 80 + 140 * index) for index in range(6)]
    image = simulate_sea(900, 1000, centres, level=25, gains=np.linspace(5, 10, 6)).clip(0, 255).astype(np.uint8)
    backend, pixel_counts = create_backend(run, "cpu"), []
    detect = backend.detect

    def count_pixels(tiles, *args):
        pixel_counts.append(sum(tile.planes.size for tile in tiles))
        return detect(tiles, *args)

    def search(pixels, dense):
        return Engine(backend, Tiler(run.settings, run.fitted, dense=dense)).detect([ArraySource(pixels)], 0.2)[0]

    monkeypatch.setattr(backend, "detect", count_pixels)
    skipped, dense = search(image, dense=False), search(image, dense=True)
    assert sum(pixel_counts[:-1]) < image.size / 4 and pixel_counts[-1] == image.size
    assert len(skipped) == len(dense) == len(centres)
    skipped, dense = (detections[np.argsort(detections.boxes[:, 0])] for detections in (skipped, dense))
    np.testing.assert_allclose(skipped.boxes, dense.boxes, atol=1.5)
    np.testing.assert_allclose(skipped.scores, dense.scores, atol=0.06)
    pixel_counts.clear()
    assert not len(search(np.full((300, 300), 30, np.uint8), dense=False)) and not pixel_counts


def test_score_in_an_8_bit_image_does_not_depend_on_distant_ships():
    run, centres = sartrain.open_run("ships"), [(90 + 160 * index, 80 + 140 * index) for index in range(6)]
    crowded = simulate_sea(900, 1000, centres, level=25, gains=np.linspace(5, 10, 6)).clip(0, 255).astype(np.uint8)
    alone = simulate_sea(900, 1000, [], level=25).clip(0, 255).astype(np.uint8)
    alone[:160, :190] = crowded[:160, :190]
    engine = Engine(create_backend(run, "cpu"), Tiler(run.settings, run.fitted))
    expected, actual = engine.detect([ArraySource(alone), ArraySource(crowded)], 0.2)
    assert len(expected) == 1 and len(actual) == len(centres)
    assert actual.scores[actual.boxes[:, 0].argmin()] == expected.scores[0]


@pytest.mark.parametrize("seed", range(5))
def test_split_coast_gives_each_ship_once_and_complete(seed):
    rng, peaks = np.random.default_rng(seed), np.zeros((64, 64))
    rows = np.arange(64)
    peaks[rows, (rows * rng.uniform(0.6, 1)).astype(int)] = 1
    centres = 16 * np.argwhere(peaks)[2:-2:4, ::-1] + rng.integers(0, 16, (15, 2))
    ships = np.hstack([centres - 24, centres + 24]).clip(0).astype(np.float32)
    (packed,) = select_regions(peaks > 0.5, half_length=24)
    assert packed.height * packed.width < 0.5 * 1024**2

    boxes = []  # of a detector that reports whichever part of a ship a region contains
    for region, origin in zip(packed.regions, packed.origins, strict=True):
        parts = ships.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))
        boxes += list(parts[(parts[:, 2:] > parts[:, :2]).all(axis=1)] + np.tile(origin - region[:2], 2))
    detections = packed.unpack(Instances(np.array(boxes), np.ones(len(boxes)), np.zeros(len(boxes), int)))
    assert len(boxes) > len(ships) and sorted(detections.boxes.tolist()) == sorted(ships.tolist())


def test_threshold_follows_a_bright_smooth_sea_below_the_fitted_one():
    image = np.random.default_rng(0).normal(150, 12, (1, 320, 320))
    image[0, 100:106, 98:110] = 255
    pixels = image.clip(0, 255).astype(np.uint8)
    assert compute_cell_peaks(pixels[0]).max() < 0.8
    assert np.argwhere(find_contrasting_cells(pixels, 0.8)).tolist() == [[6, 6]]
