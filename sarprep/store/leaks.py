"""Detection of leaks: images that share pixels with an image of an earlier split."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sarprep.datasets.records import SPLITS
from sarprep.datasets.tile_names import parse_tile_names, strip_roboflow_suffix
from sarprep.geometry.boxes import compute_intersection_areas


def _find_leaks_by_name(names: Sequence[str], split_ranks: np.ndarray) -> dict[int, int]:
    """Map each tile whose name locates it over tiles of earlier splits to the one with the largest intersection."""
    tiles_by_scene = defaultdict(list)
    for index, (name, tile_name) in enumerate(zip(names, parse_tile_names(names), strict=True)):
        if tile_name.bounds:
            y0, y1, x0, x1 = tile_name.bounds
            tiles_by_scene[tile_name.scene].append((index, x0, y0, x1, y1))
        elif strip_roboflow_suffix(name) != name:  # Roboflow's copies of one original overlap completely
            tiles_by_scene[strip_roboflow_suffix(name)].append((index, 0, 0, 1, 1))
    sources = {}
    for tiles in map(np.array, tiles_by_scene.values()):
        indices, boxes, ranks = tiles[:, 0], tiles[:, 1:], split_ranks[tiles[:, 0]]
        for tile in np.flatnonzero(ranks > ranks.min()):
            intersections = compute_intersection_areas(boxes, boxes[tile]) * (ranks < ranks[tile])
            if intersections.any():
                sources[int(indices[tile])] = int(indices[intersections.argmax()])
    return sources


def find_leaks(
    names: Sequence[str], splits: Sequence[str], digests: Sequence[str], overlaps: ArrayLike = ()
) -> dict[int, tuple[str, int]]:
    """Map the index of each leaked image to "identical" or "overlap", and the index of an image that it leaks from.

    Args:
        names: Each image's name, which may encode its position in a scene.
        splits: Each image's split.
        digests: The digest of each image's pixels.
        overlaps: Pairs of indices of images that show the same pixels, from `find_overlaps`.
    """
    split_ranks = np.array([SPLITS.index(split) for split in splits])
    pairs = np.array(overlaps, np.int64).reshape(-1, 2)
    sources: dict[int, int] = {}
    for indices, source_indices in (pairs.T, pairs.T[::-1]):
        is_leak = split_ranks[indices] > split_ranks[source_indices]
        sources.update(zip(indices[is_leak].tolist(), source_indices[is_leak].tolist(), strict=True))
    sources |= _find_leaks_by_name(names, split_ranks)
    leaks = {index: ("overlap", source) for index, source in sources.items()}

    first_indices: dict[str, int] = {}
    for index in np.argsort(split_ranks, kind="stable").tolist():
        first_index = first_indices.setdefault(digests[index], index)
        if split_ranks[first_index] < split_ranks[index]:
            leaks[index] = "identical", first_index
    return leaks
