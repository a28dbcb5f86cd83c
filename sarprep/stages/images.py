"""The images that a cache will hold, planned from labels and headers before any pixel is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sarprep.datasets.annotations import iter_tiles, normalize_annotations
from sarprep.datasets.records import Annotation, Dataset, ImageEntry
from sarprep.geometry.windows import Window
from sarprep.raster.radiometry import GreyRule
from sarprep.stages.headers import ImageHeader
from sarprep.utils.errors import UserError
from sarprep.utils.hashing import hash_bytes, hash_values


@dataclass(slots=True)
class PlannedImage:
    """An image of the cache: a whole file, or a tile of one."""

    name: str
    entry: ImageEntry
    window: Window
    objects: list[Annotation]
    is_tile: bool
    origin: str = ""  # the digest of all inputs of its pixels, from `assign_origins`
    negatives: Sequence[Annotation] = ()


class Slot(NamedTuple):
    """A row of the table "slots": where the pixels with one origin are stored."""

    origin: str
    pack: str
    slot: int
    height: int
    width: int
    digest: str


def plan_images(dataset: Dataset, headers: dict[str, ImageHeader], tile_size: int | None) -> list[PlannedImage]:
    """Return the cache's images, without origins. Label repairs are appended to `dataset.problems`."""
    images = []
    for entry in dataset.entries:
        header = headers[entry.file]
        size = header.height, header.width
        file_annotations = normalize_annotations(entry, *size, header.has_exif_rotation, dataset.problems)
        for window, annotations, is_tile in iter_tiles(entry, file_annotations, *size, tile_size):
            top, left, height, width = window
            name = f"{entry.name}_{top}_{top + height}_{left}_{left + width}" if is_tile else entry.name
            objects = [annotation for annotation in annotations if annotation.role != "negative"]
            negatives = [annotation for annotation in annotations if annotation.role == "negative"]
            images.append(PlannedImage(name, entry, window, objects, is_tile, negatives=negatives))
    return images


def assign_origins(
    images: list[PlannedImage], headers: dict[str, ImageHeader], grey_rule: GreyRule, band_names: Sequence[str]
) -> None:
    rule_digest, bands_key = hash_values(grey_rule.model_dump()), "".join(band_names)
    for image in images:
        header, (top, left, height, width) = headers[image.entry.file], image.window
        radiometry_key = f"{header.units} {rule_digest}" if header.units else grey_rule.band
        key = f"{header.digest} {top} {left} {height} {width} {radiometry_key}{header.conversion_key}{bands_key}"
        image.origin = hash_bytes(key.encode())


def require_training_boxes(root: str, images: list[PlannedImage]) -> None:
    """Raise `UserError` if no training image has a box. An image with no split yet counts as a training image."""
    training_images = (
        image for image in images if (image.entry.split or image.entry.declared_split) in ("train", None)
    )
    roles = {annotation.role for image in training_images for annotation in image.objects}
    if "object" not in roles:
        remedy = "Its labels are points; add some with boxes." if "point" in roles else "Check its labels."
        raise UserError(f"The training split of {root} has no boxes, so nothing can be fitted. {remedy}")


def get_image_slots(images: list[PlannedImage], slots: list[Slot]) -> list[Slot]:
    """Return the slot of each of `images`."""
    slots_by_origin = {slot.origin: slot for slot in slots}
    return [slots_by_origin[image.origin] for image in images]
