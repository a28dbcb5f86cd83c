"""Grouping sources into experiments, whose members differ only in seed, and naming each experiment."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sarprep import UserError
from sarprep.utils.hashing import hash_values
from sartrain.config.settings import DURATION_SETTINGS
from sartrain.evaluation.sources import DetectionSource, PathLike, SourceArgument, open_source
from sartrain.runs.plugins import PluginArgument, load_plugins
from sartrain.runs.run import Run

# These factors are compared among all runs. The others default to values that depend on the model and the recipe, so
# they are compared only among runs with the same model and recipe.
GLOBAL_FACTORS = ("attention", "features", "boxes", "attention_at", "prior", "init", "recipe", "backbone", "trained_on")
SEED_PATTERN = re.compile(r"[-_]?seed[-_]?(\d+)")
SourceArguments = SourceArgument | Sequence[SourceArgument] | Mapping[str, SourceArgument | Sequence[SourceArgument]]


class Experiment(NamedTuple):
    name: str
    sources: list[DetectionSource]


def _convert_to_list(arguments: SourceArgument | Sequence[SourceArgument]) -> list[SourceArgument]:
    return [arguments] if isinstance(arguments, str | os.PathLike | Run) else list(arguments)


def _split_name(argument: SourceArgument) -> tuple[str | None, SourceArgument]:
    """Split NAME=PATH. An existing path is never split."""
    if not isinstance(argument, str) or os.path.exists(argument):
        return None, argument
    splits = [(argument[: match.start()], argument[match.end() :]) for match in re.finditer("(?<=.)=(?=.)", argument)]
    return next((pair for pair in splits if os.path.exists(pair[1])), splits[-1]) if splits else (None, argument)


def open_named_sources(
    arguments: SourceArguments, plugin: PluginArgument, coco_ids: PathLike | None
) -> dict[DetectionSource, str | None]:
    """Open each source, and return it with the name that the user gave it, as NAME=PATH or as a mapping's key."""
    pairs: list[tuple[str | None, SourceArgument]]
    if isinstance(arguments, Mapping):
        pairs = [(str(name), source) for name, group in arguments.items() for source in _convert_to_list(group)]
    else:
        pairs = list(map(_split_name, _convert_to_list(arguments)))
    if not pairs:
        raise UserError("Pass at least one run.")
    plugins = load_plugins(plugin)
    return {open_source(source, plugins, coco_ids): name for name, source in pairs}


def _get_factors(run: Run) -> dict[str, Any]:
    """Return the settings and data that define a run's experiment."""
    settings = run.settings
    factors = settings.model_dump(exclude={"seed", "speedup", "validations", "micro_batches"})
    if settings.minutes:  # these then depend on the machine's speed
        factors |= {"epochs": None, "steps": None}
    elif settings.steps:
        factors["epochs"] = None
    if settings.attention == "none":
        factors["attention_at"] = None
    if not settings.uses_prior:
        factors["prior"] = None
    factors |= {f"{plugin.role}_plugin": (plugin.digest or plugin.class_digest)[:6] for plugin in settings.plugins}
    return factors | {"init": run.record.lineage, "trained_on": run.record.data_digest}


def get_seed(source: DetectionSource) -> int | None:
    if isinstance(source, Run):
        return source.settings.seed
    return int(match[1]) if (match := SEED_PATTERN.search(source.name)) else None


def _format_factor(factor: str, value: Any, run: Run) -> str:
    if factor == "attention":
        return "" if value == "none" else f" + {value}"
    if factor == "features":
        return "".join(f" + {feature}" for feature in value)
    if factor == "init":
        return f", after {' → '.join(stage for stage, _ in value)}" if value else ""
    if factor == "boxes":
        return ", oriented" if value == "oriented" else ""
    return f", {factor.replace('_', ' ')} {Path(run.record.cache).name if factor == 'trained_on' else value}"


def _is_comparable(factor: str, first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether a difference in `factor` between two runs belongs in their names."""
    if factor in GLOBAL_FACTORS:
        return True
    # A plug-in's digest is needed only to distinguish two versions of it.
    required = [factor.removesuffix("_plugin")] if factor.endswith("_plugin") else ["model", "recipe"]
    return all(first[name] == second[name] for name in required)


def _generate_name(source: DetectionSource, sources: Sequence[DetectionSource]) -> str:
    """Return a name that lists every factor in which `source` differs from the other `sources`."""
    if not isinstance(source, Run):
        return SEED_PATTERN.sub("", source.path.resolve().stem)
    factors, all_factors = _get_factors(source), [_get_factors(other) for other in sources if isinstance(other, Run)]
    name = factors["model"]
    for factor in dict.fromkeys([*GLOBAL_FACTORS, *factors]):
        values = [other.get(factor) for other in all_factors if _is_comparable(factor, factors, other)]
        if factor not in DURATION_SETTINGS:  # elsewhere None means that the factor does not apply
            values = [value for value in values if value is not None]
        is_distinctive = factor in ("attention", "features") or any(value != factors[factor] for value in values)
        if is_distinctive and factors[factor] is not None:
            name += _format_factor(factor, factors[factor], source)
    return name


def name_sources(user_names: Mapping[DetectionSource, str | None]) -> list[str]:
    """Return a unique name for each source: the user's, or a generated one, with the path added where two are equal."""
    names = [name or _generate_name(source, list(user_names)) for source, name in user_names.items()]
    return [
        name if name and names.count(name) == 1 else f"{name} ({source.name})".strip()
        for name, source in zip(names, user_names, strict=True)
    ]


def group_experiments(user_names: Mapping[DetectionSource, str | None]) -> list[Experiment]:
    """Group runs that differ only in seed, results whose paths differ only in `seedN`, and sources of one name."""
    identities = {
        source: hash_values(_get_factors(source) if isinstance(source, Run) else SEED_PATTERN.sub("", source.name))
        for source in user_names
    }
    names_by_identity = {identities[source]: name for source, name in reversed(list(user_names.items())) if name}
    groups: dict[tuple[str | None, str | None], list[DetectionSource]] = {}
    for source, identity in identities.items():
        name = user_names[source] or names_by_identity.get(identity)
        group = groups.setdefault((name, None if name else identity), [])
        if group and identities[group[0]] != identity and (isinstance(source, Run) or isinstance(group[0], Run)):
            raise UserError(
                f"{group[0].name} and {source.name} are both named {name!r}, but differ in more than their seed. "
                "Give them different names."
            )
        group.append(source)
    names = name_sources({group[0]: name for (name, _), group in groups.items()})
    return list(map(Experiment, names, groups.values()))
