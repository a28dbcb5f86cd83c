"""YOLO: a class index, then the normalised coordinates of a box, a polygon or a rotated box's corners.

Ultralytics may append a score and a track id, which must not be parsed as coordinates.
"""

from sarprep.datasets.files import get_stem
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.formats.parsers import Row, has_coordinates, map_rows
from sarprep.datasets.records import Annotation, ImageLabels, make_polygon_annotation, parse_number

MAX_NORMALIZED_COORDINATE = 2  # a larger coordinate is in pixels


def accepts(rows: list[Row], file: str, context: FormatContext) -> bool:
    return not rows or any(has_coordinates(fields) for _, fields in rows)


def _all_end_in_integers(lines: list[list[str]]) -> bool:
    return all(fields[-1].isdecimal() for fields in lines)


def _ends_in_id(values: list[float], file: str, context: FormatContext) -> bool:
    """Return True if the last value is a track id. One polygon may end at the image edge, but not all of them."""
    if len(values) < 6 or len(values) % 2 or not values[-1].is_integer():
        return False
    if len(values) == 6 or values[-1] > 1:
        return True
    return context.evaluate_for_directory(file, _all_end_in_integers)


def _has_keypoints(values: list[float], file: str, context: FormatContext) -> bool:
    config = context.get_config(file)
    if config and config.has_keypoints:
        return True
    return len(values) % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}  # visibility flags


def _extract_coordinates(values: list[float], file: str, context: FormatContext) -> tuple[list[float], bool]:
    """Return the coordinates among `values`, and whether a score follows them."""
    if len(values) == 4:
        return values, False
    if len(values) < 4:
        raise ValueError("YOLO needs a class and then four numbers or an outline's x y pairs")
    if _has_keypoints(values, file, context):
        return values[:4], False
    if _ends_in_id(values, file, context):
        values = values[:-1]
    if len(values) % 2 == 0:
        return values, False
    if not 0 <= values[-1] <= 1 and max(values[:-1]) <= MAX_NORMALIZED_COORDINATE:
        raise ValueError(f"the extra column, {values[-1]:g}, is not a score. Write a rotated box as its four corners")
    return values[:-1], True


def read_labels(rows: list[Row], file: str, context: FormatContext) -> list[ImageLabels]:
    labels = ImageLabels(file, (get_stem(file),), [], is_normalized=True, classes=context.get_classes(file))

    def parse_row(fields: list[str]) -> Annotation:
        values, has_scores = _extract_coordinates([parse_number(field) for field in fields][1:], file, context)
        labels.has_scores |= has_scores
        if max(values) > MAX_NORMALIZED_COORDINATE:
            raise ValueError(f"{max(values):g} looks like pixels, but YOLO's coordinates run from 0 to 1")
        name = context.get_class_name(file, fields[0])
        if len(values) > 4:
            return make_polygon_annotation(name, values)
        x, y, width, height = values
        return Annotation(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))

    labels.objects += map_rows(rows, parse_row)
    return [labels]
