"""The tables and the summary counts of a build."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sarprep.datasets.records import SPLITS, Dataset, Problem
from sarprep.geometry.oriented import fit_enclosing_rectangles, has_corners
from sarprep.geometry.windows import Window
from sarprep.stages.headers import ImageHeader
from sarprep.stages.images import PlannedImage, Slot, get_image_slots
from sarprep.store.leaks import find_leaks
from sarprep.store.tables import ObjectTable, format_corner_cells, iterate_rows, make_table


def _make_problem_row(problem: Problem) -> dict[str, str]:
    """Escape what is not UTF-8: Parquet requires it, and a file name may have any encoding."""
    return {name: text.encode(errors="backslashreplace").decode() for name, text in problem._asdict().items()}


def _translate_transform(transform: list[float] | None, window: Window) -> list[float] | None:
    """Return the affine `transform` of a file, for the pixel coordinates of its `window`."""
    if transform is None:
        return None
    a, b, c, d, e, f = transform
    return [a, b, c + a * window.left + b * window.top, d, e, f + d * window.left + e * window.top]


def _generate_image_rows(
    images: list[PlannedImage], headers: dict[str, ImageHeader], slots: list[Slot], overlapping_pairs: np.ndarray
) -> Iterator[dict[str, Any]]:
    names, splits = [image.name for image in images], [str(image.entry.split) for image in images]
    leaks = find_leaks(names, splits, [slot.digest for slot in slots], overlapping_pairs)
    for index, (image, slot) in enumerate(zip(images, slots, strict=True)):
        header, (leak_kind, source_index) = headers[image.entry.file], leaks.get(index, (None, None))
        yield {
            "name": image.name,
            "split": image.entry.split,
            "tag": image.entry.tag,
            "file": image.entry.file,
            **image.window._asdict(),
            "pack": slot.pack,
            "slot": slot.slot,
            "digest": slot.digest,
            "leak": leak_kind,
            "leaks_from": None if source_index is None else names[source_index],
            "crs": header.crs,
            "transform": _translate_transform(header.transform, image.window),
            "pixel_width_m": header.pixel_width_m,
            "pixel_height_m": header.pixel_height_m,
            "time": header.time,
        }


def _generate_box_rows(images: list[PlannedImage], classes: list[str]) -> Iterator[dict[str, Any]]:
    labels = {name: label for label, name in enumerate(classes)}
    annotations = (annotation for image in images for annotation in image.objects)
    outlines = [[annotation.corners] if annotation.corners else annotation.outline for annotation in annotations]
    corner_cells = iter(format_corner_cells(fit_enclosing_rectangles(outlines)))
    for index, image in enumerate(images):
        for annotation in image.objects:
            x0, y0, x1, y1 = annotation.box
            yield {
                "image": index,
                "image_name": image.name,
                "label": labels[annotation.name],
                "class_name": annotation.name,
                "x0": x0,
                "y0": y0,
                "x1": x1,
                "y1": y1,
                "role": annotation.role,
                "area": annotation.area or (x1 - x0) * (y1 - y0),
                "outline": annotation.outline,
                "corners": next(corner_cells),
            }


def _generate_negative_rows(images: list[PlannedImage]) -> Iterator[dict[str, Any]]:
    for index, image in enumerate(images):
        for x0, y0, x1, y1 in (annotation.box for annotation in image.negatives):
            yield {"image": index, "image_name": image.name, "x0": x0, "y0": y0, "x1": x1, "y1": y1}


def make_tables(
    dataset: Dataset,
    headers: dict[str, ImageHeader],
    images: list[PlannedImage],
    slots: list[Slot],
    overlapping_pairs: np.ndarray,
) -> dict[str, pa.Table]:
    overlap_rows = (
        {"first": first, "second": second, "first_name": images[first].name, "second_name": images[second].name}
        for first, second in overlapping_pairs.tolist()
    )
    rows_by_table = {
        "images": _generate_image_rows(images, headers, get_image_slots(images, slots), overlapping_pairs),
        "boxes": _generate_box_rows(images, dataset.classes),
        "negatives": _generate_negative_rows(images),
        "overlaps": overlap_rows,
        "problems": map(_make_problem_row, dataset.problems),
        "files": map(ImageHeader._asdict, headers.values()),
        "slots": map(Slot._asdict, slots),
    }
    return {name: make_table(name, rows) for name, rows in rows_by_table.items()}


def compute_counts(
    dataset: Dataset, headers: dict[str, ImageHeader], images: list[PlannedImage], tables: dict[str, pa.Table]
) -> dict[str, Any]:
    """Return the counts that `sarprep info` shows."""
    objects, split_counts = ObjectTable(tables["boxes"], len(images)), Counter(image.entry.split for image in images)
    class_counts = np.bincount(objects.labels[~objects.ignored], minlength=len(dataset.classes)).tolist()
    return {
        "images": len(images),
        "splits": {split: split_counts[split] for split in SPLITS},
        "empty_images": sum(not image.objects for image in images),
        "boxes": sum(class_counts),
        "boxes_by_class": dict(zip(dataset.classes, class_counts, strict=True)),
        "ignored_boxes": int(objects.ignored.sum()),
        "oriented_boxes": int(np.count_nonzero(has_corners(objects.corners) & ~objects.ignored)),
        "negatives": len(tables["negatives"]),
        "tags": dict(Counter(image.entry.tag for image in images if image.entry.tag)),
        "units": dict(Counter(header.units for header in headers.values() if header.units)),
        "problems": dict(Counter(problem.kind for problem in dataset.problems)),
        "leaks": dict(Counter(split for split, leak in iterate_rows(tables["images"], "split", "leak") if leak)),
        "notes": dataset.notes,
    }
