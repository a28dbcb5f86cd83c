"""LabelMe JSON, one file per image, including the rotated boxes of X-AnyLabeling."""

import math
from typing import Any

from sarprep.datasets.files import get_stem
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.records import (
    Annotation,
    ImageLabels,
    compute_bounding_box,
    make_point_annotation,
    make_polygon_annotation,
    parse_flag,
    parse_number,
)


def accepts(document: Any, file: str, context: FormatContext) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list)


def _parse_annotation(shape: dict[str, Any]) -> Annotation:
    name, kind = str(shape["label"] or "").strip(), shape.get("shape_type") or "polygon"
    if not name:
        raise ValueError("a shape has no label")
    points = [parse_number(value) for x, y in shape["points"] for value in (x, y)]
    role = (
        "difficult" if parse_flag(shape.get("difficult") or (shape.get("flags") or {}).get("difficult")) else "object"
    )
    if kind in ("rectangle", "mask"):
        return Annotation(name, compute_bounding_box(points), role)
    if kind in ("polygon", "rotation", "oriented_rectangle", "quadrilateral"):
        return make_polygon_annotation(name, points, role)
    if kind == "circle":
        (x, y), radius = points[:2], math.dist(points[:2], points[2:])
        return Annotation(name, (x - radius, y - radius, x + radius, y + radius), role)
    if kind in ("point", "points", "line", "linestrip"):
        return make_point_annotation(name, points)
    raise ValueError(f"the shape type {kind!r} is not a rectangle, polygon or circle")


def read_labels(document: dict[str, Any], file: str, context: FormatContext) -> list[ImageLabels]:
    height, width = document.get("imageHeight"), document.get("imageWidth")
    size = (parse_number(height), parse_number(width)) if height and width else None
    names = get_stem(file), str(document.get("imagePath") or "")
    return [ImageLabels(file, names, [_parse_annotation(shape) for shape in document["shapes"]], size)]
