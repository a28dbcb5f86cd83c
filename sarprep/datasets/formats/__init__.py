"""The label formats. `accepts` recognises a parsed file, and `read_labels` converts all of it.

A reader raises ValueError or KeyError for unrecognised content; the caller adds the file name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sarprep.datasets.formats import coco, cvat, dota, labelme, parsers, table, voc, yolo
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.records import ImageLabels


class LabelFormat(NamedTuple):
    name: str
    suffix: str
    is_multi_image: bool  # one file labels many images
    accepts: Callable[[Any, str, FormatContext], bool]
    read_labels: Callable[[Any, str, FormatContext], list[ImageLabels]]


PARSERS: dict[str, Callable[[bytes], Any]] = {
    ".json": parsers.parse_json,
    ".xml": parsers.parse_xml,
    ".txt": parsers.parse_rows,
    ".csv": parsers.parse_csv,
}
# The first format that accepts a file reads it. Between formats that label equally many images, the earlier wins.
FORMATS = (
    LabelFormat("coco", ".json", True, coco.accepts, coco.read_labels),
    LabelFormat("voc", ".xml", False, voc.accepts, voc.read_labels),
    LabelFormat("cvat", ".xml", True, cvat.accepts, cvat.read_labels),
    LabelFormat("labelme", ".json", False, labelme.accepts, labelme.read_labels),
    LabelFormat("dota", ".txt", False, dota.accepts, dota.read_labels),
    LabelFormat("yolo", ".txt", False, yolo.accepts, yolo.read_labels),
    LabelFormat("csv", ".csv", True, table.accepts, table.read_labels),
)
