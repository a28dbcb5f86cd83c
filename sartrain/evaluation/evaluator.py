"""`sartrain eval`: the metrics of a run, or of another tool's results, on one split of a cache."""

from pathlib import Path
from typing import Any

from sarprep import Cache, UserError
from sarprep.utils.outputs import check_output_paths
from sarprep.utils.terminal import is_main_process
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.external.records import STEM_IDS
from sartrain.evaluation.result import EvaluationResult
from sartrain.evaluation.source_files import find_dataset_coco_files, merge_by_source_file
from sartrain.evaluation.sources import (
    CacheArgument,
    DetectionSource,
    PathLike,
    SourceArgument,
    check_class_map,
    evaluate_source,
    list_input_paths,
    open_source,
    resolve_cache,
    resolve_split,
)
from sartrain.evaluation.tables import check_csv_suffix, write_csv
from sartrain.monitoring.output_checks import check_output_format, list_output_files
from sartrain.monitoring.prediction import Prediction
from sartrain.monitoring.writers import write_predictions
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run


def _resolve_report_path(report: bool | PathLike, source: DetectionSource, split: str) -> Path | None:
    if not isinstance(report, bool):
        return Path(report)
    if not report:
        return None
    if isinstance(source, Run) and not source.is_pretrained:
        return source.folder / f"report-{split}.html"
    return Path(f"{Path(source.name).resolve().stem}-report-{split}.html")


def _resolve_coco_file(out: Path, coco_ids: PathLike | None, cache: Cache, split: str) -> Path | None:
    """Return the COCO file whose ids `out` takes, or None if it takes file stems or is not a .json file."""
    if out.suffix.lower() != ".json":
        return None
    if coco_ids:
        return None if Path(coco_ids) == STEM_IDS else Path(coco_ids)
    if "coco" not in cache.manifest.label_format or cache.manifest.source.folder is None:
        return None
    if not (files := find_dataset_coco_files(cache, split)):
        raise UserError(
            f"No COCO file in {cache.manifest.source.folder} lists all {split} images, so their ids are unknown. "
            "Pass one with --coco-ids FILE, or write .csv or .parquet."
        )
    return files[0]


def _create_predictions(result: EvaluationResult) -> list[Prediction]:
    predictions = []
    for file, detections in merge_by_source_file(result.cache, result.split, result.annotate_detections()).items():
        prediction = Prediction(file, Path(file).stem, detections, result.cache.classes)
        prediction.attributes.update(outcome=detections.outcome, error=detections.error)
        predictions.append(prediction)
    return predictions


def evaluate(
    run: SourceArgument,
    cache: CacheArgument = None,
    split: str | None = None,
    *,
    threshold: float | None = None,
    device: str | None = None,
    report: bool | PathLike = False,
    out: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
    coco_ids: PathLike | None = None,
    class_map: ClassMap | None = None,
    dense: bool = False,
    plugin: PluginArgument = None,
) -> dict[str, Any]:
    """Evaluate a run, or another tool's detections, against the ground truth of a cache.

    Args:
        run: A run directory, "ships" or the result of `open_run`; or COCO, YOLO or DOTA results.
        cache: By default the one that the run was trained on.
        split: "train", "val" or "test". The default is test, or validation if there is no test split.
        threshold: The confidence threshold of precision, recall, F1 and the error counts. The default is the run's.
        device: Such as "cpu" or "cuda:1". The default is the fastest that works.
        report: Also write an HTML report to this file, or into the run if True.
        out: Also write every detection and its outcome to this .json, .csv, .parquet or .txt file.
        per_image: Also write each image's counts of true positives and errors to this .csv file.
        overwrite: Replace output files that were edited or written by another program.
        coco_ids: The COCO file that defines the ids of .json results and outputs, or "stems" for file stems.
        class_map: Maps the run's classes, or the results' classes or category ids, to classes of the cache.
        dense: Search every pixel, even if the run can skip empty sea.
        plugin: The file or class that the run was trained with, or a list of them.

    Returns:
        The metrics by name: fractions from 0 to 1, degrees or counts, or None where a metric is undefined.
    """
    source = open_source(run, plugin, coco_ids)
    cache, class_map = resolve_cache([source], cache), check_class_map(class_map, [source])
    split = resolve_split(cache, split)
    report_path, coco_file = _resolve_report_path(report, source, split), None
    output_paths = [Path(path) for path in (report_path, per_image and check_csv_suffix(per_image)) if path]
    if out:
        check_output_format(Path(out), ungeoreferenced_input="A cache")
        output_paths += list_output_files(Path(out), cache.classes)
        coco_file = _resolve_coco_file(Path(out), coco_ids, cache, split)
    check_output_paths(output_paths, overwrite, list_input_paths([source], cache, coco_ids))

    result = evaluate_source(source, cache, split, device, dense=dense, threshold=threshold, class_map=class_map)
    metrics = result.compute_metrics() | result.compute_breakdowns()
    if not is_main_process():
        return metrics
    if out:
        write_predictions(Path(out), _create_predictions(result), coco_file, overwrite)
        metrics |= {"out": str(out), "coco_ids": str(coco_file) if coco_file else None}
    if per_image:
        write_csv(Path(per_image), result.compute_image_table(), overwrite)
        metrics["per_image"] = str(per_image)
    if report_path:
        from sartrain.evaluation.report import write_report

        write_report(report_path, result, metrics, overwrite)
        metrics["report"] = str(report_path)
    return metrics
