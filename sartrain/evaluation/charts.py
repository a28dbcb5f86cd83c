"""The charts that the evaluation report and `sartrain plot` share."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sartrain.evaluation.metrics import IOU_50, IOU_75, RECALL_THRESHOLDS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MARKER_COUNT = 30
LEGEND_WIDTH = 44  # characters


def _draw_legend(axes: "Axes", lines: Sequence, names: Sequence[str], title: str | None = None) -> None:
    # Matplotlib hides a label that starts with an underscore, so each starts with a space.
    labels = [textwrap.fill(f" {name}", LEGEND_WIDTH, subsequent_indent="   ") for name in names]
    axes.legend(lines, labels, title=title, fontsize=8).set_in_layout(False)


def draw_precision_recall(axes: "Axes", curves: Mapping[str, np.ndarray]) -> None:
    """Draw `curves`, which are (IoU thresholds, recall thresholds) precisions by name."""
    lines = [axes.plot(RECALL_THRESHOLDS, precisions[IOU_50])[0] for precisions in curves.values()]
    for line, precisions in zip(lines, curves.values(), strict=True):
        axes.plot(RECALL_THRESHOLDS, precisions[IOU_75], "--", color=line.get_color())
    _draw_legend(axes, lines, list(curves), "IoU 0.5; dashed 0.75")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")


def extract_series(log: Sequence[Mapping[str, float]], key: str) -> np.ndarray:
    """Return the (n, 2) epoch and value of each row of a run's `log` that has `key`."""
    return np.array([(row["epoch"], row[key]) for row in log if key in row]).reshape(-1, 2)


def draw_training_curves(axes: "Axes", curves: Mapping[str, Sequence[np.ndarray]], y_label: str) -> None:
    """Draw `curves`, which has a series for each seed of each name. The seeds of a name share a colour."""
    lines = []
    for index, seed_series in enumerate(curves.values()):
        for points in seed_series:
            (line,) = axes.plot(*points.T, ".-" if len(points) < MAX_MARKER_COUNT else "-", color=f"C{index}")
        lines.append(line)
    _draw_legend(axes, lines, list(curves))
    axes.set(xlabel="epoch", ylabel=y_label)
