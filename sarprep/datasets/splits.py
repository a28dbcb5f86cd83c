"""Assign missing splits, keeping existing assignments and keeping images that share pixels together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sarprep.datasets.records import SPLITS, Dataset, ImageEntry, Problem
from sarprep.datasets.tile_names import parse_grid_scene, parse_tile_names
from sarprep.utils.hashing import hash_values

MAX_GROUP_FRACTION = 0.9  # a larger group would leave too few validation and test images
MIN_GRID_SCENES = 3
MIN_REVIEWED_SCENES = 8  # for a validation split

# Edges between two images, or between a scene and an image, in lists of decreasing reliability.
GroupEdges = list[list[tuple[str, str]]]


@dataclass(frozen=True)
class SplitContext:
    """The inputs of random split assignment. All keys are image files."""

    seed: int
    digests: Mapping[str, str]
    previous_splits: Mapping[str, str] = field(default_factory=dict)  # from the cache being updated
    overlaps: Sequence[tuple[str, str]] = ()


def find_identical_edges(entries: list[ImageEntry], context: SplitContext) -> GroupEdges:
    first: dict[str, str] = {}
    return [[(first.setdefault(context.digests[entry.file], entry.name), entry.name) for entry in entries]]


def find_all_edges(entries: list[ImageEntry], context: SplitContext) -> GroupEdges:
    """Return edges for: identical files and copies; tiles of one scene; pixel overlaps; grid-like names."""
    names = {entry.file: entry.name for entry in entries}
    tile_names = dict(zip(names.values(), parse_tile_names(list(names.values())), strict=True))
    grid = {
        name: scene
        for name, tile_name in tile_names.items()
        if not tile_name.scene and (scene := parse_grid_scene(tile_name.original))
    }
    return [
        find_identical_edges(entries, context)[0]
        + [(tile_name.original, name) for name, tile_name in tile_names.items()],
        [(tile_name.scene, name) for name, tile_name in tile_names.items() if tile_name.scene],
        [(names[first], names[second]) for first, second in context.overlaps if first in names and second in names],
        [(scene, name) for name, scene in grid.items()] if len(set(grid.values())) >= MIN_GRID_SCENES else [],
    ]


def _find_components(entries: list[ImageEntry], pairs: Iterable[tuple[str, str]]) -> dict[str, list[ImageEntry]]:
    """Return the connected components of `entries`, keyed by their smallest name."""
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while name in parents:
            parents[name] = parents.get(parents[name], parents[name])  # path halving
            name = parents[name]
        return name

    for first, second in pairs:
        roots = find_root(first), find_root(second)
        if roots[0] != roots[1]:
            parents[max(roots)] = min(roots)
    groups = defaultdict(list)
    for entry in entries:
        groups[find_root(entry.name)].append(entry)
    return groups


def _group_entries(entries: list[ImageEntry], edges: GroupEdges, max_size: float) -> dict[str, list[ImageEntry]]:
    """Return the connected components. One larger than `max_size` is divided by dropping the weakest edges."""
    groups = _find_components(entries, (pair for pairs in edges for pair in pairs))
    largest = max(groups, key=lambda name: len(groups[name]))
    if len(groups[largest]) > max_size and len(edges) > 1:
        members = groups.pop(largest)
        groups |= _group_entries(members, edges[:-1], max_size)
    return groups


def _has_boxes(group: list[ImageEntry]) -> bool:
    return any(annotation.role == "object" for entry in group for annotation in entry.labels.objects)


def _fill_split(
    pool: list[ImageEntry], groups: dict[str, list[ImageEntry]], split: str, count: float, seed: int
) -> None:
    """Move whole `groups` to `split` until it has about `count` images, keeping some boxes for training."""
    order = sorted(groups, key=lambda name: hash_values(seed, split, name))
    if order and not _has_boxes([entry for entry in pool if entry.split == "train"]):
        order.remove(next((name for name in reversed(order) if _has_boxes(groups[name])), order[-1]))
    size, selected = sum(entry.split == split for entry in pool), []
    for name in order:
        if abs(size + len(groups[name]) - count) < abs(size - count):
            selected.append(name)
            size += len(groups[name])
    if order and not size:
        selected = [min(order, key=lambda name: len(groups[name]))]
    for name in selected:
        for entry in groups.pop(name):
            entry.split = split


def assign_random_splits(
    pool: list[ImageEntry],
    counts: dict[str, float],
    context: SplitContext,
    find_edges: Callable[[list[ImageEntry], SplitContext], GroupEdges],
) -> None:
    """Divide `pool` into train and the splits of `counts`, with approximately those sizes.

    An image keeps its previous split, and a new image takes the split of its group.
    """
    for entry in pool:
        previous_split = context.previous_splits.get(entry.file)
        entry.split = previous_split if previous_split in counts or previous_split == "train" else None
    if "val" in counts and not any(entry.split == "val" for entry in pool):  # the declared val split was removed
        for entry in pool:
            if entry.split == "train":
                entry.split = None
    if all(entry.split for entry in pool):
        return

    unassigned_groups = {}
    for name, group in _group_entries(pool, find_edges(pool, context), MAX_GROUP_FRACTION * len(pool)).items():
        if assigned_splits := [entry.split for entry in group if entry.split]:
            split = max(assigned_splits, key=SPLITS.index)
            for entry in group:
                entry.split = entry.split or split
        else:
            unassigned_groups[name] = group
    for split, count in counts.items():
        _fill_split(pool, unassigned_groups, split, count, context.seed)
    for entry in pool:
        entry.split = entry.split or "train"


def drop_unassigned_images(dataset: Dataset) -> None:
    """If a training split is declared, drop the images in no split. Discard a lone val or test declaration."""
    declared_splits = {entry.declared_split for entry in dataset.entries}
    if "train" in declared_splits:
        unassigned = [entry for entry in dataset.entries if entry.declared_split is None]
        dataset.problems += [Problem("image in no split", entry.file, "left out") for entry in unassigned]
        dataset.entries = [entry for entry in dataset.entries if entry.declared_split]
    elif len(declared_splits) == 1 and None not in declared_splits:
        dataset.problems.append(
            Problem("only one split", ".", f"all images were {next(iter(declared_splits))}; reassigned")
        )
        for entry in dataset.entries:
            entry.declared_split = None


def complete_splits(
    entries: list[ImageEntry],
    context: SplitContext,
    find_edges: Callable[[list[ImageEntry], SplitContext], GroupEdges] = find_all_edges,
) -> None:
    """Keep declared splits, and take a missing val split from train. With none declared, split 80 / 10 / 10."""
    declared_splits = {entry.declared_split for entry in entries}
    for entry in entries:
        entry.split = entry.declared_split or "train"
    pool = [entry for entry in entries if entry.split == "train"]
    # One scene is too large a part of a small review to withhold from training.
    is_small_review = len(pool) < MIN_REVIEWED_SCENES and any(entry.windows for entry in pool)
    if "val" not in declared_splits and not is_small_review:
        missing = ["val", "test"] if declared_splits == {None} else ["val"]
        assign_random_splits(pool, dict.fromkeys(missing, len(pool) / 10), context, find_edges)
