"""The review report: one HTML file with the detections of all dates, which needs no network."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from sarprep.report.page import render_page
from sartrain.monitoring.arrow_tables import get_column, select_columns
from sartrain.monitoring.layers import GEOMETRY_COLUMN, PREVIEW_KEY_PREFIX, SCENE_KEY_PREFIX, Layers
from sartrain.monitoring.previews import MAX_OVERVIEW_SIDE, downsample_data_url
from sartrain.monitoring.summary import describe_search, format_count

MAX_CHIP_COUNT = 20_000
MAX_OVERVIEW_PIXELS = 20_000_000  # of all scenes together
MAX_FOOTPRINT_VERTICES = MAX_COAST_VERTICES = 60_000
MAP_RESOLUTION = 6000  # the map's extent over the simplification tolerance
MIN_MAP_MARGIN_DEG = 0.3
MAX_MAP_LATITUDE = 89.9
DETECTION_COLUMNS = (
    *("id", "class", "score", "longitude", "latitude", "length_m", "beam_m", "axis_deg", "shore_distance_m", "time"),
    *("length_low_m", "length_high_m", "sigma0_db", "likely_ambiguity"),
    *("mmsi", "ais_status", "ais_name", "ais_distance_m"),
    *("is_fixed", "passes_detected", "passes_covered"),
)
UNMATCHED_COLUMNS = ("mmsi", "name", "longitude", "latitude")


def _simplify_geometries(geometries: np.ndarray, tolerance: float, max_vertex_count: int) -> np.ndarray:
    """Raise the tolerance until the vertex count is within its limit."""
    while True:
        geometries = shapely.simplify(geometries, tolerance, preserve_topology=False)
        if shapely.get_num_coordinates(geometries).sum() <= max_vertex_count:
            return geometries
        tolerance *= 2


def _list_rings(geometries: Any) -> list[list[list[float]]]:
    rings = shapely.get_rings(shapely.get_parts(geometries))
    return [shapely.get_coordinates(ring).round(5).tolist() for ring in rings]


def _compute_map_bounds(lonlat: np.ndarray) -> tuple[float, float, float, float]:
    """Return west, south, east and north, with the shortest range of longitude. East may exceed 180."""
    longitudes = np.unique((lonlat[:, 0] + 180) % 360 - 180)
    gaps = np.diff(longitudes, prepend=longitudes[-1] - 360)
    west = float(longitudes[gaps.argmax()])
    return west, float(lonlat[:, 1].min()), west + 360 - float(gaps.max()), float(lonlat[:, 1].max())


def _read_land_rings(bounds: tuple[float, float, float, float], tolerance: float) -> list[list[list[float]]]:
    from sarprep.geo.coastline import read_land_polygons

    west, south, east, north = bounds
    margin = max(east - west, north - south, MIN_MAP_MARGIN_DEG)
    longitude_margin = min(1.5 * margin, (360 - east + west) / 2)
    south, north = max(south - margin, -MAX_MAP_LATITUDE), min(north + margin, MAX_MAP_LATITUDE)
    polygons = read_land_polygons(west - longitude_margin, south, east + longitude_margin, north, tolerance).polygons
    return _list_rings(_simplify_geometries(polygons, tolerance, MAX_COAST_VERTICES))


def _create_scene_data(layers: Layers) -> list[dict[str, Any]]:
    rows = layers.scenes.to_pylist()
    scenes: list[dict[str, Any]] = []
    overviews = [layers.metadata.get(f"{PREVIEW_KEY_PREFIX}{row['scene_id']}", {}).get("overview") for row in rows]
    max_side = math.isqrt(MAX_OVERVIEW_PIXELS // max(sum(map(bool, overviews)), 1))
    for row, overview in zip(rows, overviews, strict=True):
        if overview and max_side < MAX_OVERVIEW_SIDE:
            overview = overview | {"url": downsample_data_url(overview["url"], max_side)}
        search = layers.metadata.get(f"{SCENE_KEY_PREFIX}{row['scene_id']}", {}).get("search")
        description = describe_search(search) if search else row.get("error") or row["status"]
        if coverage := row.get("ais_coverage"):
            description += f"; AIS coverage: {coverage.replace('_', ' ')}"
        scene = {name: row.get(name) for name in ("time", "status", "detection_count", "searched_km2")}
        scene |= {"file": row["file"] or "", "is_georeferenced": row[GEOMETRY_COLUMN] is not None}
        scenes.append(scene | {"description": description, "overview": overview, "footprint": []})
    return scenes


def _add_map_data(data: dict[str, Any], layers: Layers) -> None:
    """Add the footprints, the land and the central longitude."""
    footprints, scenes = shapely.from_wkb(layers.scenes[GEOMETRY_COLUMN].to_pylist()), data["scenes"]
    corners = [scene["overview"]["corners"] for scene in scenes if scene["overview"] and scene["is_georeferenced"]]
    lonlat = np.vstack([shapely.get_coordinates(footprints), np.reshape(corners, (-1, 2))])
    if not len(lonlat):
        return
    west, south, east, north = bounds = _compute_map_bounds(lonlat)
    tolerance = max(east - west, north - south) / MAP_RESOLUTION
    data |= {"central_longitude": (west + east) / 2, "land": _read_land_rings(bounds, tolerance)}
    extents = np.diff(shapely.bounds(footprints)[:, 1::2])  # a small scene stays visible on a large map
    tolerance = min(tolerance, float(np.nanmin(extents, initial=np.inf)) / 100)
    simplified = _simplify_geometries(footprints, tolerance, MAX_FOOTPRINT_VERTICES + 5 * len(scenes))
    for scene, footprint in zip(scenes, simplified, strict=True):
        scene["footprint"] = _list_rings(footprint)


def _select_scene_rows(table: pa.Table, layers: Layers, columns: tuple[str, ...]) -> tuple[pa.Table, dict[str, Any]]:
    """Return the rows that belong to a scene, which one that the user drew does not, and their `columns` as lists."""
    scene_indices = pc.index_in(get_column(table, "scene_id", pa.string()), layers.scenes["scene_id"].combine_chunks())
    table = table.filter(is_in_scene := pc.is_valid(scene_indices))
    return table, select_columns(table, columns).to_pydict() | {"scene": scene_indices.filter(is_in_scene).to_pylist()}


def _create_detection_data(layers: Layers) -> dict[str, list[Any]]:
    table, columns = _select_scene_rows(layers.detections, layers, DETECTION_COLUMNS)
    verdicts = get_column(table, "verdict", pa.string()).to_pylist()
    columns["verdict"] = [(verdict or "").strip().lower() for verdict in verdicts]
    if layers.scenes[GEOMETRY_COLUMN].null_count:
        for axis in "xy":
            start, end = (get_column(table, f"{axis}{side}", pa.float64()) for side in "01")
            columns[axis] = pc.round(pc.divide(pc.add(start, end), 2), 1).to_pylist()

    previews = (value for key, value in layers.metadata.items() if key.startswith(PREVIEW_KEY_PREFIX))
    chips = {detection_id: chip for preview in previews for detection_id, chip in preview["chips"].items()}
    ids = columns.get("id", [])
    by_priority = sorted(range(len(ids)), key=lambda index: (bool(columns["verdict"][index]), -columns["scene"][index]))
    columns["chip"], columns["outline"] = [None] * len(ids), [None] * len(ids)
    for index in by_priority[:MAX_CHIP_COUNT]:
        columns["chip"][index], columns["outline"][index] = chips.get(ids[index], (None, None))
    return columns


def write_report(path: Path, layers: Layers, overwrite: bool = False) -> None:
    data: dict[str, Any] = {"scenes": _create_scene_data(layers), "detections": _create_detection_data(layers)}
    data |= {"ais_unmatched": {}, "central_longitude": 0, "land": []}
    if layers.ais_unmatched is not None:
        _, data["ais_unmatched"] = _select_scene_rows(layers.ais_unmatched, layers, UNMATCHED_COLUMNS)
    _add_map_data(data, layers)
    count = len(data["detections"]["scene"])
    title = f"{format_count(count, 'detection')} in {format_count(len(layers.scenes), 'scene')}"
    note = f"Only the latest {MAX_CHIP_COUNT:,} unreviewed detections have chips." if count > MAX_CHIP_COUNT else ""
    render_page(path, "sartrain.monitoring", "report.html", overwrite=overwrite, title=title, note=note, data=data)
