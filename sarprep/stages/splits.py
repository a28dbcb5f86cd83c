"""The inputs of split assignment that come from the cache: its previous splits, and overlaps between its images."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from sarprep.stages.images import Slot
from sarprep.stages.safeguards import read_previous_digests
from sarprep.store.manifest import Source
from sarprep.store.shards import IMAGE_LAYER, Pack, Shard
from sarprep.store.tables import iterate_rows, stack_columns
from sarprep.store.writer import Writer
from sarprep.utils.executor import Executor, iterate_until_cancelled


def read_previous_splits(writer: Writer, source: Source, digests: Mapping[str, str]) -> dict[str, str]:
    """Return the split that each file of `digests` has in the cache; none if `source` has another seed or scheme.

    A file is identified by its content first, so that renaming or renumbering moves no test image into training.
    """
    previous, images = writer.previous, writer.read_previous_table("images")
    if not previous or not images or (previous.source.seed, previous.source.split) != (source.seed, source.split):
        return {}
    splits_by_file, previous_digests = dict(iterate_rows(images, "file", "split")), read_previous_digests(writer)
    splits_by_digest = {
        digest: splits_by_file[file] for file, digest in previous_digests.items() if file in splits_by_file
    }
    splits = {}
    for file, digest in digests.items():
        is_unchanged = previous_digests.get(file) == digest  # identical files may be in different splits
        if not is_unchanged and digest in splits_by_digest:
            splits[file] = splits_by_digest[digest]
        elif file in splits_by_file:
            splits[file] = splits_by_file[file]
    return splits


def _extract_keypoints(shard: Shard, slots: list[Slot]) -> list[np.ndarray]:
    from sarprep.features.keypoints import find_keypoints

    images = (shard.read_array(slot.slot, slot.height, slot.width) for slot in iterate_until_cancelled(slots))
    return list(map(find_keypoints, images))


def find_overlapping_images(
    writer: Writer, executor: Executor, slots: list[Slot], packs: Mapping[str, Pack]
) -> np.ndarray:
    """Return the (n, 2) indices of the images that show the same pixels. `slots` has the slot of each image."""
    if writer.previous and writer.previous.is_current_format:
        images, overlaps = writer.read_previous_table("images"), writer.read_previous_table("overlaps")
        if images and overlaps is not None and images["digest"].to_pylist() == [slot.digest for slot in slots]:
            return stack_columns(overlaps, "first", "second")
    from sarprep.features.keypoints import find_overlaps

    slots_by_pack = defaultdict(list)
    for slot in dict.fromkeys(slots):
        slots_by_pack[slot.pack].append(slot)
    tasks = [
        (packs[key].pixel_count, partial(_extract_keypoints, Shard(writer.location, IMAGE_LAYER, packs[key]), members))
        for key, members in slots_by_pack.items()
    ]
    keypoints_by_slot: dict[Slot, np.ndarray] = {}
    for members, keypoints in zip(slots_by_pack.values(), executor.run_tasks("overlaps", tasks), strict=True):
        keypoints_by_slot.update(zip(members, keypoints, strict=True))
    return find_overlaps([keypoints_by_slot[slot] for slot in slots])
