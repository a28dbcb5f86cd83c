"""Parse each candidate label file in its format, and record why the other files were not read."""

import os
import re
from typing import NamedTuple

from sarprep.datasets.files import (
    decode_text,
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    is_prediction_path,
    open_label_file,
)
from sarprep.datasets.formats import FORMATS, PARSERS
from sarprep.datasets.formats.context import FormatContext
from sarprep.datasets.matching import ImageIndex
from sarprep.datasets.records import UNRESOLVED_BOX, ImageLabels
from sarprep.datasets.yolo_config import YoloConfigIndex, is_class_list
from sarprep.products.listing import filter_by_suffix
from sarprep.utils.errors import UserError

# Unsupported label formats. An image with such a file is not treated as empty.
UNSUPPORTED_SUFFIXES = (".jsonl", ".kml", ".kmz", ".mat", ".xlsx")
VECTOR_SUFFIXES = (".geojson", ".gpkg", ".shp", ".fgb")
SAFE_METADATA = re.compile(r"\.safe/(annotation|preview|support)/", re.IGNORECASE)
LABEL_KEYS = re.compile(rb'"(images|annotations|categories|shapes)"|<annotation|^\s*$', re.IGNORECASE)
MAX_NORMALIZED_COORDINATE = 1.01


class LabelFiles(NamedTuple):
    labels: list[ImageLabels]
    unread: dict[str, str]  # reason by file
    vector_files: list[str]  # in map coordinates; also in `unread`, since `map_labels` reads them


def _is_auxiliary_file(file: str) -> bool:
    name = get_basename(file).lower()
    return name.startswith(("readme", "license", "licence")) or name.endswith(".aux.xml") or is_class_list(name)


def _is_label_file(file: str, image_index: ImageIndex) -> bool:
    """Return True if a parse error in `file` is fatal. Errors in notes and detector outputs are not."""
    if is_prediction_path(get_directory(file)) and not all(map(is_prediction_path, image_index.directories)):
        return False
    if get_stem(file) in image_index:
        return True
    if file.lower().endswith(".txt"):
        return False
    if (
        file.lower().endswith(".csv")
        or infer_split(get_basename(file))
        or re.search("annotation|instances", get_basename(file))
    ):
        return True
    if not os.path.isfile(path := os.path.join(image_index.root, file)):
        return False
    with open(path, "rb") as stream:
        return LABEL_KEYS.search(stream.read(1 << 16).replace(b"\0", b"")) is not None


def _is_geojson(root: str, file: str) -> bool:
    if not file.lower().endswith(".json"):
        return False
    with open_label_file(root, file) as data:
        return '"FeatureCollection"' in decode_text(data)


def _has_normalized_coordinates(labels: ImageLabels) -> bool:
    """Return True if all coordinates are in 0..1. As pixels, they would all be inside the first pixel."""
    for annotation in labels.objects:
        if max(annotation.box) > MAX_NORMALIZED_COORDINATE or annotation.box == UNRESOLVED_BOX:
            return False
    return any(value % 1 for annotation in labels.objects for value in annotation.box)


def _read_file(root: str, file: str, context: FormatContext) -> list[ImageLabels] | None:
    suffix = f".{file.rpartition('.')[2].lower()}"
    with open_label_file(root, file) as data:
        content = PARSERS[suffix](data)
        candidates = (candidate for candidate in FORMATS if candidate.suffix == suffix)
        label_format = next((candidate for candidate in candidates if candidate.accepts(content, file, context)), None)
        if label_format is None:
            return None
        all_labels = label_format.read_labels(content, file, context)
    source = file if label_format.is_multi_image else get_directory(file)
    for labels in all_labels:
        labels.format, labels.source = label_format.name, source
        if not labels.is_normalized and _has_normalized_coordinates(labels):
            labels.is_normalized = True
            labels.objects = [annotation._replace(area=None) for annotation in labels.objects]
    return all_labels


def read_labels(files: list[str], image_index: ImageIndex, configs: YoloConfigIndex) -> LabelFiles:
    """Read the labels in `files`. A malformed label file raises UserError; other unread files get a reason."""
    candidates = [
        file
        for file in filter_by_suffix(files, *PARSERS)
        if (not _is_auxiliary_file(file) or get_stem(file) in image_index) and not SAFE_METADATA.search(file)
    ]
    text_files = filter_by_suffix(candidates, ".txt")
    image_text_files = [file for file in text_files if get_stem(file) in image_index]
    # Read text files only in directories where one is named after an image, so that orphan labels are reported.
    directories = set(map(get_directory, image_text_files))
    unread = {file: "it is named after no image" for file in text_files if get_directory(file) not in directories}
    unread |= dict.fromkeys(filter_by_suffix(files, *UNSUPPORTED_SUFFIXES), "its format is not supported")
    vector_files = filter_by_suffix(files, *VECTOR_SUFFIXES)
    all_labels, context = [], FormatContext(image_index.root, image_text_files, configs)
    for file in candidates:
        if file in unread:
            continue
        try:
            labels = _read_file(image_index.root, file, context)
        except UserError as error:
            if _is_label_file(file, image_index):
                raise
            unread[file] = str(error)
            continue
        if labels is None and _is_geojson(image_index.root, file):
            vector_files.append(file)
        elif labels is None:
            unread[file] = "it is in no known label format"
        elif not labels:
            unread[file] = "it labels no image"
        else:
            all_labels += labels
    unread |= dict.fromkeys(vector_files, "labels in map coordinates are read only if there are none in pixels")
    return LabelFiles(all_labels, unread, vector_files)
