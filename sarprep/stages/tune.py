"""`sarprep tune-dbscan`: a new grid search, after which the prior maps are rewritten if the selection changed."""

import os
import re
from collections.abc import Iterable

from sarprep.priors.parameters import MAX_MIN_PTS, check_grid_axes
from sarprep.stages.derived_layers import write_derived_layers
from sarprep.stages.fitting import DEFAULT_EPS, DEFAULT_MIN_PTS, fit_priors
from sarprep.store.cache import Cache, open_cache
from sarprep.store.manifest import read_manifest
from sarprep.store.tables import group_sizes_by_pack
from sarprep.store.training_split import TrainingSplit
from sarprep.store.writer import open_writer
from sarprep.utils.errors import UserError
from sarprep.utils.executor import open_executor

MAX_CELL_COUNT = 100_000
_NUMBER_PATTERN = r"\s*(\d*\.?\d+)\s*"


def parse_axis(axis: str | Iterable[float]) -> list[float]:
    """Return the sorted values of `axis`, which is a list or a string such as "1-10", "1.5,3" or "1-3:0.5"."""
    if not isinstance(axis, str):
        return sorted(set(map(float, axis)))
    values = set()
    for term in axis.split(","):
        if not (match := re.fullmatch(f"{_NUMBER_PATTERN}(?:-{_NUMBER_PATTERN}(?::{_NUMBER_PATTERN})?)?", term)):
            raise UserError(f"Cannot parse {term!r}. Write values and ranges like 5, 1-10, 1.5,3 or 1-3:0.5.")
        first, last, step = float(match[1]), float(match[2] or match[1]), float(match[3] or 1)
        if not 0 <= last - first < step * MAX_MIN_PTS:
            raise UserError(f"The range {term!r} must ascend, in at most {MAX_MIN_PTS:,} steps.")
        values |= {round(first + index * step, 6) for index in range(int((last - first) / step + 1e-9) + 1)}
    return sorted(values)


def tune_dbscan(
    cache: str | os.PathLike[str] | Cache,
    eps: str | Iterable[float] = DEFAULT_EPS,
    min_pts: str | Iterable[int] = DEFAULT_MIN_PTS,
    scheduler: str | None = None,
) -> Cache:
    """Score every Eps × MinPts on the training split, and store the grid, the best cell and its priors.

    Args:
        cache: Its path or URL, or the result of `open_cache`.
        eps: The distances, as a list or a string such as "1-10", "1.5,3" or "1-3:0.5".
        min_pts: The counts, in the same form.
        scheduler: The address of a dask.distributed cluster to run on.

    Returns:
        The cache, opened, with the new `grid` and `dbscan`.
    """
    distances, counts = parse_axis(eps), parse_axis(min_pts)
    check_grid_axes(distances, counts)
    if len(distances) * len(counts) > MAX_CELL_COUNT:
        raise UserError(f"The grid exceeds the limit of {MAX_CELL_COUNT:,} cells. Narrow --eps or --min-pts.")
    location = open_cache(cache).location
    with open_executor(scheduler) as executor, open_writer(location) as writer:
        manifest = read_manifest(location)  # read again under the lock
        images, boxes, slots = (manifest.read_table(location, name) for name in ("images", "boxes", "slots"))
        for layer in manifest.layers.values():
            for shard in writer.find_missing_shards(layer, manifest.packs.values()):
                raise shard.find_damage() or location.make_damage_error(shard.data_file, "is missing")
        training = TrainingSplit(location, images, boxes, manifest.packs)
        axes = distances, [int(count) for count in counts]
        fit = fit_priors(writer, executor, training, manifest.fit.brightness.cut_at_max, manifest.fit.contrast, axes)
        layers = manifest.layers | fit.layers
        write_derived_layers(writer, executor, layers, group_sizes_by_pack(slots), None)
        writer.commit(manifest.model_copy(update={"fit": fit, "layers": layers}))
    return Cache(location)
