"""Fitting of the priors' parameters on the stored training images."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sarprep.priors.brightness import compute_box_histograms, compute_foreground_levels, fit_brightness_interval
from sarprep.priors.parameters import ContrastFit, Grid
from sarprep.store.manifest import Fit
from sarprep.store.shards import Shard
from sarprep.store.training_split import Example, TrainingSplit
from sarprep.store.writer import Writer
from sarprep.utils.executor import Executor, iterate_until_cancelled
from sarprep.utils.hashing import hash_values

DEFAULT_EPS = [float(eps) for eps in range(1, 11)]
DEFAULT_MIN_PTS = list(range(1, 51))


def _read_examples(shard: Shard, examples: list[Example]) -> Iterator[tuple[np.ndarray, Example]]:
    return ((shard.read_array(*example.address), example) for example in iterate_until_cancelled(examples))


def _measure_box_levels(shard: Shard, examples: list[Example]) -> np.ndarray:
    histograms = [compute_box_histograms(image, example.boxes) for image, example in _read_examples(shard, examples)]
    return compute_foreground_levels(np.concatenate(histograms))


def _sum_grid_scores(shard: Shard, examples: list[Example], **grid_parameters: Any) -> Any:
    from sarprep.priors.grid import rasterize_outlines, score_image

    return sum(
        score_image(image, boxes, rasterize_outlines(image.shape, rings) if rings else None, **grid_parameters)
        for image, (_, boxes, rings) in _read_examples(shard, examples)
    )


def fit_contrast_prior(writer: Writer, executor: Executor, training: TrainingSplit) -> ContrastFit:
    """Return the contrast prior's rule: the stored one if `training` is unchanged."""
    previous = writer.previous.fit if writer.previous else None
    if previous and previous.contrast and previous.training_digest == training.digest:
        return previous.contrast
    return training.fit_contrast_prior(executor)


def fit_priors(
    writer: Writer,
    executor: Executor,
    training: TrainingSplit,
    cut_at_max: bool,
    contrast: ContrastFit | None,
    axes: tuple[list[float], list[int]] | None = None,
    fixed_cell: tuple[float, int] | None = None,
) -> Fit:
    """Fit the BDAM paper's prior, reusing stored results that are still valid.

    Args:
        writer: The transaction, with the previous fit.
        executor: Runs a task for each pack.
        training: The images to fit on.
        cut_at_max: Exclude pixels above the brightness interval.
        contrast: The contrast prior's fit, which is passed through.
        axes: The Eps and MinPts values to search; by default those of the previous search.
        fixed_cell: An Eps and a MinPts to use instead of a search.
    """
    previous = writer.previous.fit if writer.previous else None
    grid = previous.grid if previous else None
    axes = axes or ((grid.eps, grid.min_pts) if grid else (DEFAULT_EPS, DEFAULT_MIN_PTS))
    if previous and (previous.training_digest, previous.brightness.cut_at_max) != (training.digest, cut_at_max):
        previous = grid = None

    def map_over_packs(title: str, function: Callable[[Shard, list[Example]], Any]) -> list[Any]:
        tasks = [(len(examples), partial(function, shard, examples)) for shard, examples in training.examples]
        return executor.run_tasks(title, tasks)

    def compute_grid(eps: list[float], min_pts: list[int]) -> Grid:
        from sarprep.priors.grid import make_grid

        sums = map_over_packs("dbscan", partial(_sum_grid_scores, levels=brightness.levels, eps=eps, min_pts=min_pts))
        return make_grid(np.sum(sums, axis=0), eps, min_pts)

    def search_grid(eps: list[float], min_pts: list[int]) -> Grid:
        key = hash_values(training.digest, cut_at_max, eps, min_pts)
        return writer.load_or_compute(key, Grid, partial(compute_grid, eps, min_pts))

    if previous:
        brightness = previous.brightness
    else:
        levels = np.concatenate(map_over_packs("brightness", _measure_box_levels))
        brightness = fit_brightness_interval(levels, cut_at_max)
    if fixed_cell is None:
        if grid is None or (grid.eps, grid.min_pts) != axes:
            grid = search_grid(*axes)
        selection = grid.select_best_cell()
    elif previous and (previous.dbscan.eps, previous.dbscan.min_pts) == fixed_cell:
        selection = previous.dbscan
    else:
        selection = search_grid([fixed_cell[0]], [fixed_cell[1]]).select_best_cell()
    return Fit(
        training_digest=training.digest,
        brightness=brightness,
        dbscan=selection,
        tuned=fixed_cell is None,
        grid=grid,
        contrast=contrast,
    )
