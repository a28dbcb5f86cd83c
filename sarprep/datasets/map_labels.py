"""Convert labels in map coordinates to the pixels of the georeferenced images that they lie on."""

import os
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import shapely

from sarprep.datasets.annotations import MIN_VISIBLE_FRACTION
from sarprep.datasets.files import GENERIC_SPLIT_WORDS, SPLIT_WORDS, get_stem, infer_split
from sarprep.datasets.matching import ImageIndex
from sarprep.datasets.records import (
    Annotation,
    ImageLabels,
    Problem,
    ReadOptions,
    compute_bounding_box,
    make_point_annotation,
    parse_flag,
)
from sarprep.datasets.vector_files import VectorLayer, read_vector_layers
from sarprep.geo.georeference import Georeference
from sarprep.products.measurements import select_measurements
from sarprep.products.opening import open_product
from sarprep.raster.names import split_words
from sarprep.raster.radiometry import GreyRule
from sarprep.utils.errors import UserError

FORMAT_NAME = "gis"
CLASS_ATTRIBUTES = ("class", "classname", "label", "category")
IMAGE_ATTRIBUTES = ("file", "filename", "image", "imagename", "imageid", "scene", "sceneid")
DATE_ATTRIBUTES = ("date", "time", "datetime", "timestamp")
DATE_PATTERN = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_/]?)(0[1-9]|1[0-2])\2([0-3]\d)(?!\d)")
GENERIC_LAYER_WORDS = {*SPLIT_WORDS, *GENERIC_SPLIT_WORDS, "annotations", "boxes", "polygons", "objects", "gt", "truth"}
REGION_WORDS = {"aoi", "roi", "area", "land", "coast", "coastline", "shoreline", "footprint", "footprints", "scenes"}
MAX_OBJECT_IMAGE_FRACTION = 0.9  # a polygon that covers more of an image is a region, not an object
MIN_COINCIDENT_IOU = 0.9
FOOTPRINT_EDGE_POINTS = 8


class GeoreferencedImage(NamedTuple):
    file: str
    height: int
    width: int
    georeference: Georeference
    date: str | None  # YYYYMMDD

    def compute_footprint(self) -> shapely.Polygon:
        """Return the outline in longitude and latitude. It extends past 180° if the image crosses the antimeridian."""
        outline = shapely.segmentize(
            shapely.box(0, 0, self.width, self.height), max(self.width, self.height) / FOOTPRINT_EDGE_POINTS
        )
        lonlat = self.georeference.to_lonlat(shapely.get_coordinates(outline))
        return shapely.Polygon(np.unwrap(lonlat, period=360, axis=0))


class MapLabels(NamedTuple):
    matches: list[tuple[ImageLabels, str]]
    unread: dict[str, str]  # reason by file


def _parse_date(text: object) -> str | None:
    match = DATE_PATTERN.search(str(text))
    return "".join(match.group(1, 3, 4)) if match else None


def _open_georeferenced_image(root: str, file: str, options: ReadOptions) -> GeoreferencedImage | None:
    with open_product(os.path.join(root, file), GreyRule(band=options.band), options.units) as product:
        if product.georeference is None:
            return None
        date = _parse_date(product.start_time or file)
        return GeoreferencedImage(file, product.raster.height, product.raster.width, product.georeference, date)


def convert_geometry(geometry: shapely.Geometry, georeference: Georeference, name: str, role: str) -> Annotation:
    """Return the annotation, in pixels, of a `geometry` in longitude and latitude."""
    geometry = shapely.transform(geometry, lambda lonlat: georeference.to_pixels(lonlat).round(2))
    polygons = [part for part in shapely.get_parts(geometry) if isinstance(part, shapely.Polygon) and not part.is_empty]
    if not polygons:
        return make_point_annotation(name, shapely.get_coordinates(geometry).ravel().tolist())
    rings = [shapely.get_coordinates(polygon.exterior)[:-1].ravel().tolist() for polygon in polygons]
    return Annotation(name, compute_bounding_box([value for ring in rings for value in ring]), role, rings)


def _mark_if_truncated(annotation: Annotation, image: GeoreferencedImage) -> Annotation:
    box = shapely.box(*annotation.box)
    visible_area = box.intersection(shapely.box(0, 0, image.width, image.height)).area
    is_truncated = annotation.role == "object" and visible_area < MIN_VISIBLE_FRACTION * box.area
    return annotation._replace(role="cut") if is_truncated else annotation


class _ImageLocator:
    """Finds the georeferenced images that each feature of a layer labels."""

    def __init__(self, image_index: ImageIndex, options: ReadOptions) -> None:
        self._image_index, root = image_index, image_index.root
        files = [file for files in image_index.directories.values() for file in files]
        files = [
            file for file in select_measurements(root, files, options.band) if image_index.find_canonical(file) == file
        ]
        self.images = [image for file in files if (image := _open_georeferenced_image(root, file, options))]
        self._indices = {image.file: index for index, image in enumerate(self.images)}
        self._footprints = np.array([image.compute_footprint() for image in self.images], object)
        self._tree = shapely.STRtree(self._footprints)

    def find_named_image(self, reference: str, label_file: str) -> int | None:
        file = self._image_index.find(reference, label_file) or self._image_index.find_scene(reference)
        return self._indices.get(self._image_index.find_canonical(file)) if file else None

    def is_region_layer(self, layer: VectorLayer) -> bool:
        """Return True if `layer` holds an area of interest, land or footprints."""
        if split_words(layer.name) & REGION_WORDS and not layer.attributes.keys() & set(CLASS_ATTRIBUTES):
            return True
        features, images = self._tree.query(layer.geometries)
        footprints = self._footprints[images]
        covered = shapely.area(shapely.intersection(shapely.make_valid(layer.geometries[features]), footprints))
        return bool((covered > MAX_OBJECT_IMAGE_FRACTION * shapely.area(footprints)).any())

    def _require_one_acquisition(self, indices: list[int], file: str) -> None:
        first = self.images[indices[0]]
        for index in indices[1:]:
            other, footprints = self.images[index], self._footprints[[indices[0], index]]
            iou = shapely.intersection_all(footprints).area / shapely.union_all(footprints).area
            if first.date != other.date or (first.date is None and iou > MIN_COINCIDENT_IOU):
                raise UserError(
                    f"A feature of {os.path.join(self._image_index.root, file)} lies on both {first.file} and "
                    f"{other.file}, which may be different acquisitions. Give each feature an attribute `file` with "
                    "its image's name, or save one label file per image, named after it."
                )

    def locate_features(self, layer: VectorLayer, file: str) -> list[list[int]]:
        """Return, for each feature, the indices of its images."""
        located: list[list[int]] = [[] for _ in layer.geometries]
        for turn in (-360, 0, 360):
            shifted = shapely.transform(layer.geometries, lambda lonlat, turn=turn: lonlat + np.array([turn, 0]))
            for feature, image in self._tree.query(shifted, "intersects").T.tolist():
                located[feature].append(image)
        default_reference = get_stem(file) if get_stem(file) in self._image_index else None
        attributes = zip(layer.get_attribute(*IMAGE_ATTRIBUTES), layer.get_attribute(*DATE_ATTRIBUTES), strict=True)
        for indices, (reference, time) in zip(located, attributes, strict=True):
            reference = default_reference if reference is None else str(reference)
            if reference and (named_image := self.find_named_image(reference, file)) is not None:
                indices[:] = [index for index in indices if index == named_image]
            elif date := _parse_date(time) or _parse_date(reference) or _parse_date(get_stem(file)):
                has_date_attribute = bool(_parse_date(time) or _parse_date(reference))
                same_date = [index for index in indices if self.images[index].date in (date, None)]
                indices[:] = same_date if same_date or has_date_attribute else indices
            if indices:
                self._require_one_acquisition(indices, file)
        return located


def _get_class_names(layer: VectorLayer, path: str, image_index: ImageIndex) -> list[str]:
    """Return each feature's class: its attribute, else the layer's name if that is specific, else "object"."""
    if not layer.attributes.keys() & set(CLASS_ATTRIBUTES):
        is_generic = layer.name in image_index or split_words(layer.name) & GENERIC_LAYER_WORDS
        return ["object" if is_generic or re.search(r"\d", layer.name) else layer.name] * len(layer.geometries)
    names = ["" if value is None else str(value).strip() for value in layer.get_attribute(*CLASS_ATTRIBUTES)]
    if "" in names:
        raise UserError(f"Feature {names.index('') + 1} of the layer {layer.name} in {path} has no class. Set it.")
    return names


def read_map_labels(
    files: list[str], image_index: ImageIndex, options: ReadOptions, problems: list[Problem]
) -> MapLabels:
    """Return one ImageLabels per image, merged from all layers of the vector `files`."""
    layers = [(file, layer) for file in files for layer in read_vector_layers(os.path.join(image_index.root, file))]
    locator = _ImageLocator(image_index, options)
    if not locator.images:
        return MapLabels([], dict.fromkeys(files, "it is in map coordinates, and no image has a georeference"))
    unread = dict.fromkeys(files, "it holds regions, not objects")
    layers = [(file, layer) for file, layer in layers if not locator.is_region_layer(layer)]
    unread |= {file: "it holds a detector's output" for file, _ in layers}
    layers = [(file, layer) for file, layer in layers if "score" not in layer.attributes] or layers

    labels_by_image: dict[int, ImageLabels] = {}
    seen_boxes: dict[int, set[tuple[int, ...]]] = defaultdict(set)  # one dataset may be saved in two formats

    def get_labels(index: int, file: str, split: object) -> ImageLabels:
        labels = ImageLabels(file, (locator.images[index].file,), [], format=FORMAT_NAME, source=file)
        labels.split = infer_split(str(split or ""))
        return labels_by_image.setdefault(index, labels)

    for file, layer in layers:
        unread.pop(file, None)
        if (named_image := locator.find_named_image(get_stem(file), file)) is not None:
            get_labels(named_image, file, None)
        features = zip(
            layer.geometries,
            locator.locate_features(layer, file),
            _get_class_names(layer, os.path.join(image_index.root, file), image_index),
            layer.get_attribute("difficult"),
            layer.get_attribute("split", "subset"),
            strict=True,
        )
        layer_boxes = defaultdict(set)
        for number, (geometry, indices, name, is_difficult, split) in enumerate(features, 1):
            if not indices:
                problems.append(Problem("label without image", file, f"feature {number} of {layer.name}"))
            for index in indices:
                image, labels = locator.images[index], get_labels(index, file, split)
                role = "difficult" if parse_flag(is_difficult) else "object"
                annotation = _mark_if_truncated(convert_geometry(geometry, image.georeference, name, role), image)
                layer_boxes[index].add(box := tuple(map(round, annotation.box)))
                labels.has_scores |= "score" in layer.attributes
                if box not in seen_boxes[index]:
                    labels.objects.append(annotation)
        for index, boxes in layer_boxes.items():
            seen_boxes[index] |= boxes
    if not labels_by_image:
        unread |= {file: "none of its features lies on an image; check its CRS and axis order" for file, _ in layers}
    return MapLabels([(labels, locator.images[index].file) for index, labels in labels_by_image.items()], unread)
