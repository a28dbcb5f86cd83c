"""Scale and clip annotations to their image, and split large images into tiles."""

from collections.abc import Iterator, Sequence

import numpy as np

from sarprep.datasets.records import Annotation, ImageEntry, Problem
from sarprep.geometry.windows import Window, compute_tile_windows
from sarprep.utils.errors import UserError

MAX_UNTILED_SIDE = 4096
DEFAULT_TILE_SIZE = 800
MIN_VISIBLE_FRACTION = 0.7  # an object with less of its area inside a tile is ignored there


def _transform_annotation(annotation: Annotation, scale: tuple[float, float], shift: tuple[float, float]) -> Annotation:
    def transform_coordinates(values: Sequence[float]) -> list[float]:
        # Rounding removes the error of normalised coordinates written with six digits.
        return [round(value * scale[axis % 2] + shift[axis % 2], 2) for axis, value in enumerate(values)]

    x0, y0, x1, y1 = transform_coordinates(annotation.box)
    return annotation._replace(
        box=(x0, y0, x1, y1),
        outline=list(map(transform_coordinates, annotation.outline)),
        corners=transform_coordinates(annotation.corners),
    )


def _clip_box(box: Sequence[float], height: int, width: int) -> tuple[float, float, float, float]:
    return max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)


def _compute_area(box: Sequence[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def normalize_annotations(
    entry: ImageEntry, height: int, width: int, has_exif_orientation: bool, problems: list[Problem]
) -> list[Annotation]:
    """Return the entry's annotations in pixels, clipped to the image. Each repair is appended to `problems`."""
    labels = entry.labels
    if has_exif_orientation:
        if labels.objects and (labels.size != (height, width) or height == width):
            raise UserError(
                f"{entry.file} has an EXIF orientation, so the boxes in {labels.file} could belong to the "
                "stored or to the rotated pixels. Save the image as it was labelled, without the tag."
            )
        problems.append(Problem("orientation tag ignored", entry.file))
    if labels.size and all(labels.size) and labels.size != (height, width):
        declared_size = f"{labels.size[1]:g}×{labels.size[0]:g}"
        problems.append(
            Problem("wrong size stated", labels.file, f"{entry.name} is {width}×{height}, not {declared_size}")
        )

    annotations = []
    seen = set()
    for annotation in labels.objects:
        if labels.is_normalized:
            annotation = _transform_annotation(annotation, (width, height), (0, 0))
        x0, y0, x1, y1 = annotation.box
        ordered = min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
        box = _clip_box(ordered, height, width)
        has_area = min(box[2] - box[0], box[3] - box[1]) > 0.01
        repair = None
        if not has_area:
            repair = "box of no area dropped"
        elif annotation.role == "point":
            repair = "object without a box"
        elif box != annotation.box:
            repair = "box clipped" if box != ordered else "box corners swapped"
        elif (annotation.name, box) in seen:
            repair = "box repeated"
        if repair:
            problems.append(Problem(repair, labels.file, f"{entry.name}: {x0:g} {y0:g} {x1:g} {y1:g}"))
        if has_area:
            annotations.append(annotation._replace(box=box) if repair else annotation)
            seen.add((annotation.name, box))
    return annotations


def _crop_annotations(objects: list[Annotation], boxes: np.ndarray, window: Window) -> list[Annotation]:
    """Return the `objects` that intersect `window`, in its coordinates. `boxes` holds their boxes."""
    start = np.array([window.left, window.top])
    end = start + np.array([window.width, window.height])
    intersects = (boxes[:, 2:] > start + 0.5) & (boxes[:, :2] < end - 0.5)
    annotations = []
    for index in np.flatnonzero(intersects.all(axis=1)):
        annotation = _transform_annotation(objects[index], (1, 1), (-window.left, -window.top))
        box = _clip_box(annotation.box, window.height, window.width)
        if box != annotation.box:
            is_truncated = _compute_area(box) < MIN_VISIBLE_FRACTION * _compute_area(annotation.box)
            role = "cut" if is_truncated and annotation.role == "object" else annotation.role
            annotation = annotation._replace(box=box, area=None, role=role)
        annotations.append(annotation)
    return annotations


def iter_tiles(
    entry: ImageEntry, objects: list[Annotation], height: int, width: int, tile_size: int | None
) -> Iterator[tuple[Window, list[Annotation], bool]]:
    """Yield the window and the annotations of each image to store for `entry`, and whether it is a tile.

    The windows are `entry.windows`, else the whole image if it is small enough, else overlapping tiles.
    """
    if not entry.windows and max(height, width) <= (tile_size or MAX_UNTILED_SIDE):
        yield Window(0, 0, height, width), objects, False
        return
    boxes, size = np.array([annotation.box for annotation in objects]).reshape(-1, 4), tile_size or DEFAULT_TILE_SIZE
    # The overlap fits the largest object, up to half of a tile.
    overlap = int(np.clip((boxes[:, 2:] - boxes[:, :2]).max(initial=0) + 1, size // 8, size // 2))
    for window in entry.windows or compute_tile_windows(height, width, size, overlap):
        yield window, _crop_annotations(objects, boxes, window), True
