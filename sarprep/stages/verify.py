"""`sarprep verify`: a check of every stored byte, and of a sample of prior maps against scikit-learn."""

import os
from functools import partial
from typing import Any

import numpy as np

from sarprep.priors.parameters import ContrastRule, PriorRule
from sarprep.store.cache import Cache
from sarprep.store.location import Location
from sarprep.store.manifest import find_backup_damage, read_manifest
from sarprep.store.shards import Shard, estimate_bytes_per_pixel
from sarprep.store.tables import read_table_file
from sarprep.store.writer import find_group_damage, record_damage
from sarprep.utils.errors import DamagedCacheError
from sarprep.utils.executor import Executor, open_executor

MAX_CROP_SIDE = 1024
# scikit-learn visits each kept pixel in Python, and holds all its neighbours in memory.
MAX_KEPT_PIXELS, MAX_NEIGHBOUR_PAIRS = 20_000, 2e6


def _matches_reference(name: str, image_shard: Shard, prior_shard: Shard, address: tuple[int, int, int]) -> bool:
    from sarprep.priors.contrast import compute_local_contrast
    from sarprep.priors.reference import compute_reference_prior

    image, prior, side = image_shard.read_array(*address), prior_shard.read_array(*address), MAX_CROP_SIDE
    if name == "contrast":
        contrast_rule = ContrastRule(**prior_shard.layer.parameters)
        image, rule = (compute_local_contrast(image) > contrast_rule.threshold).view(np.uint8), contrast_rule.mask_rule
    else:
        rule = PriorRule(**prior_shard.layer.parameters)
    margin = 2 * int(rule.eps)  # a pixel's result depends on nothing farther away
    max_kept_pixels = min(MAX_KEPT_PIXELS, MAX_NEIGHBOUR_PAIRS / (np.pi * rule.eps**2))
    while side > 32 and np.count_nonzero(image[:side, :side] >= rule.levels[0]) > max_kept_pixels:
        side //= 2
    expected = compute_reference_prior(image[: side + margin, : side + margin], rule)
    return np.array_equal(prior[:side, :side], expected[:side, :side])


def _find_prior_damage(cache: Cache, maps: list[tuple[str, int]], executor: Executor) -> list[DamagedCacheError]:
    """Return an error for each of `maps`, a layer name and an image index, that differs from scikit-learn's."""
    tasks, errors = [], []
    for name, index in maps:
        image_shard, prior_shard = cache.get_shard("image", index), cache.get_shard(name, index)
        tasks.append((1, partial(_matches_reference, name, image_shard, prior_shard, cache.get_address(index))))
        reason = f"differs from scikit-learn for {cache.names[index]}"
        errors.append(cache.location.make_damage_error(prior_shard.data_file, reason))
    return [error for error, matches in zip(errors, executor.run_tasks("priors", tasks), strict=True) if not matches]


def _make_result(location: Location, errors: list[DamagedCacheError], **counts: int) -> dict[str, Any]:
    damage = [{"file": error.file, "fault": error.reason} for error in errors]
    return {"cache": location.url, "ok": not errors, **counts, "damage": damage}


def verify(cache: str | os.PathLike[str] | Cache, sample: int = 8, scheduler: str | None = None) -> dict[str, Any]:
    """Check every stored byte, and some prior maps against scikit-learn. The next `build` repairs any damage.

    Args:
        cache: Its path or URL, or the result of `open_cache`.
        sample: The number of images whose prior maps are checked. Of a large or bright image, a corner is checked.
        scheduler: The address of a dask.distributed cluster to run on.

    Returns:
        `ok`, the `damage` as a list of each `file` and its `fault`, and the numbers of `shards` and `priors_checked`.
    """
    location = cache.location if isinstance(cache, Cache) else Location(cache)
    try:
        manifest = read_manifest(location)
    except DamagedCacheError as error:  # the build that repairs it checks every shard
        return _make_result(location, [error], shards=0, priors_checked=0)
    errors = find_group_damage(location, manifest) + find_backup_damage(location)
    for file in manifest.tables.values():
        try:
            read_table_file(location, file)
        except DamagedCacheError as error:
            errors.append(error)
    tasks = [
        (pack.pixel_count * estimate_bytes_per_pixel(name, layer), Shard(location, layer, pack).find_damage)
        for name, layer in manifest.layers.items()
        for pack in manifest.packs.values()
    ]
    maps = []
    with open_executor(scheduler) as executor:
        errors += filter(None, executor.run_tasks("checksums", tasks))
        if not errors:
            reader = Cache(location)
            indices = np.random.default_rng(0).permutation(len(reader))[: max(sample, 0)].tolist()
            maps = [(name, index) for name in manifest.fit.layers for index in indices]
            errors += _find_prior_damage(reader, maps, executor)
    if errors:
        record_damage(location, [error.file for error in errors])
    return _make_result(location, errors, shards=len(tasks), priors_checked=len(maps))
