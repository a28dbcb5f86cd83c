"""COCO JSON, including the rotated boxes of converters and CVAT. Ids are local to their file."""

from typing import Any

from sarprep.datasets.files import infer_tag
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.records import (
    UNRESOLVED_BOX,
    Annotation,
    ImageLabels,
    compute_bounding_box,
    make_polygon_annotation,
    make_rotated_annotation,
    parse_flag,
    parse_number,
)

ANGLE_KEYS = {"angle", "theta", "rotation"}


def _normalize_keys(row: dict[str, Any], required_key: str) -> dict[str, Any]:
    """Return `row`, with lower-case keys if it lacks `required_key`."""
    return row if required_key in row else {key.lower(): value for key, value in row.items()}


def _normalize_id(value: Any) -> Any:
    """Return one value for the ids 7, 7.0 and "7"."""
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _parse_outline(shapes: Any) -> list[list[float]]:
    if not shapes or not isinstance(shapes, list):  # a run-length mask has no polygon
        return []
    rings = shapes if isinstance(shapes[0], list) else [shapes]
    return [[parse_number(value) for value in ring] for ring in rings if len(ring) >= 6 and len(ring) % 2 == 0]


def _has_rle_mask(row: dict[str, Any]) -> bool:
    return isinstance(row.get("segmentation"), dict)


def _is_crowd(row: dict[str, Any], is_all_crowd: bool) -> bool:
    """Return False for a mask of one object: CVAT and other tools set `iscrowd` on every run-length mask."""
    attributes = row.get("attributes")
    if _has_rle_mask(row) and isinstance(attributes, dict):
        return parse_flag(attributes.get("iscrowd") or attributes.get("is_crowd"))
    return parse_flag(row.get("iscrowd")) and not (is_all_crowd and _has_rle_mask(row))


def _parse_role(row: dict[str, Any], is_all_crowd: bool) -> str:
    if row.get("role") == "difficult":  # written by `sarprep export` to distinguish them from crowds
        return "difficult"
    if _is_crowd(row, is_all_crowd):
        return "crowd"
    return "difficult" if parse_flag(row.get("ignore")) else "object"


def _parse_annotation(row: dict[str, Any], name: str, is_all_crowd: bool) -> Annotation:
    outline = _parse_outline(row.get("segmentation"))
    role = _parse_role(row, is_all_crowd)
    area = parse_number(row.get("area") or 0) or None
    values = list(map(parse_number, row.get("bbox") or row.get("rbox") or row.get("rbbox") or ()))
    if len(values) == 4 and not outline and not ANGLE_KEYS.isdisjoint(row):
        values += [parse_number(row[key]) for key in ANGLE_KEYS if row.get(key)]
    if len(values) == 8:
        return make_polygon_annotation(name, values, role)
    if not values or (len(values) == 5 and outline):
        return Annotation(
            name, compute_bounding_box([value for ring in outline for value in ring]), role, outline, area
        )
    if len(values) == 5:
        return Annotation(name, UNRESOLVED_BOX, role, rotated=tuple(values))
    if len(values) != 4:
        raise ValueError(f"the bbox {values} is neither x, y, width, height nor a rotated box")
    x, y, width, height = values
    box = x, y, x + width, y + height
    if isinstance(attributes := row.get("attributes"), dict) and attributes.get("rotation") and not outline:
        return make_rotated_annotation(name, box, parse_number(attributes["rotation"]), role)
    corners = [parse_number(value) for value in row["corners"]] if len(row.get("corners") or ()) == 8 else []
    return Annotation(name, box, role, outline, area, corners=corners)


def accepts(document: Any, file: str, context: FormatContext) -> bool:
    images = _normalize_keys(document, "images").get("images") if isinstance(document, dict) else None
    return isinstance(images, list) and all(isinstance(row, dict) for row in images[:1])


def read_labels(document: dict[str, Any], file: str, context: FormatContext) -> list[ImageLabels]:
    document = _normalize_keys(document, "images")
    images: dict[Any, ImageLabels] = {}
    for row in document["images"]:
        row = _normalize_keys(row, "file_name")
        if _normalize_id(row["id"]) in images:
            raise ValueError(f"two images have the id {row['id']!r}")
        declared = row.get("height") and row.get("width")
        size = (parse_number(row["height"]), parse_number(row["width"])) if declared else None
        images[_normalize_id(row["id"])] = ImageLabels(file, (str(row["file_name"]),), [], size)

    categories = [_normalize_keys(row, "name") for row in document.get("categories", [])]
    names = {_normalize_id(row["id"]): str(row["name"]).strip() for row in categories}
    if any(row["name"] is None for row in categories) or "" in names.values():
        raise ValueError("a category has no name")
    used = set()
    rows = [_normalize_keys(row, "image_id") for row in document.get("annotations", [])]
    is_all_crowd = all(parse_flag(row.get("iscrowd")) for row in rows)
    for row in rows:
        image, category = _normalize_id(row["image_id"]), _normalize_id(row["category_id"])
        if category not in names:
            raise ValueError(f"an annotation has the category_id {category!r}, which no category has")
        if image not in images:
            images[image] = ImageLabels(file, (f"image id {image}",), [])
        images[image].objects.append(_parse_annotation(row, names[category], is_all_crowd))
        images[image].has_scores |= "score" in row
        used.add(category)

    # Roboflow and labelme declare an unused parent or background category.
    placeholders = {row.get("supercategory") for row in categories if row.get("supercategory") != row["name"]}
    placeholders |= {"_background_", "__background__", "background"}
    order = sorted(names, key=lambda key: (isinstance(key, str), key))
    classes = [names[key] for key in order if key in used or names[key] not in placeholders]
    for labels in images.values():
        labels.classes = classes
    # A file without an "annotations" key does not label its images as empty.
    return list(images.values()) if "annotations" in document or infer_tag(file) else []
