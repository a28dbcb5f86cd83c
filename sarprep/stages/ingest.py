"""Assignment of images to packs, and storage of their pixels."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from sarprep.geometry.windows import Window
from sarprep.products.base import Product
from sarprep.products.opening import open_raster
from sarprep.raster.base import Raster
from sarprep.raster.radiometry import GreyRule
from sarprep.stages.headers import get_image_source
from sarprep.stages.images import PlannedImage, Slot
from sarprep.store.shards import Layer, Pack, Shard
from sarprep.store.tables import group_sizes_by_pack, iterate_rows
from sarprep.store.writer import Writer
from sarprep.utils.errors import ImageError
from sarprep.utils.executor import Executor, iterate_until_cancelled
from sarprep.utils.hashing import hash_bytes, hash_values

MAX_SIDE_RATIO = 1.3  # of a pack's largest to its smallest image, which bounds the padding
MAX_PACK_IMAGES = 1024


class NewPack(NamedTuple):
    pack: Pack
    images: list[PlannedImage]


class _PackJob(NamedTuple):
    shards: dict[str, Shard]  # "image" and, if the cache has named bands, "bands"
    is_stored: bool
    windows: list[tuple[Product | str, Window]]  # each with its source


def find_reusable_slots(writer: Writer, images: list[PlannedImage], pixel_layers: dict[str, Layer]) -> list[Slot]:
    """Return the slots of the stored packs that are intact, and of which `images` still use at least half."""
    table = writer.read_previous_table("slots")
    if table is None:
        return []
    slots, origins = list(map(Slot._make, iterate_rows(table, *Slot._fields))), {image.origin for image in images}
    used_counts = Counter(slot.pack for slot in slots if slot.origin in origins)
    reusable_keys = {
        key
        for key, sizes in group_sizes_by_pack(table).items()
        if 2 * used_counts[key] >= len(sizes)
        and not any(writer.find_missing_shards(layer, [Pack.from_sizes(key, sizes)]) for layer in pixel_layers.values())
    }
    return [slot for slot in slots if slot.pack in reusable_keys]


def _count_pixels(images: Sequence[PlannedImage]) -> int:
    return sum(image.window.height * image.window.width for image in images)


def _compute_pack_capacity(total_pixels: int) -> float:
    """Return the pixels per pack. Each is a task and a file: a small dataset gets four, a huge one some hundreds."""
    return min(max(1e6, min(total_pixels / 4, 12e6), total_pixels / 256), 128e6)


def plan_packs(images: list[PlannedImage], stored_slots: list[Slot]) -> list[NewPack]:
    """Return packs for the `images` that are not in `stored_slots`. The result is deterministic."""
    stored_origins = {slot.origin for slot in stored_slots}
    new_images = list({image.origin: image for image in images if image.origin not in stored_origins}.values())
    capacity, groups = _compute_pack_capacity(_count_pixels(new_images)), defaultdict(list)
    for image in new_images:
        size_class = (math.floor(math.log(side, MAX_SIDE_RATIO)) for side in image.window.shape)
        groups[image.entry.file if image.is_tile else None, *size_class].append(image)
    packs = []
    for group in groups.values():
        pack_count = min(math.ceil(max(_count_pixels(group) / capacity, len(group) / MAX_PACK_IMAGES)), len(group))
        for index in range(pack_count):
            members = group[index * len(group) // pack_count : (index + 1) * len(group) // pack_count]
            key = hash_values([image.origin for image in members])
            packs.append(NewPack(Pack.from_sizes(key, [image.window.shape for image in members]), members))
    return packs


def _store_pixels(jobs: list[_PackJob], grey_rule: GreyRule, units: str | None) -> list[str]:
    """Write the packs of `jobs` that are not stored. Return the digest of every image's grey pixels."""
    digests: list[str] = []
    open_rasters: dict[str, Raster] = {}  # the last file, which consecutive tiles share

    def get_raster(source: Product | str) -> Raster:
        if (path := os.fspath(source)) not in open_rasters:
            exit_stack.close()
            open_rasters.clear()
            open_rasters[path] = exit_stack.enter_context(open_raster(source, grey_rule, units))
        return open_rasters[path]

    def decode_images(job: _PackJob, band_arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
        for source, window in iterate_until_cancelled(job.windows):
            raster = get_raster(source)
            values = raster.read_values(window)
            if bands_shard := job.shards.get("bands"):
                channels = [raster.band_names.index(name) for name in bands_shard.layer.parameters["names"]]
                band_arrays.append(raster.convert_to_grey_bands(values)[channels])
            grey = np.ascontiguousarray(raster.convert_to_grey(values))
            digests.append(hash_bytes(grey))
            yield grey

    with ExitStack() as exit_stack:
        for job in jobs:
            if job.is_stored:
                for slot, (_, window) in enumerate(job.windows):
                    digests.append(
                        hash_bytes(np.ascontiguousarray(job.shards["image"].read_array(slot, *window.shape)))
                    )
                continue
            band_arrays: list[np.ndarray] = []
            job.shards["image"].write_arrays(decode_images(job, band_arrays))
            if band_arrays:
                job.shards["bands"].write_arrays(band_arrays)
    return digests


def store_packs(
    writer: Writer,
    executor: Executor,
    root: str,
    packs: list[NewPack],
    pixel_layers: dict[str, Layer],
    grey_rule: GreyRule,
    units: str | None,
) -> list[Slot]:
    """Write the `pixel_layers` of `packs` from the image files under `root`, and return their slots."""
    # A scene's packs share a task, because a JPEG or PNG can only be decoded from its first row.
    groups: dict[str, dict[str, _PackJob]] = defaultdict(dict)
    for pack, images in packs:
        shards = {name: Shard(writer.location, layer, pack) for name, layer in pixel_layers.items()}
        windows = [(get_image_source(root, image.entry), image.window) for image in images]
        job = _PackJob(shards, all(map(writer.has_shard, shards.values())), windows)
        groups[images[0].entry.file if images[0].is_tile else pack.key][pack.key] = job
    job_lists = [list(group.values()) for group in groups.values()]
    tasks = [
        (sum(job.shards["image"].pack.pixel_count for job in jobs), partial(_store_pixels, jobs, grey_rule, units))
        for jobs in job_lists
    ]
    try:
        digests = (digest for task_digests in executor.run_tasks("images", tasks) for digest in task_digests)
    except ImageError:
        if writer.previous:
            writer.discard_shards(shard for jobs in job_lists for job in jobs for shard in job.shards.values())
        raise
    images_by_key = {pack.key: images for pack, images in packs}
    return [
        Slot(image.origin, key, slot, *image.window.shape, next(digests))
        for group in groups.values()
        for key in group
        for slot, image in enumerate(images_by_key[key])
    ]
