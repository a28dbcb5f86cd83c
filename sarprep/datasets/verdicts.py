"""Read a reviewed GeoPackage from `sartrain predict` as a dataset of crops around the reviewed detections."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from sarprep.datasets.classes import unify_classes
from sarprep.datasets.files import open_label_file
from sarprep.datasets.formats.parsers import map_records, parse_csv
from sarprep.datasets.map_labels import convert_geometry
from sarprep.datasets.matching import assign_image_names
from sarprep.datasets.records import Annotation, Box, Dataset, ImageEntry, ImageLabels, Problem, ReadOptions
from sarprep.datasets.vector_files import VectorLayer, read_vector_layers
from sarprep.geo.georeference import Georeference
from sarprep.geometry.windows import Window
from sarprep.products.base import Product
from sarprep.products.discovery import find_product
from sarprep.products.mosaics import find_mosaic
from sarprep.products.opening import open_product
from sarprep.raster.archives import split_archive_path
from sarprep.raster.radiometry import GreyRule
from sarprep.utils.errors import UserError

UNREVIEWED_ROLE = "difficult"
ROLES = {
    **dict.fromkeys(["ship", "true", "yes", "1"], "object"),
    **dict.fromkeys(["false", "no", "0"], "negative"),
    "": UNREVIEWED_ROLE,
}
BOX_COLUMNS = ("x0", "y0", "x1", "y1")
CORNER_COLUMNS = tuple(f"corner{number}{axis}" for number in (1, 2, 3, 4) for axis in "xy")
CROP_SIZE = 256  # small, because a ship that the detector missed is background in the crop
MAX_UNEDITED_DISTANCE = 1  # pixels between a feature's geometry and its pixel columns

Feature = dict[str, Any]


def _parse_verdict(verdict: object) -> str:
    """Return the annotation role for `verdict`."""
    text = "" if verdict is None else str(verdict).strip().lower()
    if text not in ROLES:
        raise ValueError(f"the verdict {verdict!r} is not ship, false or empty")
    return ROLES[text]


def _read_verdict_file(path: str) -> dict[str, str]:
    """Return the role of each reviewed detection id in a CSV."""
    if not os.path.isfile(path):
        raise UserError(f"There is no file {path}. --verdicts takes the CSV that the report saves.")
    roles: dict[str, str] = {}

    def parse_record(cells: dict[str, str]) -> None:
        role = _parse_verdict(cells["verdict"])
        if role != UNREVIEWED_ROLE and not cells["id"]:
            raise ValueError("the id is missing")
        if role != UNREVIEWED_ROLE and roles.setdefault(cells["id"], role) != role:
            raise ValueError(f"the id {cells['id']} has a second, different verdict")

    with open_label_file("", path) as data:
        if map_records(parse_csv(data), {"id", "verdict"}.issubset, parse_record) is None:
            raise ValueError("it has no header with the columns id and verdict")
    return roles


def _list_features(layer: VectorLayer) -> list[Feature]:
    columns = layer.attributes | {"geometry": layer.geometries}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _assign_roles(detections: list[Feature], path: str, verdict_path: str | None, problems: list[Problem]) -> None:
    """Set each detection's "role". The CSV overrides the GeoPackage, and a hand-drawn feature is a ship by default."""
    file_roles = _read_verdict_file(verdict_path) if verdict_path else {}
    unknown_ids = sorted(file_roles.keys() - {detection.get("id") for detection in detections})
    if unknown_ids and len(unknown_ids) == len(file_roles):
        raise UserError(f"No id in {verdict_path}, such as {unknown_ids[0]}, is in {path}. Use the file of its report.")
    problems += [Problem("verdict without detection", str(verdict_path), unknown_id) for unknown_id in unknown_ids]
    for detection in detections:
        try:
            role = file_roles.get(detection.get("id") or "") or _parse_verdict(detection.get("verdict"))
        except ValueError as error:
            raise UserError(f"In {path}, detection {detection.get('id')}: {error}. Correct it.") from None
        is_hand_drawn = detection.get("x0") is None and detection["geometry"] is not None
        detection["role"] = "object" if is_hand_drawn and role == UNREVIEWED_ROLE else role


def _find_scene_id(detection: Feature, scenes: dict[str, Feature], path: str) -> str:
    """Return the detection's scene: by `scene_id`, or for a hand-drawn feature by `file` and position."""
    if detection.get("sceneid") in scenes:
        return detection["sceneid"]
    candidates = [
        scene_id
        for scene_id, scene in scenes.items()
        if detection.get("file") in (None, "", scene.get("file"))
        and shapely.intersects(shapely.envelope(scene["geometry"]), detection["geometry"])
    ]
    if len(candidates) != 1:
        position = shapely.get_coordinates(detection["geometry"])[:1].round(5).ravel().tolist()
        raise UserError(
            f"The feature at {position} in {path} has no valid scene_id, and lies on {len(candidates)} scenes. "
            "Set its scene_id to that of a row in the layer scenes."
        )
    return candidates[0]


def _find_scene_product(scene: Feature, path: str) -> Product:
    """Return the scene's product, at its recorded path or at its original relative path beside the GeoPackage."""
    for candidate in filter(None, (scene.get("path"), scene.get("file"))):
        candidate = os.path.join(os.path.dirname(path), candidate)
        if os.path.exists(split_archive_path(candidate)[0]):
            return find_mosaic(find_product(os.path.abspath(candidate)))
    raise UserError(
        f"{path} has verdicts for the scene {scene.get('path')}, which is not a local file. "
        "Restore it, or set its `path` in the layer scenes to a local copy."
    )


def _make_annotation(detection: Feature, georeference: Georeference | None, default_class: str) -> Annotation | None:
    """Return the annotation from the pixel columns, or from the geometry if that was drawn or edited."""
    name, role, geometry = detection.get("class") or default_class, detection["role"], detection["geometry"]
    box, corners = ([detection.get(column) for column in columns] for columns in (BOX_COLUMNS, CORNER_COLUMNS))
    stored = None
    if None not in box:
        stored = Annotation(name, tuple(box), role, corners=() if None in corners else corners)  # type: ignore[arg-type]
    if georeference is None or geometry is None or geometry.is_empty:
        return stored
    drawn = convert_geometry(geometry, georeference, name, role)
    if stored and drawn.outline:
        outline = shapely.Polygon(np.reshape(stored.corners, (4, 2))) if stored.corners else shapely.box(*stored.box)
        distance = shapely.hausdorff_distance(outline, shapely.Polygon(np.reshape(drawn.outline[0], (-1, 2))))
        return stored if distance <= MAX_UNEDITED_DISTANCE else drawn
    return drawn


def _compute_crop_window(box: Box, height: int, width: int) -> Window:
    """Return a crop that contains `box`. Crops lie on a grid, so that further verdicts never move existing ones."""
    x0, y0, x1, y1 = box
    size = CROP_SIZE
    while max(x1 - x0, y1 - y0) > size / 2:
        size *= 2
    top, left = (int(centre // (size // 2)) * (size // 2) - size // 4 for centre in ((y0 + y1) / 2, (x0 + x1) / 2))
    return Window(max(min(top, height - size), 0), max(min(left, width - size), 0), min(size, height), min(size, width))


def read_verdict_dataset(path: str, options: ReadOptions) -> Dataset:
    """Return a dataset in which accepted detections are objects, rejected ones negatives, and the rest ignored."""
    layers = {layer.name: layer for layer in read_vector_layers(path)}
    if not layers.keys() >= {"detections", "scenes"}:
        raise UserError(
            f"{path} lacks the layers detections and scenes that `sartrain predict` writes. "
            "For your own polygons, set --source to a directory that contains this file and the images."
        )
    scenes = {scene.get("sceneid", ""): scene for scene in _list_features(layers["scenes"])}
    detections = _list_features(layers["detections"])
    problems: list[Problem] = []
    _assign_roles(detections, path, options.verdicts, problems)
    role_counts = Counter(detection["role"] for detection in detections)
    if not role_counts["object"]:
        raise UserError(
            f"No detection in {path} has the verdict ship ({role_counts['negative']:,} are false), and training needs "
            "some ships. Accept some in the report and pass its CSV as --verdicts, or set their verdict in QGIS."
        )
    default_class = Counter(filter(None, (detection.get("class") for detection in detections))).most_common(1)
    detections_by_scene = defaultdict(list)
    for detection in detections:
        detections_by_scene[_find_scene_id(detection, scenes, path)].append(detection)

    root, entries = Path(os.path.abspath(path)).anchor, []
    for scene_id, scene_detections in detections_by_scene.items():
        if all(detection["role"] == UNREVIEWED_ROLE for detection in scene_detections):
            continue
        product = _find_scene_product(scenes[scene_id], path)
        with open_product(product, GreyRule(band=options.band), options.units) as opened:
            size, georeference = (opened.raster.height, opened.raster.width), opened.georeference
        class_name = default_class[0][0] if default_class else "ship"
        objects = [
            annotation for row in scene_detections if (annotation := _make_annotation(row, georeference, class_name))
        ]
        windows = {
            _compute_crop_window(annotation.box, *size) for annotation in objects if annotation.role != UNREVIEWED_ROLE
        }
        labels = ImageLabels(os.path.basename(path), (product.path,), objects, format="verdicts")
        relative_path = Path(product.path).relative_to(root).as_posix()
        entries.append(
            ImageEntry(relative_path, labels, declared_split="train", windows=sorted(windows), product=product)
        )
    assign_image_names(entries)
    return Dataset(root, "verdicts", unify_classes(entries, options, problems), entries, problems)
