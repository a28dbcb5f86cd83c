"""The text that `eval`, `audit` and `profile` print, and the tables that `eval` shares with its report."""

from typing import Any

from sarprep.utils.terminal import format_aligned_rows
from sartrain.evaluation.tables import align_columns, format_key, format_metric, format_percentage, key_metrics_by_title

THRESHOLD_SOURCES = {"validation": "chosen on validation", "given": "from --threshold", "default": "a default"}
SCENE_ERROR_TITLES = {
    "position_error_m": "position error, median m",
    "position_error_px": "position error, median px",
    "length_mae_m": "length error, mean m",
    "beam_mae_m": "beam error, mean m",
}
Table = list[list[str]]  # the first row is the header


def create_analysis_tables(metrics: dict[str, Any]) -> list[Table]:
    """Return the tables of errors, of recall by size and of recall by contrast."""
    costs = metrics["error_ap50_costs"]
    errors = [
        [format_key(key), f"{count:,}", format_percentage(costs[key])] for key, count in metrics["errors"].items()
    ]
    tables = [[["error", "count", "AP50 cost"], *errors]]
    for quantity in ("size", "contrast"):
        bins = metrics[f"recall_by_{quantity}"].items()
        rows = [[name, f"{values['objects']:,}", format_percentage(values["recall"])] for name, values in bins]
        tables.append([[quantity, "objects", "recall"], *rows])
    return tables


def create_confusion_table(metrics: dict[str, Any]) -> Table:
    classes, counts = metrics["confusion_matrix"]["classes"], metrics["confusion_matrix"]["counts"]
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in zip(classes, counts, strict=True)]
    return [["true \\ predicted", *classes], *rows]


def _list_written_files(result: dict[str, Any]) -> list[str]:
    return [f"Wrote {result[key]}" for key in ("out", "per_image", "report") if result.get(key)]


def format_evaluation(metrics: dict[str, Any]) -> str:
    values = key_metrics_by_title(metrics)
    rows = {title: format_metric(title, value).rjust(5) for title, value in values.items() if value is not None}
    notes = {
        "AP without leaks": f"{metrics['leaked_images']} images share pixels with training images",
        "AP uncapped": "COCO's AP counts 100 detections per image, and some images have more objects",
        "F1": f"at IoU 0.5 and score {metrics['threshold']:.3f}, {THRESHOLD_SOURCES[metrics['threshold_source']]}",
    }
    rows = {title: f"{text}  ({notes[title]})" if title in notes else text for title, text in rows.items()}
    heading = f"{metrics['run']} on {metrics['images']:,} {metrics['split']} images of {metrics['cache']}"
    tables = create_analysis_tables(metrics)
    if len(metrics["ap_by_class"]) > 1:
        tables.append(create_confusion_table(metrics))
    blocks = [
        f"{heading}\n{format_aligned_rows(rows) if rows else 'They have no objects.'}",
        *map(align_columns, tables),
    ]
    footer = _list_written_files(metrics)
    if metrics.get("coco_ids"):
        footer.append(f"The detections have the ids of {metrics['coco_ids']}")
    return "\n\n".join(filter(None, [*blocks, "\n".join(footer)]))


def format_scene_evaluation(metrics: dict[str, Any]) -> str:
    rows = {title: format_percentage(metrics[title.lower()]) for title in ("precision", "recall", "F1")}
    rows |= {format_key(key): f"{metrics[key]:,}" for key in ("true_positives", "false_positives", "false_negatives")}
    if metrics["unsearched_objects"]:
        rows["false negatives"] += f"  ({metrics['unsearched_objects']:,} on masked land or without data)"
    rows |= {title: f"{metrics[key]:.1f}" for key, title in SCENE_ERROR_TITLES.items() if metrics[key] is not None}
    lines = [
        f"{metrics['run']} on {metrics['scenes']:,} scene(s), {metrics['objects']:,} objects of {metrics['truth']}",
        format_aligned_rows(rows),
    ]
    if metrics["excluded_objects"]:
        lines.append(f"{metrics['excluded_objects']:,} more objects are outside these scenes or --area.")
    return "\n".join([*lines, *_list_written_files(metrics)])


def format_audit(result: dict[str, Any]) -> str:
    heading = f"{result['run']} on {result['labels']:,} labels in {result['images']:,} images of {result['cache']}"
    rows = [[kind, f"{count:,}", f"{result['likely'][kind]:,}"] for kind, count in result["suspects"].items()]
    table = align_columns([["kind", "suspects", "with score over 0.5"], *rows])
    return "\n".join([heading, table, *_list_written_files(result)])


def format_profile(result: dict[str, Any]) -> str:
    rows = {
        "parameters": f"{result['parameters'] / 1e6:.2f} M",
        "FLOPs": f"{result['flops'] / 1e9:.2f} G per image, searched densely",
        "speed": f"{result['images_per_second']:.1f} images/s ({result['hardware']})",
    }
    return f"{result['run']} on {result['measured_on']}\n{format_aligned_rows(rows)}"
