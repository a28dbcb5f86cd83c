"""A plausibility check of the labels: a box that is no brighter than its surroundings is probably misread."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from sarprep.datasets.files import infer_split
from sarprep.datasets.records import Box
from sarprep.stages.images import PlannedImage, Slot
from sarprep.store.location import Location
from sarprep.store.shards import IMAGE_LAYER, Pack, Shard

MAX_SAMPLED_IMAGES, MAX_SAMPLED_BOXES_PER_IMAGE = 24, 4
MIN_CONTRAST = 1.1  # the ratio of a box's mean grey level to that of its surroundings
MAX_DARK_FRACTION = 2 / 3  # about half of the boxes of parked aircraft, which are a few bright points, are dark


def _is_bright(image: np.ndarray, box: Box) -> bool:
    left, top, right, bottom = int(box[0]), int(box[1]), math.ceil(box[2]), math.ceil(box[3])
    margin = max(min(right - left, bottom - top) // 2, 4)
    inner = image[top:bottom, left:right]
    outer = image[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]
    inner_sum = int(inner.sum())
    return inner_sum * (outer.size - inner.size) >= MIN_CONTRAST * (int(outer.sum()) - inner_sum) * inner.size


def describe_dark_labels(
    location: Location, images: list[PlannedImage], slots: list[Slot], packs: Mapping[str, Pack]
) -> list[str]:
    """Return a note for each label format and split in which most of a sample of boxes are dark.

    Args:
        location: The cache.
        images: Its images.
        slots: The slot of each image.
        packs: Its packs by key.
    """
    groups = defaultdict(list)
    for image, slot in zip(images, slots, strict=True):
        if image.objects:
            groups[image.entry.labels.format, infer_split(image.entry.labels.source)].append((image, slot))
    notes = []
    for group in groups.values():
        dark_box_images, box_count = [], 0
        for image, slot in group[:: len(group) // MAX_SAMPLED_IMAGES + 1]:
            pixels = Shard(location, IMAGE_LAYER, packs[slot.pack]).read_array(slot.slot, slot.height, slot.width)
            boxes = [annotation.box for annotation in image.objects if annotation.role == "object"]
            dark_box_images += [
                image.name for box in boxes[:MAX_SAMPLED_BOXES_PER_IMAGE] if not _is_bright(pixels, box)
            ]
            box_count += len(boxes[:MAX_SAMPLED_BOXES_PER_IMAGE])
        if len(dark_box_images) > MAX_DARK_FRACTION * box_count:
            notes.append(
                f"Labels miss the bright pixels: {len(dark_box_images)} of {box_count} sampled boxes are no brighter "
                f"than their surroundings, as in {dark_box_images[0]}. Check them with `sarprep report`."
            )
    return notes
