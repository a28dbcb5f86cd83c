import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import block_reduce
from sklearn.cluster import DBSCAN

from sarprep.priors.contrast import compute_contrast_prior, compute_local_contrast, compute_peak_contrast
from sarprep.priors.grid import rasterize_outlines
from sarprep.priors.parameters import ContrastRule


def create_sea_image(seed, height, width, level=30):
    return np.random.default_rng(seed).rayleigh(level, (height, width)).clip(1, 255).astype(np.uint8)


def test_local_contrast_matches_its_definition():
    image = (create_sea_image(0, 320, 400) * np.linspace(0.5, 1.5, 400)).astype(np.uint8)
    cells = ndimage.median_filter(block_reduce(image, 16, np.mean).round(), 15, mode="mirror")
    background = np.kron(cells, np.ones((16, 16)))
    smoothed = ndimage.uniform_filter(image.astype(float), 3, mode="mirror").round()
    assert compute_local_contrast(image) == pytest.approx((smoothed - background) / (background + 20), abs=1e-6)


@pytest.mark.parametrize("seed", range(30))
def test_peak_contrast_and_prior_match_scikit_image_and_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    image = create_sea_image(seed, *rng.choice([1, 2, 15, 16, 33, 90], 2), level=rng.choice([3, 30, 120]))[:, ::-1]
    image.flags.writeable = False
    contrast = compute_local_contrast(image)
    assert (contrast.dtype, contrast.shape) == (np.float32, image.shape)
    for cell in (16, 32):
        peaks = compute_peak_contrast(image, cell)
        assert peaks.dtype == np.float32 and np.array_equal(peaks, block_reduce(contrast, cell, np.max, -np.inf))
    rule = ContrastRule(threshold=rng.choice([0, 0.1, 0.2, 20]), eps=rng.choice([1, 2.5]), min_pts=rng.integers(1, 9))
    expected = contrast > rule.threshold
    if expected.any():
        expected[expected] = DBSCAN(rule.eps, min_samples=rule.min_pts).fit(np.argwhere(expected)).labels_ >= 0
    assert np.array_equal(compute_contrast_prior(image, rule), expected)


def test_no_data_border_does_not_raise_the_contrast():
    image = create_sea_image(0, 400, 600)
    baseline = compute_peak_contrast(image, 32).max()
    image[:200] = image[:, :310] = 0
    assert compute_peak_contrast(image, 32).max() < 1.2 * baseline


def test_ship_on_a_black_background_is_in_the_prior():
    image = np.zeros((300, 300), np.uint8)
    image[100:140, 100:220] = 200
    assert compute_contrast_prior(image, ContrastRule(threshold=2, eps=2, min_pts=5))[100:140, 100:220].all()


def test_contrast_prior_has_a_higher_outline_iou_on_ssdd(ssdd_cache):
    ious = {"prior": [], "contrast": []}
    for index in ssdd_cache.get_split_indices("val"):
        rows = ssdd_cache.objects.get_counted_rows(index)
        ships = rasterize_outlines(
            ssdd_cache.sizes[index], [ring for row in rows for ring in ssdd_cache.objects.get_outline(row)]
        )
        for layer, values in ious.items():
            prior = ssdd_cache.read_layer(layer, index)
            values += [(prior & ships).sum() / (prior | ships).sum()] * len(rows)
    assert np.mean(ious["contrast"]) > 1.6 * np.mean(ious["prior"])
