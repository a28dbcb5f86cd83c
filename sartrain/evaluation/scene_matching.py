"""Assigning ground truth to scenes, and matching it to detections by distance."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import shapely

from sarprep import UserError
from sarprep.datasets.files import make_image_key
from sarprep.geo.projection import LocalProjection
from sarprep.geometry.assignment import solve_assignment
from sartrain.evaluation.scene_truth import TruthObject
from sartrain.scenes.header import SceneHeader

PRODUCT_SUFFIX_PATTERN = re.compile(r"(\.safe)?(\.zip)?$")
OUTLINE_SEGMENT_COUNT = 32  # along a scene's longer side


class SceneFrame:
    """The plane in which a scene's distances are measured: metres if its pixel size is known, and otherwise pixels."""

    def __init__(self, header: SceneHeader) -> None:
        self.header = header
        self.projection = header.georeference and LocalProjection(header.georeference, header.height, header.width)
        self.is_metric = bool(self.projection) or header.pixel_size is not None

    def project_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self.projection:
            return self.projection.project_pixels(pixels)
        return pixels * (1 if self.header.pixel_size is None else self.header.pixel_size)

    @cached_property
    def outline(self) -> shapely.Geometry:
        width, height = self.header.width, self.header.height
        outline = shapely.segmentize(shapely.box(0, 0, width, height), max(width, height) / OUTLINE_SEGMENT_COUNT)
        return shapely.transform(outline, self.project_pixels)

    def project_lonlat_geometries(self, geometries: np.ndarray) -> np.ndarray:
        assert self.projection
        return shapely.transform(geometries, self.projection.project_lonlat)

    def project_objects(self, objects: Sequence[TruthObject]) -> np.ndarray:
        """Return each object's geometry, or None if it has only degrees and the scene has no georeference."""
        pixel_geometries = np.array([each.pixel_geometry for each in objects], object)
        if not self.projection:
            return shapely.transform(pixel_geometries, self.project_pixels)
        geometries = self.project_lonlat_geometries(np.array([each.lonlat_geometry for each in objects], object))
        rows = np.flatnonzero(shapely.is_missing(geometries))
        # GIS programs export degrees as X and Y. Pixel coordinates never fall inside the scene when read as degrees.
        bounds = shapely.bounds(pixel_geometries[rows])
        if len(rows) and (np.abs(bounds) <= (360, 90, 360, 90)).all() and (bounds % 0.5).any():
            as_degrees = self.project_lonlat_geometries(pixel_geometries[rows])
            if shapely.intersects(self.outline, as_degrees).any():
                geometries[rows] = as_degrees
                return geometries
        geometries[rows] = shapely.transform(pixel_geometries[rows], self.project_pixels)
        return geometries


def _split_path(path: str) -> tuple[str, ...]:
    """Return the components of `path`, without case and without the suffixes of images and products."""
    return tuple(PRODUCT_SUFFIX_PATTERN.sub("", make_image_key(part)) for part in re.split(r"[/\\]+", path) if part)


class _SceneIndex:
    """Finds the scene whose path best matches a name: a file, a stem, or a product or scene directory."""

    def __init__(self, scene_paths: Sequence[Sequence[str]]) -> None:
        self._scenes_by_parts: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for index, paths in enumerate(scene_paths):
            for parts in map(_split_path, paths):
                for end in range(1, len(parts) + 1):
                    for start in range(end):
                        self._scenes_by_parts[parts[start:end]].add(index)

    def find_scenes(self, names: Sequence[str]) -> set[int]:
        suffixes = (parts[start:] for parts in map(_split_path, names) for start in range(len(parts)))
        return next((self._scenes_by_parts[suffix] for suffix in suffixes if suffix in self._scenes_by_parts), set())


def assign_objects(
    objects: Sequence[TruthObject], frames: Sequence[SceneFrame], scene_paths: Sequence[Sequence[str]], truth_path: str
) -> list[dict[int, shapely.Geometry]]:
    """Return the projected geometry of each object of each scene, by its index in `objects`.

    An object belongs to the scene that it names, or else to the one that contains it.

    Args:
        objects, truth_path: The ground truth and its file.
        frames, scene_paths: Of each scene. Any of its paths identifies it.
    """
    index, candidates = _SceneIndex(scene_paths), defaultdict(list)
    scenes_by_names = {names: index.find_scenes(names) for names in {each.scene_names for each in objects}}
    scenes_by_names[()] = set(range(len(frames)))
    for row, truth_object in enumerate(objects):
        for scene in scenes_by_names[truth_object.scene_names]:
            candidates[scene].append(row)
    assignments: list[dict[int, shapely.Geometry]] = [{} for _ in frames]
    scene_names: dict[int, str] = {}
    for scene, rows in sorted(candidates.items()):
        name, geometries = frames[scene].header.name, frames[scene].project_objects([objects[row] for row in rows])
        if shapely.is_missing(geometries).any():
            raise UserError(f"{truth_path} has positions in degrees, but {name} has no georeference. Give x and y.")
        for position in np.flatnonzero(shapely.intersects(frames[scene].outline, geometries)).tolist():
            if scene_names.setdefault(rows[position], name) != name:
                raise UserError(
                    f"An object of {truth_path} could belong to {scene_names[rows[position]]} or to {name}. Add a "
                    "column `scene` with each object's file or product name, or evaluate one scene at a time."
                )
            assignments[scene][rows[position]] = geometries[position]
    if objects and not scene_names:
        names = next((each.scene_names for each in objects if each.scene_names), None)
        cause = f"it names scenes such as {names[0]!r}" if names and not candidates else "all lie outside them"
        raise UserError(
            f"No object of {truth_path} belongs to {frames[0].header.name} or the other scenes: {cause}. Positions "
            "must be longitude and latitude, or pixels, and scene names those of the files or products."
        )
    return assignments


def match_by_distance(points: np.ndarray, geometries: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the index of the geometry matched to each of the (n, 2) `points`, or -1.

    A point can match a geometry within `max_distance`. The matching is one to one, has as many pairs as possible,
    and of those matchings has the least total distance to the geometries' centroids.
    """
    rows, columns = shapely.STRtree(geometries).query(shapely.points(points), "dwithin", max_distance)
    distances = shapely.distance(shapely.points(points[rows]), shapely.centroid(geometries[columns]))
    return solve_assignment(rows, columns, distances, len(points), unassigned_cost=distances.sum() + 1)
