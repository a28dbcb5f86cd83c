"""The record that a fit starts from: a new one for its data and overrides, or the stored one of a resumed run."""

from pathlib import Path
from typing import Any

import torch

from sarprep import UserError
from sarprep.utils.hashing import hash_values
from sartrain.config.maritime import infer_maritime
from sartrain.config.sections import GREY_BANDS, Plugin, split_names
from sartrain.config.settings import Settings, parse_settings
from sartrain.data.training_data import TrainingData, get_cache_name
from sartrain.runs.plugins import attach_plugins
from sartrain.runs.provenance import compute_corners_digest, compute_data_digest
from sartrain.runs.record import Baseline, RunRecord, read_record
from sartrain.runs.run import Run
from sartrain.training.fine_tuning import (
    get_fine_tuning_defaults,
    inherit_fine_tuned,
    is_fine_tuning,
    limit_optimization,
)
from sartrain.training.recipes import resolve_settings
from sartrain.training.statistics import compute_training_statistics, fit_parameters, has_oriented_boxes
from sartrain.training.transfer import get_inherited_settings, inherit_fitted

# `speedup` may change on resuming, and `attach_plugins` checks the plug-ins.
UNCOMPARED_SETTINGS = ("speedup", "model_plugin", "attention_plugin")


def get_data_defaults(data: TrainingData) -> dict[str, Any]:
    """Return the settings whose defaults come from the caches."""
    cache = data.main_cache
    bands = [name for name in cache.band_names if all(name in other.band_names for other in data.caches)]
    return {
        "bands": ",".join(bands) if len(bands) > 1 else GREY_BANDS,
        "pixel_size": cache.pixel_size_m,
        "maritime": infer_maritime(data.classes),
    }


def _check_data_supports(settings: Settings, data: TrainingData) -> None:
    if settings.is_oriented and not has_oriented_boxes(data):
        raise UserError(
            f"--boxes oriented requires rotated labels or outlines, and no training object of {data.main_cache.url} "
            "has one. If the dataset has them, run `sarprep build` on it again."
        )
    if settings.oriented_only and not (settings.is_oriented and set(settings.oriented_only) <= set(data.names[1:])):
        raise UserError(
            f"Cannot use {','.join(settings.oriented_only)!r} for oriented_only. It requires --boxes oriented, and "
            f"names caches after the first: {', '.join(data.names[1:]) or 'this fit has none'}."
        )
    if settings.bands == GREY_BANDS:
        return
    bands = split_names(settings.bands)
    for cache in data.caches:
        if not bands or not set(bands) <= set(cache.band_names):
            choices = ", ".join([*cache.band_names, GREY_BANDS])
            raise UserError(f"Cannot use {settings.bands!r} for bands: {cache.url} has {choices}.")


def create_record(
    data: TrainingData, overrides: dict[str, Any], device: torch.device, previous_run: Run | None
) -> RunRecord:
    """Return the record of a new run. `previous_run` is that of --init."""
    inherited = get_inherited_settings(previous_run.attach_plugins(), overrides) if previous_run else {}
    if not has_oriented_boxes(data):
        inherited.pop("boxes", None)
    defaults, requested = get_data_defaults(data), parse_settings(inherited | overrides)
    statistics = compute_training_statistics(data, requested.train_share)
    fine_tuned = previous_run if previous_run and is_fine_tuning(previous_run.record, requested, data.classes) else None
    if fine_tuned:
        pixel_size = requested.pixel_size or defaults["pixel_size"]
        defaults |= get_fine_tuning_defaults(fine_tuned.record, statistics, pixel_size)
    settings = resolve_settings(defaults | inherited | overrides, statistics, device.type == "cuda")
    _check_data_supports(settings, data)
    fitted, lineage = fit_parameters(data, settings, statistics, device), []
    if previous_run:
        stage_digest = hash_values(previous_run.settings.model_dump(exclude={"seed", "init"}))
        lineage = [*previous_run.record.lineage, (Path(previous_run.record.cache).stem, stage_digest)]
        fitted = inherit_fitted(fitted, previous_run.fitted)
    if fine_tuned:
        settings = limit_optimization(settings, statistics, overrides)
        fitted = inherit_fine_tuned(fitted, fine_tuned.fitted, settings)
    return RunRecord(
        cache=data.addresses[0],
        other_caches=data.addresses[1:],
        data_digest=compute_data_digest(data.caches, fitted.prior),
        corners_digest=compute_corners_digest(data.caches) if settings.is_oriented else None,
        settings=settings,
        fitted=fitted,
        lineage=lineage,
        baseline=Baseline(threshold=fine_tuned.outcome.threshold) if fine_tuned else None,
    )


def _check_same_run(directory: Path, record: RunRecord, overrides: dict[str, Any], data: TrainingData) -> None:
    """Raise if the stored run is not the requested one. An unfinished run keeps its own prior."""
    stored, requested = record.settings.model_dump(), parse_settings(overrides).model_dump()
    names = [name for name in overrides if name not in UNCOMPARED_SETTINGS and stored[name] != requested[name]]
    differences = [f"{name} {stored[name]!r}, not {requested[name]!r}" for name in names]
    data_digest = compute_data_digest(data.caches, record.fitted.prior)
    corners_digest = compute_corners_digest(data.caches) if record.corners_digest else None
    if (record.data_digest, record.corners_digest) != (data_digest, corners_digest):
        differences.append("other images or labels")
    reads_paper_prior = record.settings.uses_prior and record.settings.prior == "paper"
    if record.outcome and reads_paper_prior and record.fitted.prior != data.main_cache.manifest.fit.rule:
        differences.append("another prior")
    if differences:
        raise UserError(f"{directory} was started with {'; '.join(differences)}. Pass another --out, or --overwrite.")


def resume_record(directory: Path, data: TrainingData, overrides: dict[str, Any], plugins: list[Plugin]) -> RunRecord:
    """Return the stored record, with its plug-ins' code. The caches' addresses and `speedup` may have changed."""
    record = read_record(directory)
    _check_same_run(directory, record, overrides, data)
    updates = {"speedup": overrides.get("speedup", record.settings.speedup)}
    # A cache's name is that of its directory, which may have been renamed.
    names = dict(zip(map(get_cache_name, record.other_caches), data.names[1:], strict=True))
    updates["oriented_only"] = tuple(names[name] for name in record.settings.oriented_only)
    settings = attach_plugins(record.settings, plugins, directory).model_copy(update=updates)
    addresses = {"cache": data.addresses[0], "other_caches": data.addresses[1:]}
    return record.model_copy(update={**addresses, "settings": settings})
