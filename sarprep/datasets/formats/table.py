"""CSV with a header and one row per object: xView3, SARFish, Roboflow and TensorFlow label tables."""

import re
from collections.abc import Iterable

from sarprep.datasets.files import infer_split
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.formats.parsers import MAX_TITLE_ROWS, Row, map_records, normalize_column_name
from sarprep.datasets.records import (
    POINT_BOX_SIDE,
    Annotation,
    ImageLabels,
    make_point_annotation,
    make_polygon_annotation,
    parse_flag,
    parse_number,
)

# Column names in lower case, without separators.
PRODUCT_COLUMNS = ("grdproductidentifier", "slcproductidentifier", "productidentifier")  # SARFish
IMAGE_COLUMNS = (*PRODUCT_COLUMNS, "sceneid", "filename", "file", "imagename", "imagepath", "image", "imageid", "path")
SPLIT_COLUMNS = ("split", "subset", "set", "partition")
CLASS_COLUMNS = ("class", "classname", "label", "category", "name")
COORDINATE_COLUMNS = (
    ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("detectscenecolumn", "detectscenerow"),
)
ANGLE_COLUMNS = {"angle", "theta", "rotation"}
XVIEW3_PIXEL_METRES = 10


def _is_header(columns: set[str]) -> bool:
    return bool(set(IMAGE_COLUMNS) & columns) and any(map(columns.issuperset, COORDINATE_COLUMNS))


def accepts(rows: list[Row], file: str, context: FormatContext) -> bool:
    return any(_is_header(set(map(normalize_column_name, row.fields))) for row in rows[:MAX_TITLE_ROWS])


def _get_first_cell(cells: dict[str, str], columns: Iterable[str]) -> str:
    return next((cells[column] for column in columns if column in cells), "")


def parse_cell(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", cell):
        raise ValueError(f"the comma in {cell} could mark decimals or thousands. Write it with a point, or with none")
    return parse_number(cell.replace(",", "."))


def is_blank(cell: str) -> bool:
    return cell.lower() in ("", "nan", "na", "null", "none")


def _parse_name_and_role(cells: dict[str, str]) -> tuple[str, str]:
    is_uncertain = parse_flag(cells.get("difficult")) or cells.get("confidence", "").upper() == "LOW"
    if "isvessel" in cells:  # xView3 also labels platforms and turbines, and objects that may be either
        is_uncertain |= is_blank(cells["isvessel"])
        name = "ship" if parse_flag(cells["isvessel"]) or is_blank(cells["isvessel"]) else "non-vessel"
    else:
        name = _get_first_cell(cells, CLASS_COLUMNS) if cells.keys() & set(CLASS_COLUMNS) else "object"
    if not name:
        raise ValueError("the class is missing")
    return name, "difficult" if is_uncertain else "object"


def _parse_annotation(cells: dict[str, str]) -> Annotation | None:
    """Return the row's annotation, or None for a row without coordinates, which declares an empty image."""
    for shape in COORDINATE_COLUMNS:
        if cells.keys() >= set(shape) and not all(is_blank(cells[column]) for column in shape):
            name, role = _parse_name_and_role(cells)
            values = [parse_cell(cells[column]) for column in shape]
            if len(values) == 8:
                return make_polygon_annotation(name, values, role)
            if len(values) == 4:
                return Annotation(name, (values[0], values[1], values[2], values[3]), role)
            metres = cells.get("vessellengthm", "")
            length = 0 if is_blank(metres) else parse_cell(metres) / XVIEW3_PIXEL_METRES
            return make_point_annotation(name, values, POINT_BOX_SIDE + length)
    return None


def read_labels(rows: list[Row], file: str, context: FormatContext) -> list[ImageLabels]:
    images: dict[str, ImageLabels] = {}

    def parse_record(cells: dict[str, str]) -> None:
        if ANGLE_COLUMNS & cells.keys() and "x4" not in cells:
            raise ValueError("there is a column of angles. Write a rotated box as its corners, x1, y1 to x4, y4")
        # SARFish's coordinates are in the pixels of the product of `product_type`, not those of xView3's `scene_id`.
        product_column = f"{cells.get('producttype', '').lower()}productidentifier"
        if not (image := _get_first_cell(cells, (product_column, *IMAGE_COLUMNS))):
            raise ValueError("the image name is missing")
        if image not in images:
            images[image] = ImageLabels(file, (image,), [], split=infer_split(_get_first_cell(cells, SPLIT_COLUMNS)))
        if annotation := _parse_annotation(cells):
            images[image].objects.append(annotation)
        images[image].has_scores |= "score" in cells

    map_records(rows, _is_header, parse_record)
    return list(images.values())
