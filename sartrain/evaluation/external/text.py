"""Results in text files: YOLO's, with a file per image, and DOTA's, with a file per class."""

import re
from pathlib import Path

import numpy as np

from sarprep.datasets.files import decode_lines, get_stem, open_label_file
from sarprep.exports.labels import compute_dota_class_names
from sarprep.geometry.oriented import convert_corners_to_boxes
from sarprep.products.listing import filter_by_suffix, list_files
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.external.images import ImageResolver
from sartrain.evaluation.external.records import MISSING_BOX, MISSING_CORNERS, create_detections, parse_numbers
from sartrain.structures.instances import Instances

MAX_NORMALIZED_COORDINATE = 8  # a poor detector's boxes may extend far beyond the image; larger values are pixels
DOTA_FILE_NAME = re.compile(r"(?i)task([12])_(.+)\.txt")  # task 1 has oriented boxes, and task 2 upright ones


def _parse_yolo_values(values: list[float], image_size: np.ndarray) -> list[float]:
    """Return the score, box and corners of a line's values after its class."""
    if len(values) < 5 or len(values) % 2 == 0:
        raise ValueError("a line does not end in a score. With Ultralytics, predict with save_conf=True")
    if max(values) > MAX_NORMALIZED_COORDINATE:
        raise ValueError(f"{max(values):g} looks like pixels, but YOLO's coordinates are normalized to 0..1")
    points, score = np.reshape(values[:-1], (-1, 2)) * image_size, values[-1]
    if len(points) == 2:
        return [score, *(points[0] - points[1] / 2), *(points[0] + points[1] / 2), *MISSING_CORNERS]
    if len(points) == 4:
        return [score, *MISSING_BOX, *points.ravel()]
    return [score, *convert_corners_to_boxes(points[None])[0], *MISSING_CORNERS]


def read_yolo_results(resolver: ImageResolver, class_map: ClassMap) -> Instances:
    """Read a directory of YOLO predictions, whose class indices are the cache's unless `class_map` lists them."""
    path, classes = resolver.results.path, resolver.cache.classes
    directory = str(path / "labels" if (path / "labels").is_dir() else path)
    class_names_by_id = {str(label): name for label, name in enumerate(classes)} | dict(class_map)
    image_names, class_names, values = [], [], []
    for file in filter_by_suffix(list_files(directory), ".txt"):
        image_size = resolver.find_size(image_name := get_stem(file))
        with open_label_file(directory, file) as data:
            for line in filter(None, decode_lines(data)):
                label, *numbers = parse_numbers(line.split())
                values.append(_parse_yolo_values(numbers, image_size))
                if f"{label:g}" not in class_names_by_id:
                    raise ValueError(
                        f"it has the class {label:g}, but the cache's are 0 to {len(classes) - 1}. Map it with "
                        f"--class-map {label:g}=NAME"
                    )
                image_names.append(image_name)
                class_names.append(class_names_by_id[f"{label:g}"])
    return create_detections(resolver.results, resolver.cache, {}, image_names, class_names, values)


def list_dota_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, and otherwise its `Task1_CLASS.txt` files or else its `Task2_CLASS.txt` files."""
    if path.is_file():
        return [path]
    tasks = {file: match[1] for file in sorted(path.iterdir()) if (match := DOTA_FILE_NAME.fullmatch(file.name))}
    first_task = min(tasks.values(), default=None)
    return [file for file, task in tasks.items() if task == first_task]


def _parse_dota_line(line: str, is_oriented: bool) -> tuple[str, list[float]]:
    """Return the image name, and the score, box and corners."""
    number_count = 9 if is_oriented else 5
    image_name, *fields = line.rsplit(maxsplit=number_count)
    if len(fields) != number_count:
        raise ValueError(f"the line {line[:80]!r} is not an image name, a score and {number_count - 1} coordinates")
    score, *coordinates = parse_numbers(fields)
    return image_name, [score, *MISSING_BOX, *coordinates] if is_oriented else [score, *coordinates, *MISSING_CORNERS]


def read_dota_results(resolver: ImageResolver, class_map: ClassMap) -> Instances:
    """Read DOTA's per-class files. A file of another name holds task 1 results of a single class."""
    cache = resolver.cache
    classes_by_export_name = dict(zip(compute_dota_class_names(cache.classes), cache.classes, strict=True))
    image_names, class_names, values = [], [], []
    for file in list_dota_files(resolver.results.path):
        match = DOTA_FILE_NAME.fullmatch(file.name)
        task, class_name = match.groups() if match else ("1", file.stem)
        if not match and len(cache.classes) == 1:
            class_name = cache.classes[0]
        class_name = classes_by_export_name.get(class_name, class_name)
        with open_label_file("", str(file)) as data:
            for line in filter(None, decode_lines(data)):
                image_name, line_values = _parse_dota_line(line, is_oriented=task == "1")
                image_names.append(image_name)
                class_names.append(class_name)
                values.append(line_values)
    return create_detections(resolver.results, cache, class_map, image_names, class_names, values)
