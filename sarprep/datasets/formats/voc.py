"""Pascal VOC XML and its relatives: SSDD, roLabelImg, RSDD-SAR, DSSDD, SIVED, AIR-SARShip and LabelMe's XML."""

import re
from typing import Any

from sarprep.datasets.files import get_stem
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.formats.parsers import normalize_tag
from sarprep.datasets.records import (
    UNRESOLVED_BOX,
    Annotation,
    ImageLabels,
    make_point_annotation,
    make_polygon_annotation,
    parse_flag,
    parse_number,
)

BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
COORDINATE_TAG = re.compile(r"xmin|x[01]|cx|point.*|pt|.*box.*|polygon")


def accepts(tree: Any, file: str, context: FormatContext) -> bool:
    return normalize_tag(tree.tag) == "annotation"


def _get_children(element: Any) -> dict[str, Any]:
    return {normalize_tag(child.tag): child for child in element.iterchildren("*")}


def _get_child_texts(element: Any) -> dict[str, str]:
    return {normalize_tag(child.tag): (child.text or "").strip() for child in element.iterchildren("*")}


def _parse_ring(element: Any, fields: dict[str, str]) -> list[float]:
    """Return the points of <x1> <y1> ... lists and of <point>x,y</point> lists."""
    if "x1" in fields:
        corner_numbers = sorted(int(name[1:]) for name in fields if name[0] == "x" and name[1:].isdecimal())
        return [parse_number(fields[f"{axis}{corner}"]) for corner in corner_numbers for axis in "xy"]
    tags = {tag for tag in fields if tag.startswith(("point", "pt")) and tag != "points"}
    if not tags:
        return []
    points = [point for point in element.iterchildren("*") if normalize_tag(point.tag) in tags]
    texts = ("{x} {y}".format(**_get_child_texts(point)) if len(point) else point.text or "" for point in points)
    ring = list(map(parse_number, " ".join(texts).replace(",", " ").split()))
    if len(ring) != 2 * len(points):
        raise ValueError("a point is not two numbers")
    return ring[:-2] if len(ring) > 8 and ring[:2] == ring[-2:] else ring


def _parse_rotated_box(fields: dict[str, str]) -> tuple[float, ...]:
    for prefix in ("", "rotated_bbox_"):
        if f"{prefix}cx" in fields:
            angle = fields.get(f"{prefix}angle") or fields.get(f"{prefix}theta") or 0
            return *(parse_number(fields[prefix + name]) for name in ("cx", "cy", "w", "h")), parse_number(angle)
    return ()


def _collect_shapes(element: Any, fields: dict[str, str]) -> list[tuple[Any, dict[str, str]]]:
    """Return `element` and its descendants that may contain coordinates, each with its children's texts."""
    elements = [(element, fields)]
    for child in element.iterchildren("*"):
        if len(child) and normalize_tag(child.tag) != "part":
            elements += _collect_shapes(child, _get_child_texts(child))
    return elements


def _parse_annotation(element: Any, fields: dict[str, str], labels: ImageLabels) -> Annotation:
    boxes: list[Any] = []
    ring: list[float] = []
    corners: list[float] = []
    rotated: tuple[float, ...] = ()
    name = fields.get("name")
    for shape, values in _collect_shapes(element, fields):
        if "xmin" in values:
            boxes.append(tuple([parse_number(values[tag]) for tag in BOX_TAGS]))
        if "name" in values and normalize_tag(shape.tag) == "possibleresult":
            name = name or values["name"]
        points = _parse_ring(shape, values)
        ring = max(ring, points, key=len)  # prefer the outline to the rotated box
        if len(points) == 8 and "x1" in values:
            corners = points
        if not ring and not rotated and (rotated := _parse_rotated_box(values)):
            labels.is_height_first = [tag for tag in values if tag in ("h", "w")] == ["h", "w"]

    if not name:
        raise ValueError("<name> is missing")
    if len(boxes) > 1:
        raise ValueError("there are several boxes")
    if fields.get("coordinate", "pixel").lower() != "pixel":
        raise ValueError(f"the coordinates are {fields['coordinate']}, not pixels")
    labels.has_scores |= "score" in fields or "confidence" in fields
    role = "difficult" if parse_flag(fields.get("difficult")) else "object"
    if boxes:
        outline = [ring] if len(ring) >= 6 else []
        return Annotation(name, boxes[0], role, outline, rotated=() if ring else rotated, corners=corners)
    if ring:
        return (
            make_point_annotation(name, ring)
            if len(ring) == 2
            else make_polygon_annotation(name, ring, role)._replace(corners=corners)
        )
    if not rotated:
        raise ValueError("there is no box, polygon or point")
    return Annotation(name, UNRESOLVED_BOX, role, rotated=rotated)


def _collect_objects(element: Any) -> list[Any]:
    """Return the <object> elements at any depth. A shape outside them raises ValueError, or it would be lost."""
    elements = []
    for child in element.iterchildren("*"):
        tag = normalize_tag(child.tag)
        if tag == "object":
            if len(child) or child.attrib or (child.text or "").strip():
                elements.append(child)
        elif COORDINATE_TAG.fullmatch(tag) or (child.attrib and any(map(COORDINATE_TAG.fullmatch, child.attrib))):
            raise ValueError(f"<{tag}> on line {child.sourceline} is outside any <object>")
        elif len(child) and tag not in ("size", "source"):
            elements += _collect_objects(child)
    return elements


def _parse_declared_size(element: Any) -> tuple[float, float] | None:
    try:
        fields = _get_child_texts(element)
        return parse_number(fields["height"]), parse_number(fields["width"])
    except (AttributeError, KeyError, ValueError):
        return None  # the actual image size is used


def parse_labels(tree: Any, file: str) -> ImageLabels:
    parts = _get_children(tree)
    declared = parts.get("filename")
    if declared is None and "source" in parts:
        declared = _get_children(parts["source"]).get("filename")
    names = (get_stem(file),) if declared is None else (get_stem(file), declared.text or "")
    labels = ImageLabels(file, names, [], _parse_declared_size(parts.get("size")))
    for element in _collect_objects(tree):
        fields = _get_child_texts(element)
        try:
            if not parse_flag(fields.get("deleted")):
                labels.objects.append(_parse_annotation(element, fields, labels))
        except ValueError as error:
            raise ValueError(f"in the object on line {element.sourceline}, {error}") from None
    return labels


def read_labels(tree: Any, file: str, context: FormatContext) -> list[ImageLabels]:
    return [parse_labels(tree, file)]
