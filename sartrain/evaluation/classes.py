"""Mapping the classes of a run, or of another tool's results, to those of a cache."""

import logging
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sarprep import Cache, UserError
from sarprep.datasets.files import fold_case
from sartrain.config.maritime import PLACEHOLDER_NAME, infer_maritime
from sartrain.runs.run import Run

logger = logging.getLogger(__name__)

ClassMap = Mapping[str, str]  # from a source's class name or category id to a class of the cache
UNMAPPED = -1


def parse_class_map(assignments: Iterable[str] | None) -> dict[str, str]:
    """Parse the values of `--class-map`."""
    class_map: dict[str, str] = {}
    for assignment in assignments or ():
        name, _, target = assignment.partition("=")
        if not name or not target:
            raise UserError(f"--class-map takes FROM=TO, such as ship=vessel, not {assignment!r}.")
        if class_map.setdefault(name, target) != target:
            raise UserError(f"--class-map maps {name!r} to both {class_map[name]!r} and {target!r}. Remove one.")
    return class_map


def format_class_map(class_map: ClassMap) -> str:
    """Return the command-line options that give `class_map`."""
    return " ".join(f"--class-map {shlex.quote(f'{name}={target}')}" for name, target in class_map.items())


def _normalize_separators(name: str) -> str:
    """DOTA's files replace the spaces and slashes of a class name."""
    return re.sub(r"[\s/_-]+", "-", fold_case(name))


def _find_label(name: str, classes: Sequence[str]) -> int:
    """Return the index of the one class that `name` spells, or `UNMAPPED`."""
    for normalize in (str, fold_case, _normalize_separators):
        labels = [label for label, candidate in enumerate(classes) if normalize(candidate) == normalize(name)]
        if len(labels) == 1:
            return labels[0]
    return UNMAPPED


def _list_used_classes(cache: Cache) -> list[str]:
    return [name for name, count in cache.manifest.counts["boxes_by_class"].items() if count]


def _is_placeholder(name: str) -> bool:
    return bool(PLACEHOLDER_NAME.fullmatch(re.sub(r"[_-]", " ", name)))


def map_classes(names: Sequence[str], cache: Cache, class_map: ClassMap, is_maritime: bool | None = None) -> np.ndarray:
    """Return the label in `cache` of each of `names`, or `UNMAPPED`.

    Classes match by `class_map` and otherwise by name. A single class also matches a cache's single class if both
    are ships or either has a placeholder name, such as `0`.

    Args:
        names: The classes of a run or of a results file.
        cache: The cache that they are evaluated on.
        class_map: The user's explicit mapping.
        is_maritime: Whether `names` are ships. By default it is inferred from them.
    """
    for name, target in class_map.items():
        if _find_label(target, cache.classes) == UNMAPPED:
            raise UserError(
                f"{format_class_map({name: target})}: {cache.url} has no class {target!r}. Its classes are "
                f"{', '.join(cache.classes)}."
            )
    targets = {fold_case(name): target for name, target in class_map.items()}
    labels = [_find_label(targets.get(fold_case(name), name), cache.classes) for name in names]
    used_classes = _list_used_classes(cache)
    if labels == [UNMAPPED] and len(used_classes) == 1:
        is_maritime = infer_maritime(names) if is_maritime is None else is_maritime
        is_compatible = infer_maritime(used_classes) if is_maritime else _is_placeholder(names[0])
        if is_compatible or _is_placeholder(used_classes[0]):
            logger.info("Evaluating the class %r as the cache's only class, %r.", names[0], used_classes[0])
            labels = [cache.classes.index(used_classes[0])]
    return np.array(labels, np.int64)


def map_run_classes(run: Run, cache: Cache, class_map: ClassMap) -> np.ndarray:
    """Call `map_classes` for a run. Without a `class_map`, the run must cover every class that has objects."""
    labels = map_classes(run.fitted.classes, cache, class_map, run.settings.maritime)
    unknown_classes = [name for name in _list_used_classes(cache) if cache.classes.index(name) not in labels]
    if unknown_classes and (not class_map or (labels == UNMAPPED).all()):
        example = format_class_map({run.fitted.classes[0]: unknown_classes[0]})
        raise UserError(
            f"{cache.url} has classes that {run.name} was not trained on: {', '.join(unknown_classes)}. The run's "
            f"classes are {', '.join(run.fitted.classes)}. Map them explicitly, as in `{example}`, or fine-tune with "
            f"`sartrain fit --init {run.name}`."
        )
    return labels
