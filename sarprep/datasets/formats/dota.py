"""DOTA: four corners in pixels, a class, and a difficulty. Some converters write the class first."""

import math

from sarprep.datasets.files import get_stem
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.formats.parsers import Row, has_coordinates, is_number, map_rows
from sarprep.datasets.formats.yolo import MAX_NORMALIZED_COORDINATE
from sarprep.datasets.records import Annotation, ImageLabels, make_polygon_annotation, parse_number

DIFFICULTIES = ("0", "1", "2")


def _is_dota(fields: list[str]) -> bool:
    if not all(map(is_number, fields)):
        return any(field[0].isalpha() and field.lower() not in ("nan", "inf") for field in fields) or len(fields) > 8
    return len(fields) in (9, 10) and max(abs(parse_number(field)) for field in fields[1:8]) > MAX_NORMALIZED_COORDINATE


def accepts(rows: list[Row], file: str, context: FormatContext) -> bool:
    # An empty file has the format of its siblings.
    lines = [fields for _, fields in rows] or context.sample_directory_rows(file)
    return _is_dota(next(filter(has_coordinates, lines), []))


def _compute_skew(fields: list[str]) -> float:
    """Return the deviation of four corners from a rectangle, as a fraction of the diagonal."""
    values = [parse_number(field) for field in fields]
    a, b, c, d = (complex(x, y) for x, y in zip(values[::2], values[1::2], strict=True))
    diagonal = max(abs(a - c), abs(b - d))
    return (abs(a + c - b - d) + abs(abs(a - c) - abs(b - d))) / diagonal if diagonal else math.inf


def _is_class_first(lines: list[list[str]]) -> bool:
    """Return True if columns 2 to 9 form rectangles and columns 1 to 8 do not, for numeric classes."""
    lines = [fields for fields in lines if len(fields) > 8 and all(map(is_number, fields))]
    first = sum(min(_compute_skew(fields[1:9]), 1) for fields in lines)
    last = sum(min(_compute_skew(fields[:8]), 1) for fields in lines)
    if min(first, last) >= max(first, last) / 2:
        raise ValueError("the class could be the first number or the ninth. Write its name after the corners")
    return first < last


def _is_score(field: str) -> bool:
    return "." in field and is_number(field) and 0 <= float(field) <= 1


def _parse_name_and_role(fields: list[str]) -> tuple[str, str, bool]:
    """Return the class name, the role and whether there is a score, from the fields after the corners."""
    name_fields = [field for field in fields if not _is_score(field)] or fields[:1]
    has_scores = len(name_fields) < len(fields)
    difficulty = name_fields.pop() if len(name_fields) > 1 and name_fields[-1] in DIFFICULTIES else None
    # A number is part of a name such as "Boeing 737" only if the line ends with a difficulty.
    for field in name_fields[1:]:
        if is_number(field) and (difficulty is None or field in DIFFICULTIES or not field.isdecimal()):
            raise ValueError(f"the column {field} after the class is neither a difficulty nor a score")
    if is_number(name_fields[0]) and (len(name_fields) > 1 or not float(name_fields[0]).is_integer()):
        raise ValueError(f"{name_fields[0]} follows the eight coordinates, and is not a class")
    return " ".join(name_fields), "object" if difficulty in (None, "0") else "difficult", has_scores


def read_labels(rows: list[Row], file: str, context: FormatContext) -> list[ImageLabels]:
    labels = ImageLabels(file, (get_stem(file),), [])
    if context.is_export:  # DOTA has no class list, so an export adds one to keep the class order
        labels.classes = context.get_classes(file)

    def parse_row(fields: list[str]) -> Annotation:
        if len(fields) < 9:
            raise ValueError("DOTA needs eight coordinates and a class name, and YOLO a class number first")
        if not is_number(fields[0]):
            fields = [*fields[1:9], fields[0], *fields[9:]]
        elif all(map(is_number, fields)) and context.evaluate_for_directory(file, _is_class_first):
            labels.classes = context.get_classes(file)
            fields = [*fields[1:9], context.get_class_name(file, fields[0]), *fields[9:]]
        name, role, has_scores = _parse_name_and_role(fields[8:])
        labels.has_scores |= has_scores
        return make_polygon_annotation(name, [parse_number(field) for field in fields[:8]], role)

    labels.objects += map_rows(rows, parse_row)
    return [labels]
