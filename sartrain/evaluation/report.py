"""`sartrain eval --report`: an HTML page of metrics, error analysis and training curves."""

from pathlib import Path
from typing import Any

import numpy as np

from sarprep.report.drawing import Panels
from sarprep.report.page import Section, write_page
from sartrain.evaluation import errors
from sartrain.evaluation.charts import draw_precision_recall, draw_training_curves, extract_series
from sartrain.evaluation.chips import draw_chip
from sartrain.evaluation.result import EvaluationResult
from sartrain.evaluation.summaries import THRESHOLD_SOURCES, create_analysis_tables, create_confusion_table
from sartrain.evaluation.tables import format_key, format_metric, key_metrics_by_title
from sartrain.runs.run import Run

GALLERY_SIZE = 21
ERROR_DEFINITIONS = {
    errors.MISSED: "Labels without a true positive, a localization error or a classification error",
    errors.BACKGROUND: "Detections with an IoU of at most 0.1 with every label",
    errors.LOCALIZATION: "Detections with an IoU from 0.1 to 0.5 with a label of their class",
    errors.DUPLICATE: "Detections of a label that a higher-scoring detection has matched",
    errors.CLASSIFICATION: "Detections with an IoU of at least 0.5 with a label of another class",
    errors.CLASSIFICATION_AND_LOCALIZATION: "Detections with an IoU from 0.1 to 0.5 with a label of another class",
}


def _create_metrics_section(result: EvaluationResult, metrics: dict[str, Any]) -> Section:
    note = (
        f"{metrics['images']:,} {result.split} images, of which {metrics['leaked_images']:,} share pixels with "
        f"training images. Precision, recall, F1 and all counts are at IoU 0.5 and score {metrics['threshold']:.3f}, "
        f"{THRESHOLD_SOURCES[metrics['threshold_source']]}."
    )
    section, values = Section("Metrics", note), key_metrics_by_title(metrics)
    section.add_table([], [(name, format_metric(name, value)) for name, value in values.items() if value is not None])
    with section.add_chart("Precision and recall") as axes:
        draw_precision_recall(axes, dict(zip(result.cache.classes, result.matches.compute_precisions(), strict=True)))
    return section


def _create_analysis_section(metrics: dict[str, Any]) -> Section:
    note = "The AP50 cost of a type of error is the gain in AP50 from correcting all errors of that type, at any score."
    section = Section("Error analysis", note)
    titles = "Errors", "Recall by size", "Recall by contrast", "Confusion matrix"
    tables = *create_analysis_tables(metrics), create_confusion_table(metrics)
    for title, (header, *rows) in zip(titles, tables, strict=True):
        section.add_table(header, rows, title)
    return section


def _draw_missed_objects(result: EvaluationResult) -> Panels:
    """Draw the missed objects, in ascending order of the score of their best detection below the threshold."""
    matches, names = result.matches, result.get_column("name")
    objects, is_matched = matches.ground_truth, matches.matched_objects >= 0
    best_scores = np.zeros(len(objects))
    np.maximum.at(best_scores, matches.matched_objects[is_matched], matches.detections.scores[is_matched])
    rows = np.lexsort((-objects.areas, best_scores))
    panels = []
    for row in rows[result.errors.find_missed_objects(result.is_above_threshold)[rows]][:GALLERY_SIZE]:
        score = f"best score {best_scores[row]:.2f}" if best_scores[row] else "no detection"
        caption = f"{names[objects.images[row]]}: {result.cache.classes[objects.labels[row]]}, {score}"
        panels.append((caption, draw_chip(result, object_row=row)))
    return panels


def _draw_false_positives(result: EvaluationResult, error_type: str) -> Panels:
    detections, names, classes = result.matches.detections, result.get_column("name"), result.cache.classes
    panels = []
    for row in np.flatnonzero(result.is_above_threshold & (result.errors.detection_errors == error_type))[
        :GALLERY_SIZE
    ]:
        caption = f"{names[detections.images[row]]}: {classes[detections.labels[row]]} {detections.scores[row]:.2f}"
        if error_type == errors.CLASSIFICATION:
            caption += f", labelled {classes[result.matches.ground_truth.labels[result.errors.target_objects[row]]]}"
        panels.append((caption, draw_chip(result, detection_row=row)))
    return panels


def _create_gallery_section(result: EvaluationResult, metrics: dict[str, Any]) -> Section:
    section = Section("Errors by type", "Red is the error, green the other labels, and amber the other detections.")
    for error_type, count in metrics["errors"].items():
        is_missed = error_type == errors.MISSED
        panels = _draw_missed_objects(result) if is_missed else _draw_false_positives(result, error_type)
        order = "lowest" if is_missed else "highest"
        title = f"{format_key(error_type).capitalize()}: {len(panels)} of {count:,} shown, {order} score first"
        section.add_gallery(f"{title}. {ERROR_DEFINITIONS[error_type]}.", panels)
    return section


def _create_image_section(result: EvaluationResult) -> Section:
    section = Section("Images", "In descending order of error count. `--per-image FILE.csv` writes the whole table.")
    columns = result.compute_image_table()
    section.add_table(list(map(format_key, columns)), list(zip(*columns.values(), strict=True)))
    return section


def _create_training_section(run: Run) -> Section:
    log = run.log()
    duration = f"{run.outcome.seconds:.0f} s on {run.outcome.hardware}" if run.is_finished else "Unfinished"
    section = Section("Training", f"{duration}. The weights are those of epoch {run.outcome.epoch}.")
    loss_keys = ["loss", *(key for key in next(iter(log), ()) if key.startswith("loss/"))]
    for title, keys in (("Loss", loss_keys), ("Validation", ["val/ap", "val/ap50", "val/ap75"])):
        with section.add_chart(title) as axes:
            draw_training_curves(axes, {key.rpartition("/")[2]: [extract_series(log, key)] for key in keys}, "")
    settings = run.settings.model_dump().items()
    section.add_table([], [(name, "none" if value in ((), None) else value) for name, value in settings], "Settings")
    return section


def write_report(path: Path, result: EvaluationResult, metrics: dict[str, Any], overwrite: bool) -> None:
    sections = [
        _create_metrics_section(result, metrics),
        _create_analysis_section(metrics),
        _create_gallery_section(result, metrics),
        _create_image_section(result),
        *([_create_training_section(result.run)] if result.run else []),
    ]
    title = f"{Path(result.name).resolve().name} on {Path(result.cache.location.root).name}"
    write_page(path, title, sections, overwrite)
