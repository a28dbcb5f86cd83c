"""A cache's training split, as the input of everything that is fitted."""

from collections import defaultdict
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sarprep.priors.parameters import ContrastFit
from sarprep.store.adjacency import compute_adjacency_matrix
from sarprep.store.location import Location
from sarprep.store.shards import IMAGE_LAYER, Pack, Shard
from sarprep.store.tables import ObjectTable, convert_column, iterate_rows, stack_columns
from sarprep.utils.executor import Executor
from sarprep.utils.hashing import hash_bytes, hash_values

SAMPLED_PIXELS = 24e6  # the contrast prior is fitted on these in about a second
MIN_SAMPLED_IMAGES, MAX_SAMPLED_IMAGES = 8, 96


class Example(NamedTuple):
    address: tuple[int, int, int]  # the arguments of `Shard.read_array`
    boxes: np.ndarray
    rings: list[np.ndarray] | None  # None unless every box has an outline


def _score_contrast_rules(shard: Shard, examples: list[Example]) -> np.ndarray:
    from sarprep.priors.contrast_grid import score_contrast_rules

    scores = [score_contrast_rules(shard.read_array(*address), boxes, rings) for address, boxes, rings in examples]
    return np.sum(scores, axis=0)


class TrainingSplit:
    """The training images that have boxes. No other image affects anything fitted."""

    def __init__(self, location: Location, images: pa.Table, boxes: pa.Table, packs: dict[str, Pack]) -> None:
        self._location, self._images, self._packs = location, images, packs
        self._objects = objects = ObjectTable(boxes, len(images))
        self._rows = np.flatnonzero((convert_column(images["split"]) == "train")[objects.images] & ~objects.ignored)
        self._indices, image_ranks = np.unique(objects.images[self._rows], return_inverse=True)
        pixel_digests = convert_column(images["digest"])[self._indices].tolist()
        label_arrays = image_ranks, objects.boxes[self._rows], objects.concatenate_outlines(self._rows)
        self.digest = hash_values(pixel_digests, [hash_bytes(array) for array in label_arrays])

    def compute_adjacency(self, class_count: int) -> np.ndarray:
        objects = self._objects
        return compute_adjacency_matrix(objects.images[self._rows], objects.labels[self._rows], class_count)

    @cached_property
    def examples(self) -> list[tuple[Shard, list[Example]]]:
        """All the images, grouped by the shard that holds their pixels."""
        return self._group_by_shard(self._indices)

    def fit_contrast_prior(self, executor: Executor) -> ContrastFit:
        """Return the best contrast rule for an evenly spaced sample of the images."""
        from sarprep.priors.contrast_grid import select_contrast_rule

        mean_area = stack_columns(self._images, "height", "width")[self._indices].prod(axis=1).mean()
        count = min(
            int(np.clip(SAMPLED_PIXELS / mean_area, MIN_SAMPLED_IMAGES, MAX_SAMPLED_IMAGES)), len(self._indices)
        )
        groups = self._group_by_shard(self._indices[np.arange(count) * len(self._indices) // count])
        tasks = [(len(examples), partial(_score_contrast_rules, shard, examples)) for shard, examples in groups]
        return select_contrast_rule(np.sum(executor.run_tasks("contrast", tasks), axis=0))

    def _group_by_shard(self, indices: np.ndarray) -> list[tuple[Shard, list[Example]]]:
        slots, groups = list(iterate_rows(self._images, "pack", "slot", "height", "width")), defaultdict(list)
        for index in indices.tolist():
            rows = self._objects.get_counted_rows(index)
            outlines = [self._objects.get_outline(row) for row in rows]
            rings = [ring for outline in outlines for ring in outline] if all(outlines) else None
            groups[slots[index][0]].append(Example(slots[index][1:], self._objects.boxes[rows], rings))
        return [(Shard(self._location, IMAGE_LAYER, self._packs[key]), group) for key, group in groups.items()]
