"""`sartrain audit`: a ranked list of likely label errors, and a page of their chips. No label is changed."""

from pathlib import Path
from typing import Any

import numpy as np

from sarprep.datasets.records import SPLITS
from sarprep.utils.outputs import check_output_paths
from sarprep.utils.terminal import is_main_process
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.metrics import TRUE_POSITIVE
from sartrain.evaluation.result import EvaluationResult
from sartrain.evaluation.sources import (
    CacheArgument,
    PathLike,
    SourceArgument,
    check_class_map,
    evaluate_source,
    list_input_paths,
    open_source,
    resolve_cache,
)
from sartrain.evaluation.suspects import MISCLASSIFIED, SUSPECT_KINDS, Suspect, find_suspects
from sartrain.evaluation.tables import check_csv_suffix, write_csv
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run

BOX_COLUMNS = ("x0", "y0", "x1", "y1")
SUGGESTION_COLUMNS = tuple(f"suggested_{name}" for name in (*BOX_COLUMNS, "class"))
COLUMNS = ("image", *BOX_COLUMNS, "kind", "score", "class", "split", *SUGGESTION_COLUMNS)
MIN_CALIBRATION_COUNT = 20  # true positives
LIKELY_SCORE = 0.5
PAGE_CHIP_COUNT = 200


def _estimate_box_offsets(result: EvaluationResult) -> np.ndarray:
    """Return the median of label minus detection for x0 y0 x1 y1: datasets draw boxes with different margins."""
    matches = result.matches
    is_selected = result.is_above_threshold & (matches.outcomes_50 == TRUE_POSITIVE)
    offsets = matches.ground_truth.boxes[matches.matched_objects[is_selected]] - matches.detections.boxes[is_selected]
    return np.median(offsets, axis=0) if len(offsets) >= MIN_CALIBRATION_COUNT else np.zeros(4)


def _find_split_suspects(result: EvaluationResult) -> list[Suspect]:
    """Return the suspects of every image, with rows of `result.matches`."""
    labels, detections = result.matches.ground_truth, result.matches.detections
    detections = detections.replace(
        boxes=detections.boxes + _estimate_box_offsets(result),
        scores=np.interp(detections.scores, (0, result.threshold, 1), (0, 0.5, 1)),
    )
    order, image_numbers = np.argsort(detections.images, kind="stable"), np.arange(1, len(result.image_indices))
    detection_groups = np.split(order, np.searchsorted(detections.images[order], image_numbers))
    label_groups = np.split(np.arange(len(labels)), np.searchsorted(labels.images, image_numbers))
    recall, suspects = result.matches.compute_metrics(result.threshold)["recall"] or 0, []
    for index, label_rows, detection_rows in zip(result.image_indices, label_groups, detection_groups, strict=True):
        if len(label_rows) or len(detection_rows):
            image, prior = (result.cache.read_layer(layer, index) for layer in ("image", "contrast"))
            label_lookup, detection_lookup = [*label_rows, -1], [*detection_rows, -1]  # -1 maps to itself
            suspects += [
                Suspect(kind, score, label_lookup[label_row], detection_lookup[detection_row])
                for kind, score, label_row, detection_row in find_suspects(
                    labels[label_rows], detections[detection_rows], image, prior, recall
                )
            ]
    return suspects


def _create_row(result: EvaluationResult, suspect: Suspect) -> dict[str, Any]:
    """The box is the label's, or for a missing label the detection's. The suggestion is the detection."""
    classes, matches = result.cache.classes, result.matches
    detection = matches.detections[suspect.detection_row] if suspect.detection_row >= 0 else None
    subject = matches.ground_truth[suspect.label_row] if suspect.label_row >= 0 else detection
    assert subject is not None
    suggestion: list[Any] = [None] * len(SUGGESTION_COLUMNS)
    if detection is not None:
        suggestion = [*detection.boxes[0].astype(float).round(1).tolist(), classes[detection.labels[0]]]
    image, box = result.cache.names[result.image_indices[subject.images[0]]], subject.boxes[0].astype(float).round(1)
    values = [image, *box.tolist(), suspect.kind, round(suspect.score, 4), classes[subject.labels[0]], result.split]
    return dict(zip(COLUMNS, values + suggestion, strict=True))


def _write_page(path: Path, title: str, suspects: list[tuple[EvaluationResult, Suspect]], overwrite: bool) -> None:
    from sarprep.report.page import Section, write_page
    from sartrain.evaluation.chips import draw_chip

    panels = []
    for rank, (result, suspect) in enumerate(suspects[:PAGE_CHIP_COUNT], 1):
        row = _create_row(result, suspect)
        caption = f"{rank}. {row['kind']} {row['class']}, {row['score']:.2f}: {row['image']} ({row['split']})"
        if suspect.kind == MISCLASSIFIED:
            caption += f", detected as {row['suggested_class']}"
        panels.append((caption, draw_chip(result, suspect.label_row, suspect.detection_row)))
    section = Section(
        "Suspects",
        "Red is the suspect label, or the detection whose label is missing. Green is the other labels, and amber the "
        "other detections. A suspect may be an error of the model and not of the labels.",
    )
    section.add_gallery(f"{len(panels)} of {len(suspects):,} shown, highest score first", panels)
    write_page(path, title, [section], overwrite)


def audit(
    run: SourceArgument,
    cache: CacheArgument = None,
    out: PathLike | None = None,
    *,
    split: str | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
    coco_ids: PathLike | None = None,
    class_map: ClassMap | None = None,
    plugin: PluginArgument = None,
) -> dict[str, Any]:
    """Rank the likely missing, misplaced, spurious and misclassified labels of a cache. No label is changed.

    Args:
        run: As for `evaluate`. A run has learnt the errors of its own training labels, and finds fewer of those.
        cache: By default the one that the run was trained on.
        out: Also write the rows to this .csv file.
        split: Audit only "train", "val" or "test". The default is all of them, or for another tool's results test.
        report: Also write an HTML page of chips to this file. The default is `out` with the suffix .html.
        overwrite: Replace output files that were edited or written by another program.
        device: Such as "cpu" or "cuda:1". The default is the fastest that works.
        coco_ids, class_map: As for `evaluate`.
        plugin: The file or class that the run was trained with, or a list of them.

    Returns:
        `rows`, most suspect first, each with `image`, `x0`, `y0`, `x1`, `y1`, `kind` and `score`; the counts of
        `suspects` by kind; and the counts of those that are `likely`.
    """
    source = open_source(run, plugin, coco_ids)
    cache, class_map = resolve_cache([source], cache), check_class_map(class_map, [source])
    csv_path = check_csv_suffix(out) if out else None
    report_path = Path(report) if report else csv_path and csv_path.with_suffix(".html")
    check_output_paths(filter(None, (csv_path, report_path)), overwrite, list_input_paths([source], cache, coco_ids))
    splits: list[str | None] = [split]
    if split is None and isinstance(source, Run):
        splits = [name for name in SPLITS if len(cache.get_split_indices(name))]

    results = [evaluate_source(source, cache, name, device, reuse=True, class_map=class_map) for name in splits]
    suspects = [(result, suspect) for result in results for suspect in _find_split_suspects(result)]
    suspects.sort(key=lambda pair: -pair[1].score)
    rows = [_create_row(*pair) for pair in suspects]
    if is_main_process() and csv_path:
        write_csv(csv_path, {name: [row[name] for row in rows] for name in COLUMNS}, overwrite)
    if is_main_process() and report_path:
        title = f"Label audit of {Path(cache.location.root).name} by {Path(source.name).resolve().name}"
        _write_page(report_path, title, suspects, overwrite)
    kinds = SUSPECT_KINDS if len(cache.classes) > 1 else SUSPECT_KINDS[:-1]
    scores = {kind: [row["score"] for row in rows if row["kind"] == kind] for kind in kinds}
    return {
        "run": source.name,
        "cache": cache.url,
        "images": sum(len(result.image_indices) for result in results),
        "labels": sum(int(result.matches.is_counted[0].sum()) for result in results),
        "suspects": {kind: len(values) for kind, values in scores.items()},
        "likely": {kind: sum(score > LIKELY_SCORE for score in values) for kind, values in scores.items()},
        "out": str(csv_path) if csv_path else None,
        "report": str(report_path) if report_path else None,
        "rows": rows,
    }
