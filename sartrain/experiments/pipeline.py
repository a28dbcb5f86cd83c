"""Parsing a pipeline file into a list of fits."""

import itertools
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from sarprep import UserError
from sarprep.datasets.presets import PRESETS
from sarprep.features.registry import parse_features
from sarprep.utils.errors import require_choice
from sartrain.config.sections import Plugin
from sartrain.config.settings import DURATION_SETTINGS, parse_settings
from sartrain.runs.plugins import PluginArgument, load_plugins, resolve_plugin_settings

Split = Literal["train", "val", "test"]


class CacheSpec(BaseModel, extra="forbid"):
    """Options of `sarprep build`. An omitted one keeps the cache's value."""

    dataset: str | None = None
    source: str | None = None
    cache: str | None = None
    features: str = "none"
    eps: float | None = None
    min_pts: int | None = None
    split: str | None = None
    seed: int | None = None
    units: str | None = None
    band: int | str | None = None
    tile_size: int | None = None
    keep_unlabelled: bool | None = None
    skip_unlabelled: bool | None = None
    rename: dict[str, str] | list[str] | None = None
    cut_at_max: bool | None = None

    def get_path(self, name: str) -> str:
        return self.cache or f"cache/{name}.zarr"


class FitSpec(BaseModel, extra="allow"):
    """Any other key is a setting."""

    name: str
    cache: str | list[str] = Field(min_length=1)
    after: str | None = None  # the fit whose weights this one starts from
    grid: dict[str, list[Any]] = {}
    listed: bool = True  # in the table
    scored_on: str | None = None  # another cache for the table
    split: Split | None = None  # another split for the table


class Pipeline(BaseModel, extra="forbid"):
    seeds: list[int] = Field([0], min_length=1)
    split: Split | None = None  # that the table scores
    plugin: str | list[str] = []  # files, relative to the pipeline's directory
    settings: dict[str, Any] = {}
    caches: dict[str, CacheSpec]
    fits: list[FitSpec] = Field(min_length=1)


class Job(NamedTuple):
    name: str  # of the run's directory
    caches: tuple[str, ...]
    after: str | None
    settings: dict[str, Any]
    listed: bool
    scored_on: str
    split: Split | None


def _merge_settings(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later settings override earlier ones, and a later duration overrides one in any unit."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & DURATION_SETTINGS:
            merged = {name: value for name, value in merged.items() if name not in DURATION_SETTINGS}
        merged |= layer
    return merged


def _create_jobs(pipeline: Pipeline, overrides: dict[str, Any], plugins: list[Plugin]) -> list[Job]:
    jobs: dict[str, Job] = {}
    for seed, spec in itertools.product(pipeline.seeds, pipeline.fits):
        caches = (spec.cache,) if isinstance(spec.cache, str) else tuple(spec.cache)
        scored_on, split = spec.scored_on or caches[0], spec.split or pipeline.split
        for name in (*caches, scored_on):
            require_choice("cache", name, pipeline.caches)
        after = _format_run_name(spec.after, seed) if spec.after else None
        if after and after not in jobs:
            raise UserError(f"{spec.name!r} comes after {spec.after!r}, which must be an earlier fit with no grid.")
        for values in itertools.product(*spec.grid.values()):
            run_name = _format_run_name("-".join([spec.name, *map(str, values)]), seed)
            if run_name in jobs:
                raise UserError(f"Two fits would share the directory {run_name}. Rename one.")
            grid_values = dict(zip(spec.grid, values, strict=True))
            settings = _merge_settings(
                pipeline.settings, spec.model_extra or {}, grid_values, overrides, {"seed": seed}
            )
            settings = resolve_plugin_settings(settings, plugins)
            jobs[run_name] = Job(run_name, caches, after, settings, spec.listed, scored_on, split)
            parse_settings(jobs[run_name].settings)
    return list(jobs.values())


def _format_run_name(name: str, seed: int) -> str:
    return re.sub(r"[^\w]+", "-", name).strip("-") + f"-seed{seed}"


def _pop_plugin_files(pipeline: Pipeline, path: Path) -> list[Path]:
    """Return the plug-in files at the top level and among any settings, and remove them from the settings."""
    tables = [pipeline.settings, *(spec.model_extra or {} for spec in pipeline.fits)]
    entries = [pipeline.plugin, *(table.pop("plugin", []) for table in tables)]
    files = dict.fromkeys(file for entry in entries for file in ([entry] if isinstance(entry, str) else entry))
    return [path.parent / file for file in files]


def read_pipeline(
    path: Path, overrides: dict[str, Any], seeds: list[int] | None = None, plugin: PluginArgument = None
) -> tuple[Pipeline, list[Job], list[Plugin]]:
    """Return the pipeline, its fits in order, and its plug-ins. All are validated before any fit starts."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        pipeline = Pipeline.model_validate(content | ({"seeds": seeds} if seeds else {}))
        for name, spec in pipeline.caches.items():
            parse_features(spec.features)
            if not re.fullmatch(r"[\w-]+", name):
                raise UserError(f"The cache name {name!r} may hold only letters, digits and dashes.")
            if spec.dataset or not (spec.source or spec.cache):
                require_choice("dataset", str(spec.dataset), PRESETS)
        plugins = load_plugins(_pop_plugin_files(pipeline, path)) + load_plugins(plugin)
        return pipeline, _create_jobs(pipeline, overrides, plugins), plugins
    except ValidationError as error:
        details = error.errors()[0]
        raise UserError(f"In {path}, {'.'.join(map(str, details['loc']))}: {details['msg']}.") from None
    except (ValueError, UserError) as error:
        raise UserError(f"In {path}: {error}") from None
