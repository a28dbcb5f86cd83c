"""CVAT for images 1.1: one XML file for a whole task."""

from typing import Any

from sarprep.datasets.files import infer_split
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.formats.parsers import normalize_tag
from sarprep.datasets.records import (
    Annotation,
    ImageLabels,
    make_point_annotation,
    make_polygon_annotation,
    make_rotated_annotation,
    parse_flag,
    parse_number,
)


def accepts(tree: Any, file: str, context: FormatContext) -> bool:
    return normalize_tag(tree.tag) == "annotations"


def _parse_annotation(shape: Any) -> Annotation:
    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.attrib[name]) for name in names]

    kind, name = normalize_tag(shape.tag), shape.attrib["label"].strip()
    if not name:
        raise ValueError(f"<{kind}> on line {shape.sourceline} has an empty label")
    role = "difficult" if parse_flag(shape.findtext("{*}attribute[@name='difficult']")) else "object"
    if kind in ("polygon", "polyline", "points"):
        points = [parse_number(value) for value in shape.attrib["points"].replace(";", ",").split(",")]
        return make_polygon_annotation(name, points, role) if kind == "polygon" else make_point_annotation(name, points)
    if kind == "box":
        x0, y0, x1, y1 = parse_attributes("xtl", "ytl", "xbr", "ybr")
    elif kind == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        x0, y0, x1, y1 = x - radius_x, y - radius_y, x + radius_x, y + radius_y
    elif kind == "mask":
        x0, y0, width, height = parse_attributes("left", "top", "width", "height")
        x1, y1 = x0 + width, y0 + height
    else:
        raise ValueError(f"<{kind}> on line {shape.sourceline} is not a box, polygon, ellipse or mask")
    return make_rotated_annotation(name, (x0, y0, x1, y1), parse_number(shape.get("rotation", 0)), role)


def read_labels(tree: Any, file: str, context: FormatContext) -> list[ImageLabels]:
    label_elements = tree.iterfind("{*}meta//{*}labels/{*}label")
    classes = [label.findtext("{*}name").strip() for label in label_elements if label.findtext("{*}type") != "tag"]
    all_labels = []
    for image in tree.iterchildren("*"):
        kind = normalize_tag(image.tag)
        if kind in ("version", "meta"):
            continue
        if kind != "image":
            raise ValueError(f"<{kind}> on line {image.sourceline} is not an <image>. Export it as CVAT for images")
        objects = [_parse_annotation(shape) for shape in image.iterchildren("*") if normalize_tag(shape.tag) != "tag"]
        size = (parse_number(image.get("height")), parse_number(image.get("width"))) if image.get("height") else None
        split = infer_split(image.get("subset", ""))
        all_labels.append(ImageLabels(file, (image.attrib["name"],), objects, size, classes=classes, split=split))
    return all_labels
