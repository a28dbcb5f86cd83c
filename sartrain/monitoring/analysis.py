"""The columns that come from other data than a detection's own scene: AIS reports, other dates and known structures."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from sartrain.monitoring.arrow_tables import get_column, replace_rows
from sartrain.monitoring.layers import GEOMETRY_COLUMN, SCENE_KEY_PREFIX, Layers
from sartrain.monitoring.records import FAILED_STATUS
from sartrain.monitoring.searched_scene import SearchedScene, group_into_passes

logger = logging.getLogger(__name__)

# The columns of earlier detections that `analyse_layers` reads.
ANALYSIS_INPUT_COLUMNS = (
    *("id", "scene_id", "longitude", "latitude", "length_m", "mmsi", "ais_status"),
    *("is_fixed", "passes_detected", "passes_covered"),
)
NO_COVERAGE = "no_coverage"
COVERAGE_WARNINGS = {
    "partial": "The AIS data covers only part of %s. Detections outside that part are not called dark.",
    "no_time": "The AIS data does not cover the time of %s. No detection there is called dark.",
    "no_area": "The AIS data does not cover the area of %s. No detection there is called dark.",
    "unknown_time": "%s states no acquisition time to match AIS with. No detection there is called dark.",
}
FIXED_KEY, STRUCTURES_KEY = "fixed", "structures"


@dataclass(frozen=True)
class AnalysisOptions:
    ais_paths: Sequence[Path] = ()
    structures: np.ndarray | None = None  # shapely geometries, in longitude and latitude


def _create_searched_scenes(scenes: pa.Table, layers: Layers | None = None) -> list[SearchedScene]:
    """With `layers`, each scene gets the viewing geometry in its metadata."""
    from sarprep.geo.orbit import ViewingGeometry

    searched_scenes = []
    for row in scenes.select(["scene_id", "time", GEOMETRY_COLUMN]).to_pylist():
        metadata = layers.metadata.get(f"{SCENE_KEY_PREFIX}{row['scene_id']}", {}) if layers else {}
        geometry = ViewingGeometry.from_dict(metadata["viewing_geometry"]) if metadata.get("viewing_geometry") else None
        time = np.datetime64(row["time"].removesuffix("Z")) if row["time"] else None
        searched_scenes.append(SearchedScene(row["scene_id"], time, shapely.from_wkb(row[GEOMETRY_COLUMN]), geometry))
    return searched_scenes


def _select_detections(detections: pa.Table, scenes: pa.Table) -> tuple[pa.Array, pa.Table, np.ndarray]:
    """Return the mask of the detections that have a position and one of `scenes`, their rows, and the scene indices."""
    scene_indices = pc.index_in(get_column(detections, "scene_id", pa.string()), scenes["scene_id"].combine_chunks())
    positions = {name: get_column(detections, name, pa.float64()) for name in ("longitude", "latitude", "length_m")}
    mask = pc.and_(pc.is_valid(scene_indices), pc.is_valid(positions["longitude"]))
    columns = positions | {"mmsi": get_column(detections, "mmsi", pa.int64())}
    return mask, pa.table(columns).filter(mask), scene_indices.filter(mask).to_numpy()


def _is_georeferenced_and_searched(scenes: pa.Table) -> pa.Array:
    is_searched = pc.fill_null(pc.not_equal(scenes["status"], FAILED_STATUS), False)
    return pc.and_(is_searched, pc.is_valid(scenes[GEOMETRY_COLUMN])).combine_chunks()


def _drop_known_ships(unmatched: pa.Table, layers: Layers) -> pa.Table:
    """Return each undetected ship once for a pass, unless `layers` has it in any scene of that pass."""
    scenes = _create_searched_scenes(layers.scenes)
    pass_indices, _ = group_into_passes([scene.time for scene in scenes])
    passes = dict(zip((scene.name for scene in scenes), pass_indices.tolist(), strict=True))

    def list_keys(table: pa.Table | None) -> list[tuple[int | None, int]]:
        rows = table.select(["scene_id", "mmsi"]).filter(table["mmsi"].is_valid()).to_pylist() if table else []
        return [(passes.get(row["scene_id"]), row["mmsi"]) for row in rows]

    known_keys = {*list_keys(layers.detections), *list_keys(layers.ais_unmatched)}
    first_rows = {key: row for row, key in reversed(list(enumerate(list_keys(unmatched)))) if key not in known_keys}
    return unmatched.take(pa.array(sorted(first_rows.values()), pa.int64()))


def _combine_coverages(previous: str | None, current: str, has_uncovered_detections: bool) -> str:
    if previous != "partial" or current == "covered":
        return current
    return "covered" if current == "partial" and not has_uncovered_detections else previous


def _add_ais_matches(layers: Layers, ais_paths: Sequence[Path]) -> None:
    """Match the detections that no AIS data has covered so far. An `mmsi` that the user entered is kept.

    `layers.ais_unmatched` is replaced by the rows to add to it.
    """
    from sartrain.monitoring.ais_matching import match_ais

    previous_coverages = get_column(layers.scenes, "ais_coverage", pa.string())
    is_incomplete = pc.fill_null(pc.not_equal(previous_coverages, "covered"), True)
    scene_mask = pc.and_(_is_georeferenced_and_searched(layers.scenes), is_incomplete)
    scenes, previous_coverages = layers.scenes.filter(scene_mask), previous_coverages.filter(scene_mask).to_pylist()
    mask, detections, scene_indices = _select_detections(layers.detections, scenes)
    result = match_ais(detections, scene_indices, _create_searched_scenes(scenes, layers), ais_paths)

    def find_uncovered_rows() -> pa.Array:
        statuses = pc.fill_null(get_column(layers.detections, "ais_status", pa.string()), NO_COVERAGE)
        return pc.and_(pc.is_null(get_column(layers.detections, "mmsi", pa.int64())), pc.equal(statuses, NO_COVERAGE))

    is_uncovered = find_uncovered_rows()
    matches = result.columns.filter(is_uncovered.filter(mask))
    layers.detections = replace_rows(layers.detections, pc.and_(mask, is_uncovered), matches)
    uncovered_scenes = set(scene_indices[np.asarray(find_uncovered_rows().filter(mask))].tolist())
    coverages = [
        _combine_coverages(previous, current, index in uncovered_scenes)
        for index, (previous, current) in enumerate(zip(previous_coverages, result.coverage, strict=True))
    ]
    layers.scenes = replace_rows(
        layers.scenes, scene_mask, pa.table({"ais_coverage": pa.array(coverages, pa.string())})
    )
    unmatched = _drop_known_ships(result.unmatched.rename_columns({"scene": "scene_id"}), layers)
    points = shapely.points(*(unmatched[name].to_numpy() for name in ("longitude", "latitude")))
    layers.ais_unmatched = unmatched.append_column(GEOMETRY_COLUMN, pa.array(shapely.to_wkb(points), pa.binary()))

    for file, coverage, previous_coverage in zip(
        scenes["file"].to_pylist(), coverages, previous_coverages, strict=True
    ):
        if coverage != previous_coverage and coverage in COVERAGE_WARNINGS:
            logger.warning(COVERAGE_WARNINGS[coverage], file)
    for message in result.warnings:
        logger.warning("%s", message)


def _add_fixed_objects(layers: Layers, structures: np.ndarray | None) -> None:
    """An `is_fixed` that differs from the last computed value was edited by the user, and is kept from then on."""
    if structures is not None:
        layers.metadata[STRUCTURES_KEY] = shapely.to_wkb(structures, hex=True).tolist()
    elif STRUCTURES_KEY in layers.metadata:
        structures = shapely.from_wkb(layers.metadata[STRUCTURES_KEY])
    scenes = layers.scenes.filter(_is_georeferenced_and_searched(layers.scenes))
    if structures is None and len({time[:10] for time in scenes["time"].to_pylist() if time}) < 2:
        return
    from sartrain.monitoring.fixed_structures import find_fixed_objects

    mask, detections, scene_indices = _select_detections(layers.detections, scenes)
    result = find_fixed_objects(detections, scene_indices, _create_searched_scenes(scenes), structures)

    state = layers.metadata.get(FIXED_KEY, {"ids": [], "edited_ids": []})
    ids = get_column(layers.detections, "id", pa.string()).filter(mask)
    stored = get_column(layers.detections, "is_fixed", pa.bool_()).filter(mask)
    was_fixed, was_edited = (pc.is_in(ids, pa.array(state[key], pa.string())) for key in ("ids", "edited_ids"))
    is_edited = pc.fill_null(pc.or_(was_edited, pc.not_equal(stored, was_fixed)), False)
    layers.metadata[FIXED_KEY] = {
        "ids": ids.filter(result["is_fixed"].combine_chunks()).to_pylist(),
        "edited_ids": ids.filter(is_edited).to_pylist(),
    }
    is_fixed = pc.if_else(is_edited, stored, result["is_fixed"])
    result = result.set_column(result.column_names.index("is_fixed"), "is_fixed", is_fixed)
    layers.detections = replace_rows(layers.detections, mask, result)


def analyse_layers(layers: Layers, options: AnalysisOptions) -> None:
    """Add or update the AIS and fixed-object columns of `layers`. No row is added, removed or moved."""
    if options.ais_paths:
        _add_ais_matches(layers, options.ais_paths)
    _add_fixed_objects(layers, options.structures)
