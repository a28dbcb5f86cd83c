"""Merge the class names of all label files into one class list."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from sarprep.datasets.files import fold_case
from sarprep.datasets.records import ImageEntry, Problem, ReadOptions
from sarprep.utils.errors import UserError

CONTROL_CHARACTER = re.compile("[\x00-\x1f\ud800-\udfff]")


def parse_class_renames(specification: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Return new class names by old name, from `--rename` OLD=NEW strings or a mapping."""
    if isinstance(specification, Mapping):
        specification = [f"{old}={new}" for old, new in specification.items()]
    renames: dict[str, str] = {}
    for text in [specification] if isinstance(specification, str) else specification:
        old, _, new = (part.strip() for part in text.partition("="))
        if not old or not new or "=" in new or renames.setdefault(old, new) != new:
            raise UserError(f"--rename takes one OLD=NEW per class, such as 0=ship; got {text!r}.")
    return renames


def _choose_spellings(name_counts: Counter[str], declared_names: list[str]) -> dict[str, str]:
    """Map each name to its most frequent spelling among names that differ only in letter case."""
    most_frequent: dict[str, str] = {}
    for name in [*sorted(name_counts, key=lambda name: (-name_counts[name], name)), *declared_names]:
        most_frequent.setdefault(fold_case(name), unicodedata.normalize("NFC", name))
    return {name: most_frequent[fold_case(name)] for name in [*name_counts, *declared_names]}


def _resolve_requested_renames(classes: list[str], options: ReadOptions) -> dict[str, str]:
    """Return `options.rename` keyed by the dataset's spellings, skipping renames that the files already have."""
    by_folded = {fold_case(name): name for name in classes}
    renames = {}
    for old, new in options.rename.items():
        if fold_case(old) in by_folded:
            renames[by_folded[fold_case(old)]] = new
        elif fold_case(new) not in by_folded:
            raise UserError(f"--rename {old}={new}: there is no class {old}. The classes are {', '.join(classes)}.")
    return renames


def _compute_final_names(classes: list[str], numbered: set[str], options: ReadOptions) -> dict[str, str]:
    """Return the final name of each class. `numbered` holds the YOLO class indices that have no name."""
    renames = _resolve_requested_renames(classes, options)
    unnamed = sorted(numbered - renames.keys())
    named = {renames.get(name, name) for name in classes if name not in numbered}
    if not named and options.default_class:
        named = {options.default_class}
    if unnamed and named:
        if len(numbered) > 1 or len(named) > 1:
            raise UserError(
                f"The YOLO labels have no class list, so class {unnamed[0]} could be any of {', '.join(sorted(named))} "
                f"or another. Add classes.txt, or name each number as in --rename {unnamed[0]}={min(named)}."
            )
        renames[unnamed[0]] = named.pop()
    spelling = {fold_case(name): name for name in [*classes, *renames.values()]}
    return {name: spelling[fold_case(renames.get(name, name))] for name in classes}


def unify_classes(entries: list[ImageEntry], options: ReadOptions, problems: list[Problem]) -> list[str]:
    """Rename the objects of `entries` in place, and return the class list."""
    all_labels = [entry.labels for entry in entries]
    # All images of one file share one list object; deduplicate by identity.
    labels_with_classes = {id(labels.classes): labels for labels in all_labels if labels.classes}.values()
    declared_names = [
        name for labels in sorted(labels_with_classes, key=lambda labels: labels.file) for name in labels.classes
    ]
    name_counts = Counter(annotation.name for labels in all_labels for annotation in labels.objects)
    unlisted = (labels for labels in all_labels if labels.format == "yolo" and not labels.classes)
    numbered = {annotation.name for labels in unlisted for annotation in labels.objects}

    if name := next(filter(CONTROL_CHARACTER.search, name_counts), None):
        file = next(
            labels.file for labels in all_labels if any(annotation.name == name for annotation in labels.objects)
        )
        raise UserError(f"The class {name!a} in {file} contains a control character. Rename the class.")
    spelling = _choose_spellings(name_counts, declared_names)
    order = [*declared_names, *sorted(numbered, key=int), *sorted(name_counts, key=fold_case)]
    classes = list(dict.fromkeys(spelling[name] for name in order))
    renames = _compute_final_names(classes, numbered, options)
    if changed := {name: renames[spelling[name]] for name in name_counts if renames[spelling[name]] != name}:
        for labels in all_labels:
            for index, annotation in enumerate(labels.objects):
                if annotation.name in changed:
                    labels.objects[index] = annotation._replace(name=changed[annotation.name])
                if spelling[annotation.name] != annotation.name:
                    problems.append(Problem("class respelled", labels.file, annotation.name))
    return list(dict.fromkeys(renames.values()))
