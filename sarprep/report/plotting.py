"""`sarprep plot`: a cache's figures for print."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sarprep.datasets.files import make_image_key
from sarprep.features.registry import FEATURES
from sarprep.report.figures import PRINT_PANEL_SIZE, check_figure_path, save_panel_grid, write_charts
from sarprep.report.panels import draw_feature_panels, draw_label_panel, draw_prior_panels, draw_tuning_surface
from sarprep.store.cache import Cache, open_cache
from sarprep.utils.errors import UserError, require_choice

FIGURE_KINDS = ("priors", "features", "surface")
DEFAULT_IMAGE_COUNT, MAX_IMAGE_COUNT = 3, 24


def resolve_image_indices(cache: Cache, names: str | Sequence[str], split: str) -> list[int]:
    """Return the indices of the images `names` or, if that is empty, of a few images of `split` that have objects."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        candidates = cache.get_nonempty_indices(split)
        if not len(candidates):
            raise UserError(f"The {split} split of {cache.url} has no objects. Name images with --image.")
        return np.unique(candidates[np.linspace(0, len(candidates) - 1, DEFAULT_IMAGE_COUNT).astype(int)]).tolist()
    if len(names) > MAX_IMAGE_COUNT:
        raise UserError(f"--image was given {len(names)} times; a figure holds at most {MAX_IMAGE_COUNT} images.")
    indices = []
    for name in names:
        key = make_image_key(name)
        matches = [name] if name in cache else [stored for stored in cache.names if make_image_key(stored) == key]
        if len(matches) != 1:
            hint = f"It could be {' or '.join(matches[:3])}" if matches else f"Its names are like {cache.names[0]!r}"
            raise UserError(f"{cache.url} has no image {name!r}. {hint}.")
        indices.append(cache[matches[0]].index)
    return indices


def plot(
    cache: str | os.PathLike[str] | Cache,
    kind: str,
    out: str | os.PathLike[str],
    images: str | Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> Path:
    """Draw a figure, and return its path.

    Args:
        cache: Its path or URL, or the result of `open_cache`.
        kind: "priors" for images beside both priors, "features" for their features, or "surface" for the IoU of
            each Eps × MinPts.
        out: A .png, .svg or .pdf file.
        images: Image names; by default three from the training split.
        overwrite: Replace `out` even if it was edited, or written by another program.
    """
    require_choice("kind", kind, FIGURE_KINDS)
    cache = open_cache(cache)
    path = check_figure_path(out, overwrite, cache.source_paths)
    if kind == "surface":
        if not cache.grid:
            raise UserError(f"{cache.url} was built with --eps and --min-pts. Run `sarprep tune-dbscan` on it first.")
        with write_charts(path, overwrite=overwrite) as (axes,):
            draw_tuning_surface(axes, cache)
        return path
    rows = {}
    for index in resolve_image_indices(cache, images, "train"):
        sample = cache[index]
        if kind == "priors":
            panels = draw_prior_panels(sample, PRINT_PANEL_SIZE)
        else:
            panels = draw_feature_panels(cache, index, cache.features or list(FEATURES), PRINT_PANEL_SIZE)
        rows[sample.name] = [draw_label_panel(sample, PRINT_PANEL_SIZE), *panels]
    save_panel_grid(path, rows, overwrite)
    return path
