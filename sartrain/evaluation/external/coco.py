"""COCO results files, with upright boxes or with Ultralytics' and our oriented ones."""

import json
from typing import Any

from sarprep.datasets.files import decode_text, open_label_file
from sarprep.datasets.records import compute_corners
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.external.coco_ids import Id, IdResolver, normalize_id
from sartrain.evaluation.external.images import ImageResolver
from sartrain.evaluation.external.records import MISSING_BOX, MISSING_CORNERS, create_detections, parse_numbers
from sartrain.structures.instances import Instances


def _parse_corners(row: dict[str, Any]) -> list[float]:
    if "poly" in row:
        return parse_numbers(row["poly"], 8)
    if "rbox" in row:  # centre, width, height and angle in radians
        return compute_corners(*parse_numbers(row["rbox"], 5))
    rings = row.get("segmentation")
    is_quadrilateral = isinstance(rings, list) and len(rings) == 1 and len(rings[0]) == 8
    return parse_numbers(rings[0]) if rings and is_quadrilateral else MISSING_CORNERS


def _parse_values(row: dict[str, Any]) -> list[float]:
    """Return the score, box and corners."""
    corners, box = _parse_corners(row), MISSING_BOX
    if "bbox" in row or corners is MISSING_CORNERS:
        x, y, width, height = parse_numbers(row["bbox"], 4)
        if width < 0 or height < 0:
            raise ValueError(f"the bbox {row['bbox']} is not x, y, width and height")
        box = [x, y, x + width, y + height]
    return [*parse_numbers([row["score"]]), *box, *corners]


def _get_names(rows: list[dict[str, Any]], field: str) -> list[str] | None:
    """Return the text in `field` of each row, or None unless every row has the field."""
    if not all(field in row for row in rows):
        return None
    for row in rows:
        if not isinstance(row[field], str):
            raise ValueError(f"the {field} {row[field]!r} is not a string")
    return [row[field] for row in rows]


def read_coco_results(resolver: ImageResolver, class_map: ClassMap) -> tuple[Instances, dict[str, Id]]:
    """Return the detections, and the id of each image name."""
    with open_label_file("", str(resolver.results.path)) as data:
        rows = json.loads(decode_text(data))
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ValueError("COCO results are a list, with an image_id, category_id, bbox and score in each entry")
        values = list(map(_parse_values, rows))
        image_ids, category_ids = ([normalize_id(row[key]) for row in rows] for key in ("image_id", "category_id"))
        image_names, class_names = _get_names(rows, "file_name"), _get_names(rows, "category_name")
    id_resolver = IdResolver(resolver, list(dict.fromkeys(image_ids)))
    if image_names is None:
        image_names = list(map(id_resolver.resolve_images().__getitem__, image_ids))
    if class_names is None:
        names_by_id = id_resolver.resolve_categories(list(dict.fromkeys(category_ids)), class_map)
        class_names = [names_by_id[category_id] for category_id in category_ids]
    detections = create_detections(resolver.results, resolver.cache, class_map, image_names, class_names, values)
    return detections, dict(zip(image_names, image_ids, strict=True))
