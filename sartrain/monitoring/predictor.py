"""`sartrain predict`: detections in images, products, directories and arrays, from a run alone."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep import UserError
from sarprep.products.opening import require_applicable_options
from sartrain.monitoring.batch import compute_options_digest, search_batch
from sartrain.monitoring.checkpoint import Checkpoint
from sartrain.monitoring.identifiers import compute_detection_ids, make_unique
from sartrain.monitoring.inputs import LocalInput, PathLike, SceneInput, list_inputs
from sartrain.monitoring.outputs import Outputs
from sartrain.monitoring.prediction import Prediction
from sartrain.monitoring.records import SceneRecord
from sartrain.monitoring.summary import format_count
from sartrain.monitoring.tasks import SearchOptions, list_mask_files
from sartrain.monitoring.writers import resolve_coco_ids, write_predictions
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run, open_run
from sartrain.scenes.config import SceneConfig

if TYPE_CHECKING:
    from sartrain.monitoring.appending import AppendTarget
    from sartrain.monitoring.layers import Layers

logger = logging.getLogger(__name__)

Input = PathLike | np.ndarray


class FailedInputsError(UserError):
    """Some inputs could not be searched. The others were, and their detections are written."""

    def __init__(self, failures: list[str], predictions: list[Prediction]) -> None:
        header = f"{format_count(len(failures), 'input')} could not be searched; the rest were."
        super().__init__("\n".join([header, *failures]))
        self.failures, self.predictions = failures, predictions


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike | np.ndarray) else list(value)


def _read_analysis_inputs(ais_paths: list[Path], structures: PathLike | None) -> np.ndarray | None:
    """Validate the AIS files' headers, and return the structures' geometries."""
    if ais_paths:
        from sartrain.monitoring.ais_reader import check_ais_files

        check_ais_files(ais_paths)
    if not structures:
        return None
    from sartrain.monitoring.fixed_structures import read_structures

    return read_structures(structures)


def _select_new_inputs(target: "AppendTarget", inputs: list[SceneInput]) -> list[SceneInput]:
    new_inputs = [scene_input for scene_input in inputs if not target.has_input(scene_input)]
    if skipped_count := len(inputs) - len(new_inputs):
        logger.info("Skipping %s that %s already holds.", format_count(skipped_count, "scene"), target.path)
    return new_inputs


def _assign_ids(records: Sequence[SceneRecord]) -> None:
    for record, scene_id in zip(records, make_unique(record.scene_id for record in records), strict=True):
        record.scene_id = scene_id
        if (prediction := record.prediction) is not None:
            prediction.attributes = prediction.attributes | {
                "id": compute_detection_ids(scene_id, prediction),
                "verdict": np.full(len(prediction), None, object),
                "scene_id": np.full(len(prediction), scene_id, object),
            }


def _copy_analysis_columns(layers: "Layers", names: list[str], records: Sequence[SceneRecord]) -> None:
    """Give each prediction its rows of the detection columns `names`, and its AIS coverage."""
    from sartrain.monitoring.arrow_tables import convert_to_columns, select_columns

    columns = convert_to_columns(layers.detections.select(names))
    coverages = select_columns(layers.scenes, ("ais_coverage",)).to_pylist() or [{}] * len(records)
    start = 0
    for record, coverage in zip(records, coverages, strict=True):
        if (prediction := record.prediction) is not None:
            prediction.attributes |= {name: values[start : start + len(prediction)] for name, values in columns.items()}
            prediction.search |= coverage
            start += len(prediction)


def _analyse_records(
    records: list[SceneRecord],
    run_name: str,
    ais_paths: list[Path],
    structures: np.ndarray | None,
    target: "AppendTarget | None",
) -> "Layers":
    """Add the AIS and fixed-object columns to the predictions, and append them to `target` if there is one."""
    from sartrain.monitoring.analysis import AnalysisOptions, analyse_layers
    from sartrain.monitoring.layers import create_layers

    layers, options = create_layers(records, run_name), AnalysisOptions(ais_paths, structures)
    original_names = layers.detections.column_names
    if target is None:
        analyse_layers(layers, options)
    elif records or ais_paths or structures is not None:
        target.append_layers(records, layers, options)
    _copy_analysis_columns(
        layers, [name for name in layers.detections.column_names if name not in original_names], records
    )
    return layers


def _write_layers(outputs: Outputs, layers: "Layers", target: "AppendTarget | None") -> None:
    if outputs.geopackages and not target:
        from sartrain.monitoring.geopackage import write_geopackage

        for path in outputs.geopackages:
            write_geopackage(path, layers, outputs.overwrite)
    if outputs.report:
        from sartrain.monitoring.report import write_report

        write_report(outputs.report, target.read_layers() if target else layers, outputs.overwrite)


def predict(
    run: PathLike | Run,
    inputs: Input | Sequence[Input],
    out: PathLike | Sequence[PathLike] | None = None,
    *,
    threshold: float | None = None,
    picture: PathLike | None = None,
    report: PathLike | None = None,
    append: bool = False,
    overwrite: bool = False,
    ais: PathLike | Sequence[PathLike] | None = None,
    structures: PathLike | None = None,
    land: PathLike = "auto",
    area: PathLike | Sequence[float] | None = None,
    pixel_size: float | None = None,
    units: str | None = None,
    band: int | str | None = None,
    tile_size: int | None = None,
    overlap: int | None = None,
    coco_ids: PathLike | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    dense: bool = False,
    keep_ambiguities: bool = False,
    plugin: PluginArgument = None,
) -> list[Prediction]:
    """Detect objects, and return a `Prediction` for each scene that this call searched.

        (scene,) = sartrain.predict("ships", "S1A_IW_GRDH_….zip", "ships.gpkg", report="ships.html")

    Args:
        run: A run directory, "ships" for the pretrained model, or the result of `open_run`, which keeps its weights.
        inputs: An image, a product, a directory, an s3:// URL or an array, or a list. "demo" is a simulated scene.
        out: A .gpkg, .geojson, .csv, .parquet, .json (COCO) or .txt (DOTA) file to write, or a list of them.
        threshold: The minimum confidence score; by default the one chosen on the validation split.
        picture: A .png or .jpg file, or a directory, in which to draw the detections.
        report: An HTML file for review, with a map, counts by date and a chip of each detection.
        append: Add to the GeoPackage `out` only the scenes that it lacks, and keep the user's edits.
        overwrite: Replace an output even if it was edited, or written by another program.
        ais: A file of AIS reports to match the detections with, or a list of them.
        structures: A CSV or GIS file of known platforms and turbines, for `is_fixed`.
        land: The land mask: "auto" for the GSHHG coastline, "none", or a vector or raster file.
        area: The area of interest: a vector or raster file, or west, south, east and north in degrees.
        pixel_size: In metres; by default from the georeference.
        units: What 16-bit and float images hold: "amplitude", "power" or "db".
        band: The only band to read: its number from 1, or its polarisation.
        tile_size, overlap: Of a scene's windows, in the pixels that are searched.
        coco_ids: The COCO file whose image and category ids a .json output takes.
        scheduler: The address of a Dask scheduler whose workers search the scenes.
        device: Such as "cpu" or "cuda:1"; by default the fastest available.
        dense: Run the network on every pixel, without screening for empty sea.
        keep_ambiguities: Report likely azimuth ambiguities too, marked in `likely_ambiguity`.
        plugin: The file or class that the run was trained with, or a list of them.

    Raises:
        FailedInputsError: If some of the inputs cannot be searched. It holds the `predictions` of the others.
    """
    run, ais_paths = open_run(run, plugin), [Path(path) for path in _convert_to_list(ais)]
    outputs = Outputs(
        [Path(path) for path in _convert_to_list(out)],
        Path(report) if report else None,
        Path(picture) if picture else None,
        Path(coco_ids) if coco_ids else None,
        append,
        overwrite,
    )
    config = SceneConfig(
        run,
        threshold=threshold,
        land=land,
        area=area,
        pixel_size=pixel_size,
        units=units,
        band=band,
        tile_size=tile_size,
        overlap=overlap,
        dense=dense,
        keep_ambiguities=keep_ambiguities,
        device=device,
        keep_overview=bool(picture or report),
        keep_chips=bool(report or outputs.geopackages),  # a later --append may write a report of these scenes
    )
    options = SearchOptions(
        config,
        georeference_requirement=outputs.geospatial_suffix
        or ("--ais" if ais else "--structures" if structures else None),
        picture_suffix=outputs.picture_suffix,
        keep_report_overview=bool(report),
        keep_content_digest=bool(outputs.geopackages),
    )
    structure_geometries = _read_analysis_inputs(ais_paths, structures)
    option_files = [*list_mask_files(config).values(), *ais_paths, *filter(None, [structures, coco_ids])]

    with ExitStack() as stack:
        exclude = [*option_files, *filter(None, [outputs.picture])]
        scene_inputs = list_inputs(_convert_to_list(inputs), band, exclude, not outputs.has_per_file_results, stack)
        target = outputs.open_append_target()
        if target:
            scene_inputs = _select_new_inputs(target, scene_inputs)
        picture_paths = outputs.list_picture_paths(scene_inputs)
        outputs.check_paths(run, scene_inputs, picture_paths, option_files)
        if outputs.coco_ids:
            files = [each.file for each in scene_inputs if isinstance(each, LocalInput)]
            resolve_coco_ids(outputs.coco_ids, files, run.fitted.classes)
        sources = [each.source for each in scene_inputs if isinstance(each, LocalInput)]
        require_applicable_options(sources, config.rule_and_units[0].band if band else None, config.rule_and_units[1])
        checkpoint = None
        if outputs.main_path and len(scene_inputs) > 1:
            checkpoint = Checkpoint(outputs.main_path, compute_options_digest(options))
        records = search_batch(options, scene_inputs, picture_paths, checkpoint, scheduler, overwrite)

    errors = [record.error for record in records if record.error]
    if target:
        records, conflicts = target.select_records(records, overwrite)
        errors += conflicts
    elif errors and len(errors) == len(records):  # nothing is written, so an earlier output stays
        raise (
            errors[0] if len(errors) == 1 else UserError("\n".join(["No input could be searched.", *map(str, errors)]))
        )
    if (target or len(records) > 1) and any(record.prediction and record.prediction.footprint for record in records):
        from sartrain.monitoring.overlaps import merge_repeated_detections

        merge_repeated_detections(records, target.read_same_pass_scenes(records) if target else ())
    _assign_ids(records)
    predictions = [record.prediction for record in records if record.prediction is not None]

    layers = None
    has_several_times = len({prediction.search.get("time") for prediction in predictions}) > 1
    if outputs.geopackages or report or ais_paths or structures or has_several_times:
        layers = _analyse_records(records, run.name, ais_paths, structure_geometries, target)
    for path in outputs.tables:
        if path not in outputs.geopackages:
            write_predictions(path, predictions, outputs.coco_ids, overwrite)
    if layers:
        _write_layers(outputs, layers, target)
    if checkpoint and (append or not errors):
        checkpoint.remove_file()
    if errors:
        raise FailedInputsError([str(error) for error in errors], predictions)
    return predictions
