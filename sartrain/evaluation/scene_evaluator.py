"""`sartrain eval --scenes`: the detections of `predict` on whole scenes, against ground truth, by distance."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import shapely

from sarprep import UserError
from sarprep.products.discovery import find_products
from sarprep.products.mosaics import merge_abutting_products
from sarprep.utils.outputs import check_output_paths
from sarprep.utils.terminal import track_progress
from sartrain.evaluation.metrics import compute_mean, compute_operating_point, compute_percentile
from sartrain.evaluation.scene_matching import SceneFrame, assign_objects, match_by_distance
from sartrain.evaluation.scene_truth import TruthObject, read_scene_truth
from sartrain.evaluation.tables import check_csv_suffix, write_csv
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run, open_run
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.detection import detect_scenes
from sartrain.scenes.header import read_header
from sartrain.scenes.result import SceneResult

PathLike = str | os.PathLike[str]
MAX_DISTANCE_M = 200  # xView3's
MAX_DISTANCE_PX = 20
DETECTION_COLUMNS = ("longitude", "latitude", "length_m", "beam_m")
COLUMNS = (
    *("scene", "outcome", "x", "y", "longitude", "latitude", "score", "distance_m", "distance_px"),
    *("length_m", "true_length_m", "beam_m", "true_beam_m", "is_searched"),
)
Row = dict[str, Any]  # a missing value is an absent key, or NaN


def _create_detection_rows(result: SceneResult) -> list[Row]:
    x, y = result.instances.centres.astype(float).round(1).T
    columns = {"x": x, "y": y, "score": result.instances.scores.astype(float).round(5)}
    columns |= {name: result.columns[name] for name in DETECTION_COLUMNS if name in result.columns}
    return [{name: float(values[row]) for name, values in columns.items()} for row in range(len(result.instances))]


def _create_missed_rows(frame: SceneFrame, centroids: np.ndarray) -> list[Row]:
    if frame.projection:
        lonlat = frame.projection.unproject_points(centroids).round(8).tolist()
        return [{"longitude": longitude, "latitude": latitude} for longitude, latitude in lonlat]
    return [{"x": x, "y": y} for x, y in (centroids / frame.project_pixels(np.ones(2))).round(1).tolist()]


def _get_true_dimensions(truth_object: TruthObject) -> Row:
    return {"true_length_m": truth_object.length_m, "true_beam_m": truth_object.beam_m}


def _compare_scene(
    result: SceneResult,
    frame: SceneFrame,
    objects: list[TruthObject],
    geometries: np.ndarray,
    max_distance: float | None,
    has_area: bool,
) -> list[Row]:
    """Return a row for each detection and for each unmatched object, whose `geometries` are in `frame`."""
    if max_distance is None:
        max_distance = MAX_DISTANCE_M if frame.is_metric else MAX_DISTANCE_PX
    is_searched = np.ones(len(objects), bool)
    if frame.projection:
        points = frame.projection.project_lonlat(
            np.column_stack([result.columns["longitude"], result.columns["latitude"]])
        )
        is_searched = shapely.intersects(frame.project_lonlat_geometries(np.array([result.footprint])), geometries)
    else:
        points = frame.project_pixels(result.instances.centres.astype(float))
    is_ignored = np.array([each.is_ignored for each in objects], bool)
    counted = np.flatnonzero(~is_ignored)
    matches = np.append(counted, -1)[match_by_distance(points, geometries[counted], max_distance)]
    rows_near_ignored, _ = shapely.STRtree(geometries[is_ignored]).query(
        shapely.points(points), "dwithin", max_distance
    )

    centroids, rows = shapely.get_coordinates(shapely.centroid(geometries)), _create_detection_rows(result)
    for index, (row, match) in enumerate(zip(rows, matches.tolist(), strict=True)):
        if match < 0:
            row["outcome"] = "ignored" if index in rows_near_ignored else "false_positive"
        else:
            distance = round(math.dist(points[index], centroids[match]), 1)
            row |= {"outcome": "true_positive", "distance_m" if frame.is_metric else "distance_px": distance}
            row |= _get_true_dimensions(objects[match])
    missed = np.setdiff1d(counted, matches)
    for index, row in zip(missed.tolist(), _create_missed_rows(frame, centroids[missed]), strict=True):
        outcome = "excluded" if has_area and not is_searched[index] else "false_negative"
        rows.append(
            row | _get_true_dimensions(objects[index]) | {"outcome": outcome, "is_searched": is_searched[index]}
        )
    return [row | {"scene": result.name} for row in rows]


def _get_cell(row: Row, name: str) -> Any:
    value = row.get(name)
    return None if isinstance(value, float) and math.isnan(value) else value


def _compute_metrics(rows: list[Row]) -> dict[str, Any]:
    def get_values(name: str) -> np.ndarray:
        return np.array([row.get(name, math.nan) for row in rows if row["outcome"] == "true_positive"], float)

    counts = Counter(row["outcome"] for row in rows)
    true_positives, false_positives, false_negatives = (
        counts[outcome] for outcome in ("true_positive", "false_positive", "false_negative")
    )
    distances = {unit: get_values(f"distance_{unit}") for unit in ("m", "px")}
    return {
        "objects": true_positives + false_negatives,
        "true_positives": true_positives,
        "false_positives": false_positives,
        "false_negatives": false_negatives,
        "unsearched_objects": sum(row["outcome"] == "false_negative" and not row["is_searched"] for row in rows),
        **compute_operating_point(true_positives, true_positives + false_positives, true_positives + false_negatives),
        **{f"position_error_{unit}": compute_percentile(each[~np.isnan(each)], 50) for unit, each in distances.items()},
        "length_mae_m": compute_mean(np.abs(get_values("length_m") - get_values("true_length_m"))),
        "beam_mae_m": compute_mean(np.abs(get_values("beam_m") - get_values("true_beam_m"))),
    }


def evaluate_scenes(
    run: PathLike | Run,
    scenes: PathLike | Sequence[PathLike],
    truth: PathLike,
    *,
    max_distance: float | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    threshold: float | None = None,
    land: PathLike = "auto",
    area: PathLike | Sequence[float] | None = None,
    pixel_size: float | None = None,
    units: str | None = None,
    band: int | str | None = None,
    dense: bool = False,
    device: str | None = None,
    plugin: PluginArgument = None,
) -> dict[str, Any]:
    """Evaluate what `predict` reports on whole scenes. Detections match the ground truth one to one, by distance.

    Args:
        run: A run directory, "ships" or the result of `open_run`.
        scenes: A product, an image file or a directory of them, or a list of those.
        truth: A CSV or GIS file of points or polygons.
        max_distance: Of a match, in metres (default 200), or in pixels (default 20) if the pixel size is unknown.
        out: Also write each detection and each missed object, with its outcome, to this .csv file.
        overwrite: Replace `out` even if it was edited or written by another program.
        threshold, land, area, pixel_size, units, band, dense, device, plugin: As for `predict`.

    Returns:
        `precision`, `recall` and `f1`; the median `position_error_m`; the mean absolute errors `length_mae_m` and
        `beam_mae_m`; and the counts behind them. A metric that is undefined is None.

    Raises:
        UserError: If a scene cannot be searched, since the metrics would then be of other data than was asked for.
    """
    if max_distance is not None and not 0 <= max_distance < math.inf:
        raise UserError(f"--max-distance takes a distance of 0 or more, not {max_distance}.")
    run = open_run(run, plugin)
    config = SceneConfig(
        run, threshold, land=land, area=area, pixel_size=pixel_size, units=units, band=band, dense=dense, device=device
    )
    objects, products = read_scene_truth(truth), find_products(scenes, band)
    if all(each.lonlat_geometry or not each.scene_names for each in objects):  # otherwise they are in a tile's pixels
        products = merge_abutting_products(products)
    if not products:
        raise UserError("--scenes requires at least one product or image.")
    if out:
        check_output_paths([check_csv_suffix(out)], overwrite, [truth, run.folder])
    frames = [SceneFrame(read_header(config, product)) for product in products]
    scene_paths = [[os.fspath(product), *map(str, product.list_files())] for product in products]
    assignments = assign_objects(objects, frames, scene_paths, os.fspath(truth))

    rows_by_scene: dict[int, list[Row]] = {}
    with (
        track_progress("searching", len(frames)) as advance,
        closing(detect_scenes(config, [frame.header for frame in frames], advance)) as results,
    ):
        for index, result in results:
            if isinstance(result, UserError):
                raise result
            scene_objects = [objects[row] for row in assignments[index]]
            geometries = np.array(list(assignments[index].values()), object)
            rows_by_scene[index] = _compare_scene(
                result, frames[index], scene_objects, geometries, max_distance, has_area=area is not None
            )
    rows = [
        row for _, scene_rows in sorted(rows_by_scene.items()) for row in scene_rows if row["outcome"] != "excluded"
    ]
    if out:
        write_csv(check_csv_suffix(out), {name: [_get_cell(row, name) for row in rows] for name in COLUMNS}, overwrite)
    metrics = _compute_metrics(rows)
    return {
        "run": run.name,
        "truth": os.fspath(truth),
        "scenes": len(frames),
        "threshold": config.min_score,
        **metrics,
        "excluded_objects": sum(not each.is_ignored for each in objects) - metrics["objects"],
        "out": os.fspath(out) if out else None,
    }
