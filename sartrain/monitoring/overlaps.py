"""One detection for a ship that several scenes of one pass show: overlapping bursts and slices, or abutting tiles."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import shapely

from sarprep.geo.geodesy import estimate_offsets_m
from sarprep.geometry.oriented import convert_corners_to_boxes, fit_enclosing_rectangles, measure_rectangles
from sartrain.monitoring.prediction import Prediction
from sartrain.monitoring.records import SceneRecord
from sartrain.monitoring.searched_scene import group_into_passes
from sartrain.monitoring.summary import format_count
from sartrain.scenes.columns import compute_ground_columns

logger = logging.getLogger(__name__)

MAX_GAP_PX = 2  # between the outlines of two parts of one ship
MIN_GROWTH = 1.1  # of the joined outline's length over the largest part's, below which that part is the whole ship
# Limits on the intersection of two scenes, as a fraction of the larger. Copies of a scene are searched separately on
# purpose. Without a time of day, only scenes that abut cannot be two acquisitions of the same ship.
MAX_OVERLAP, MAX_UNTIMED_OVERLAP = 0.9, 0.01
LENGTH_COLUMNS = ("length_m", "length_low_m", "length_high_m")


class SceneOutlines(NamedTuple):
    """A scene's geometries are in longitude and latitude. Without a `record` it is stored, and stays as it is."""

    search: dict[str, Any]
    footprint: shapely.Geometry
    outlines: np.ndarray  # a polygon for each detection
    class_names: np.ndarray
    record: SceneRecord | None = None


Detection = tuple[int, int]  # the index of a scene, and a row in it


def _group_scenes(scenes: Sequence[SceneOutlines]) -> Iterator[tuple[list[SceneOutlines], float]]:
    """Yield the scenes of each pass, and those of each date without a time of day, with their overlap limit."""
    timed = [scene for scene in scenes if scene.search.get("has_time_of_day")]
    pass_indices, _ = group_into_passes([scene.search["time"].removesuffix("Z") for scene in timed])
    for index in np.flatnonzero(np.bincount(pass_indices) > 1):
        yield [timed[row] for row in np.flatnonzero(pass_indices == index)], MAX_OVERLAP

    def get_date(scene: SceneOutlines) -> str:
        return scene.search.get("time") or ""

    untimed = sorted((scene for scene in scenes if not scene.search.get("has_time_of_day")), key=get_date)
    for _, group in groupby(untimed, get_date):
        yield list(group), MAX_UNTIMED_OVERLAP


def _find_repeated_objects(scenes: Sequence[SceneOutlines], max_overlap: float) -> list[list[Detection]]:
    """Return the detections of each object that several of `scenes` show, at most one from each, largest first."""
    project = partial(estimate_offsets_m, shapely.get_coordinates(scenes[0].footprint)[0])
    outlines = shapely.transform(np.concatenate([scene.outlines for scene in scenes]), project)
    class_names = np.concatenate([scene.class_names for scene in scenes])
    detections = [(index, row) for index, scene in enumerate(scenes) for row in range(len(scene.outlines))]
    scene_indices = np.array([index for index, _ in detections])
    max_gaps_m = MAX_GAP_PX * np.array([max(scene.search["searched_pixel_size_m"]) for scene in scenes])
    pairs = shapely.STRtree(outlines).query(outlines, "dwithin", max_gaps_m[scene_indices]).T
    pairs = pairs[np.less(*scene_indices[pairs].T) & np.equal(*class_names[pairs].T)]

    hulls = shapely.convex_hull(shapely.transform([scene.footprint for scene in scenes], project))
    scene_pairs, inverse = np.unique(scene_indices[pairs], axis=0, return_inverse=True)
    overlaps = shapely.area(shapely.intersection(*hulls[scene_pairs].T)) / shapely.area(hulls)[scene_pairs].max(axis=1)
    pairs = pairs[overlaps[inverse] <= max_overlap]

    groups = {index: [index] for index in pairs.ravel().tolist()}
    for first, second in pairs[shapely.distance(*shapely.centroid(outlines[pairs]).T).argsort(kind="stable")].tolist():
        members = groups[first] + groups[second]
        if len(set(scene_indices[members])) == len(members):
            groups |= dict.fromkeys(members, members)
    areas = shapely.area(outlines)
    return [
        [detections[member] for member in sorted(members, key=lambda member: -areas[member])]
        for index, members in groups.items()
        if len(members) > 1 and index == members[0]
    ]


def _extend_detection(prediction: Prediction, row: int, outlines: Sequence[shapely.Geometry]) -> None:
    """Make a detection enclose `outlines`, if they are parts of a longer ship. Its box may then exceed its file."""
    georeference, instances = prediction.georeference, prediction.instances
    if georeference is None or prediction.outlines_lonlat is None:
        return
    points = georeference.to_pixels(shapely.get_coordinates(outlines))
    corners = fit_enclosing_rectangles([[points.ravel().tolist()]])
    if measure_rectangles(corners)[0] < MIN_GROWTH * np.max(measure_rectangles(instances[row].outlines)[:2]):
        return
    previous_columns = compute_ground_columns(instances[row], georeference, None)
    if instances.corners is None:
        instances.boxes[row] = convert_corners_to_boxes(points[None])[0]
    else:
        instances.boxes[row], instances.corners[row] = convert_corners_to_boxes(corners)[0], corners[0]
    prediction.outlines_lonlat[row] = georeference.transform_outlines(instances[row].outlines)[0]
    columns, attributes = compute_ground_columns(instances[row], georeference, None), prediction.attributes
    if "length_low_m" in attributes:  # the hull grows by as much as its echo
        growth_m = columns["length_m"] - previous_columns["length_m"] if "length_m" in columns else np.zeros(1)
        columns |= {name: (attributes[name][row] + growth_m).round(1) for name in LENGTH_COLUMNS}
        columns.pop("beam_m", None)
    for name, values in columns.items():
        attributes[name][row] = values.item()


def _merge_group(scenes: Sequence[SceneOutlines], max_overlap: float) -> int:
    """Merge the repeated objects of one pass, and return the number of detections that this removes."""
    # Copies would give a number of pairs that is quadratic in theirs.
    scenes = list({scene.footprint.bounds: scene for scene in reversed(scenes)}.values())[::-1]
    if len(scenes) < 2:
        return 0
    masks = [np.ones(len(scene.outlines), bool) for scene in scenes]
    for detections in _find_repeated_objects(scenes, max_overlap):
        (index, row), *others = sorted(detections, key=lambda detection: scenes[detection[0]].record is not None)
        if (record := scenes[index].record) and record.prediction:
            _extend_detection(record.prediction, row, [scenes[index].outlines[row] for index, row in detections])
        for index, row in others:
            masks[index][row] = scenes[index].record is None
    for scene, mask in zip(scenes, masks, strict=True):
        if scene.record and not mask.all():
            scene.record.keep_detections(mask)
    return sum(int(np.count_nonzero(~mask)) for mask in masks)


def merge_repeated_detections(records: Sequence[SceneRecord], stored_scenes: Sequence[SceneOutlines] = ()) -> None:
    """Keep each ship of a pass in the one record that shows most of it, and in none if `stored_scenes` has it."""
    scenes = [
        SceneOutlines(
            prediction.search,
            prediction.footprint,
            shapely.polygons(prediction.outlines_lonlat),
            np.array(prediction.classes, object)[prediction.labels],
            record,
        )
        for record in records
        if (prediction := record.prediction) and prediction.footprint and prediction.outlines_lonlat is not None
    ]
    if count := sum(_merge_group(*group) for group in _group_scenes([*scenes, *stored_scenes])):
        logger.info("Merged %s with the same object's in an adjacent scene.", format_count(count, "detection"))
