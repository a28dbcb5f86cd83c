"""Metrics and comparisons as text, Markdown, CSV and LaTeX."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sarprep.utils.errors import UserError, require_choice
from sarprep.utils.outputs import write_output
from sarprep.utils.terminal import escape_csv_cell

METRIC_TITLES = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_uncapped": "AP uncapped",
    "ap50_uncapped": "AP50 uncapped",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
    "ap_inshore": "AP inshore",
    "ap_offshore": "AP offshore",
    "ap_without_leaks": "AP without leaks",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "oriented_ap": "oriented AP",
    "oriented_ap50": "oriented AP50",
    "oriented_ap75": "oriented AP75",
    "oriented_ap_inshore": "oriented AP inshore",
    "oriented_ap_offshore": "oriented AP offshore",
    "oriented_ap50_inshore": "oriented AP50 inshore",
    "oriented_ap50_offshore": "oriented AP50 offshore",
    "length_error": "length error, median %",
    "length_error_p90": "length error, 90th percentile %",
    "axis_error_deg": "axis error, median °",
    "axis_error_p90_deg": "axis error, 90th percentile °",
}
ORIENTED_TITLE_PREFIXES = ("oriented", "length", "axis")
DIFFERENCE_TITLE = "ΔAP [95% interval]"
# The subset that fits the width of a page.
LATEX_COLUMNS = {
    *("data", "model", "seeds", "AP", DIFFERENCE_TITLE, "AP50", "AP75", "AP inshore", "AP offshore"),
    *("oriented AP", "oriented AP50", "parameters", "GFLOPs", "images/s"),
}
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "°": r"$^\circ$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "→": r"$\to$",
    "[": "{[}",
    "*": "{*}",
}
MARKDOWN_SPECIAL_PATTERN = re.compile(r"([\\`*_\[\]<>|&~])")
TABLE_FORMATS = ("text", "markdown", "csv", "latex")


def key_metrics_by_title(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the scalar metrics by title, with each class's AP if there are several classes."""
    class_aps = metrics["ap_by_class"] if len(metrics["ap_by_class"]) > 1 else {}
    values = {title: metrics[key] for key, title in METRIC_TITLES.items() if key in metrics}
    return values | {f"AP of {name}": ap for name, ap in class_aps.items()}


def format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def format_metric(title: str, value: float) -> str:
    """Format an angle or a count as it is, and a fraction as a percentage."""
    if title.endswith(" errors"):
        return f"{value:.1f}".removesuffix(".0")
    return f"{value:.1f}" if title.endswith("°") else format_percentage(value)


def format_key(key: str) -> str:
    return key.replace("_", " ")


def _list_comparison_metrics(row: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Return the mean and standard deviation of each metric of an experiment, by title."""
    counts = {f"{format_key(key)} errors": value for key, value in row["errors"].items()}
    costs = {f"{format_key(key)} AP50 cost": value for key, value in row["error_ap50_costs"].items()}
    return key_metrics_by_title(row) | counts | costs


def _format_difference(difference: dict[str, Any] | None) -> str:
    if difference is None:
        return "baseline"
    mean, low, high = (f"{100 * difference[key]:+.1f}" for key in ("ap", "low", "high"))
    return f"{mean} [{low}, {high}] {difference['verdict']}"


def _create_text_cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"data": f"{Path(row['cache']).stem} {row['split']}", "model": row["name"], "seeds": str(len(row["runs"]))}
    for title, summary in _list_comparison_metrics(row).items():
        cells[title] = " ± ".join(format_metric(title, value) for value in summary.values() if value is not None)
        if title == "AP":
            cells[DIFFERENCE_TITLE] = _format_difference(row["difference"])
    if row["parameters"]:
        cells["parameters"] = f"{row['parameters'] / 1e6:.1f} M"
    if "flops" in row:
        cells |= {"GFLOPs": f"{row['flops'] / 1e9:.1f}", "images/s": f"{row['images_per_second']:.1f}"}
    return cells


def _create_numeric_cells(row: dict[str, Any]) -> dict[str, Any]:
    cells = {"cache": row["cache"], "split": row["split"], "model": row["name"], "seeds": len(row["runs"])}
    for title, summary in _list_comparison_metrics(row).items():
        if summary["mean"] is not None or not title.startswith(ORIENTED_TITLE_PREFIXES):
            cells |= {title: summary["mean"], f"{title} std": summary["std"]}
    difference = row["difference"] or {}
    cells |= {f"difference {key}": difference.get(key) for key in ("ap", "low", "high", "verdict")}
    return cells | {key: row[key] for key in ("parameters", "flops", "images_per_second") if key in row}


def _format_latex(rows: list[list[str]]) -> str:
    """Return a tabular that requires the booktabs package."""
    escapes = str.maketrans(LATEX_ESCAPES)
    header, *body = (" & ".join(" ".join(cell.split()).translate(escapes) for cell in row) + r" \\" for row in rows)
    alignment = "ll" + "r" * (len(rows[0]) - 2)
    lines = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}"])


def _format_csv(rows: Iterable[Iterable[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_csv_cell, row) for row in rows)
    return buffer.getvalue().rstrip("\n")


def _format_markdown(rows: list[list[str]]) -> str:
    header, *body = ([MARKDOWN_SPECIAL_PATTERN.sub(r"\\\1", " ".join(cell.split())) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def align_columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_text(rows: list[list[str]]) -> str:
    """Return a table for each split, transposed to fit a terminal: an experiment is a column."""
    (_, _, *titles), *experiments = rows
    tables = []
    for data_name in dict.fromkeys(row[0] for row in experiments):
        columns = [[data_name, *titles], *(row[1:] for row in experiments if row[0] == data_name)]
        tables.append(align_columns([row for row in zip(*columns, strict=True) if any(row[1:])]))
    return "\n\n".join(tables)


def format_comparison(comparison: dict[str, Any], table_format: str = "text") -> str:
    """Return the result of `compare` as a table in one of `TABLE_FORMATS`."""
    require_choice("format", table_format, TABLE_FORMATS)
    records = list(map(_create_numeric_cells if table_format == "csv" else _create_text_cells, comparison["rows"]))
    titles = list(dict.fromkeys(title for record in records for title in record))
    if table_format != "csv":
        titles = [title for title in titles if any(record.get(title) for record in records)]
    if table_format == "latex":
        titles = [title for title in titles if title in LATEX_COLUMNS]
    rows = [titles, *([record.get(title, "") for title in titles] for record in records)]
    formatters = {"text": _format_text, "markdown": _format_markdown, "csv": _format_csv, "latex": _format_latex}
    return formatters[table_format](rows)  # type: ignore[operator]


def check_csv_suffix(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() != ".csv":
        raise UserError(f"{path} would be a CSV file. End its name with .csv.")
    return Path(path)


def write_csv(path: Path, columns: Mapping[str, Sequence[Any]], overwrite: bool) -> None:
    text = _format_csv([columns, *zip(*columns.values(), strict=True)])
    with write_output(path, overwrite) as temporary_path:
        temporary_path.write_text(f"{text}\n", "utf-8", errors="backslashreplace")
