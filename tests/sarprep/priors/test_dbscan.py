import itertools

import numpy as np
import pytest
from sklearn.cluster import DBSCAN

from sarprep.priors.brightness import compute_box_histograms, compute_foreground_levels
from sarprep.priors.dbscan import compute_prior_map, compute_survival
from sarprep.priors.grid import make_grid, score_image
from sarprep.priors.parameters import Brightness, Grid, PriorRule
from sarprep.priors.reference import compute_reference_prior
from tests.support import create_speckled_image


@pytest.mark.parametrize("seed", range(60))
def test_prior_map_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    kept = rng.random(rng.integers(1, 40, 2)) < rng.choice([0, 0.02, 0.1, 0.5, 1])
    eps, min_pts = rng.choice([0.5, 1, 1.5, 2.3, 3, 5, 7.9, 50]), int(rng.integers(1, 30))
    expected = np.zeros_like(kept)
    if kept.any():
        expected[kept] = DBSCAN(eps=eps, min_samples=min_pts).fit(np.argwhere(kept)).labels_ >= 0
    actual = compute_prior_map(kept * np.uint8(200), PriorRule(levels=(200, 255), eps=eps, min_pts=min_pts))
    assert np.array_equal(actual, expected)


def test_stored_ssdd_priors_match_scikit_learn(ssdd_cache):
    for index in range(0, len(ssdd_cache), 80):
        assert np.array_equal(
            ssdd_cache[index].prior,
            compute_reference_prior(ssdd_cache[index].image, ssdd_cache.manifest.fit.rule),
        )


def test_saturated_pixels_are_kept_unless_cut_at_max():
    image = np.array([[229, 230, 254, 255]], np.uint8)
    for cut_at_max, expected in ((False, [0, 1, 1, 1]), (True, [0, 1, 1, 0])):
        levels = Brightness(median=242.1, max=254.8, low=229.4, cut_at_max=cut_at_max).levels
        assert compute_prior_map(image, PriorRule(levels=levels, eps=1, min_pts=1)).tolist() == [expected]


def test_grid_scores_match_scikit_learn():
    eps, min_pts, levels = [1.0, 1.5, 4.0], [1, 3, 9, 40], (90, 255)
    images = [
        (image, np.float32([box for _, box in objects])) for image, objects in map(create_speckled_image, range(4))
    ]
    grid = make_grid(sum(score_image(*pair, None, levels, eps, min_pts) for pair in images), eps, min_pts)
    for distance, count in itertools.product(eps, min_pts):
        ious, weights, kept = [], [], []
        for image, boxes in images:
            prior = compute_reference_prior(image, PriorRule(levels=levels, eps=distance, min_pts=count))
            ships = np.zeros_like(prior)
            for x0, y0, x1, y1 in boxes.astype(int):
                ships[y0:y1, x0:x1] = image[y0:y1, x0:x1] >= levels[0]
                kept.append(prior[y0:y1, x0:x1].any())
            ious.append((prior & ships).sum() / (prior | ships).sum())
            weights.append(len(boxes))
        cell = grid.cell(distance, count)
        assert (cell.iou, cell.ships_kept) == pytest.approx((np.average(ious, weights=weights), np.mean(kept)))


def test_best_cell_breaks_ties_by_eps_then_min_pts():
    scores = [[0.1, 0.5, 0.5], [0.5, 0.5, 0.2]]
    best = Grid(eps=[1, 2], min_pts=[1, 2, 3], iou=scores, ships_kept=scores, outline_iou=None).select_best_cell()
    assert (best.eps, best.min_pts) == (1, 2)


@pytest.mark.parametrize("seed", range(20))
def test_foreground_levels_match_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (6, 7), dtype=np.uint8) if seed else np.full((6, 7), 9, np.uint8)

    def compute_within_variance(level):
        return sum(part.var() * part.size for part in (pixels[pixels < level], pixels[pixels >= level]))

    bright = pixels[pixels >= min(np.unique(pixels)[1:], key=compute_within_variance, default=0)]
    actual = compute_foreground_levels(compute_box_histograms(pixels, np.float32([[0, 0, 7, 6]])))
    assert actual.tolist() == [[np.median(bright), bright.max()]]


def test_ssdd_fit_matches_the_documented_values(ssdd_cache):
    assert ssdd_cache.brightness.median == pytest.approx(242.1, abs=0.05)
    assert (ssdd_cache.dbscan.eps, ssdd_cache.dbscan.min_pts, round(ssdd_cache.dbscan.iou, 3)) == (3, 8, 0.790)
    paper_cell = ssdd_cache.grid.cell(5, 5)
    assert (round(paper_cell.iou, 3), round(paper_cell.ships_kept, 2)) == (0.762, 0.99)
    assert paper_cell.outline_iou == pytest.approx(0.294, abs=0.01)  # rasterisers differ on the boundary


@pytest.mark.parametrize("cap", [1, 7, 400])
@pytest.mark.parametrize("density", [0, 0.05, 0.6, 1])
def test_survival_at_several_eps_equals_brute_force(density, cap):
    kept = np.random.default_rng(0).random((23, 37)) < density
    points, eps = np.argwhere(kept), [0.5, 1, 1.5, 4, 4.2, 8, 30]
    squared_distances = ((points[:, None] - points) ** 2).sum(axis=2)
    for distance, survival in zip(eps, compute_survival(np.flatnonzero(kept), kept.shape, eps, cap), strict=True):
        is_neighbour = squared_distances <= distance**2
        expected = (is_neighbour * is_neighbour.sum(axis=1)).max(axis=1, initial=0).clip(max=cap)
        assert np.array_equal(survival, expected)


def test_survival_rejects_descending_eps():
    with pytest.raises(ValueError, match="ascending"):
        compute_survival(np.arange(4), (2, 2), [2.0, 1.0], 3)
