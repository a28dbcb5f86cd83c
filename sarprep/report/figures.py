"""Matplotlib charts and image grids, for a page or as a PNG, SVG or PDF file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sarprep.report.drawing import Panels
from sarprep.utils.errors import UserError
from sarprep.utils.outputs import check_output_paths, write_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
CHART_INCHES, PANEL_INCHES = (5.4, 3.3), 2.2
PRINT_PANEL_SIZE = 640  # a panel's longer side in pixels
PRINT_DPI = 300
# Text is stored as text, because viewers have fonts for every script and publishers require TrueType.
RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "font.size": 9,
    "svg.hashsalt": "sarprep",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def create_figure(inches: tuple[float, float] = CHART_INCHES) -> Iterator["Figure"]:
    """Yield a figure, which must be saved inside the block for `RC_PARAMS` to apply."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(RC_PARAMS):
        yield Figure(inches, layout="constrained")


def check_figure_path(
    out: str | os.PathLike[str], overwrite: bool = False, protected: Iterable[str | os.PathLike[str]] = ()
) -> Path:
    """Return `out` as a path if it has a figure's suffix and passes `check_output_paths`."""
    path = Path(out)
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise UserError(f"Unknown figure format: {path}. End its name with one of {', '.join(FIGURE_SUFFIXES)}.")
    check_output_paths([path], overwrite, protected)
    return path


def _save_figure(figure: "Figure", path: Path, overwrite: bool) -> None:
    with write_output(path, overwrite) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=PRINT_DPI)


@contextmanager
def write_charts(path: Path, count: int = 1, overwrite: bool = False) -> Iterator[list["Axes"]]:
    """Yield `count` axes in a row, and save them to `path` when the block ends."""
    with create_figure((CHART_INCHES[0] * count**0.7, CHART_INCHES[1])) as figure:
        yield list(figure.subplots(1, count, squeeze=False)[0])
        _save_figure(figure, path, overwrite)


def save_panel_grid(path: Path, rows: Mapping[str, Panels], overwrite: bool = False) -> None:
    """Save one row of panels for each name in `rows`, with the first row's captions as column titles."""
    aspect_ratios = [panels[0][1].height / panels[0][1].width for panels in rows.values()]
    column_count = max(map(len, rows.values()))
    with create_figure((PANEL_INCHES * column_count + 0.3, PANEL_INCHES * sum(aspect_ratios) + 0.4)) as figure:
        grid = figure.subplots(len(rows), column_count, squeeze=False, height_ratios=aspect_ratios)
        for row_index, (row_axes, (name, panels)) in enumerate(zip(grid, rows.items(), strict=True)):
            row_axes[0].set_ylabel(name, fontsize=7)
            for axes, (caption, image) in zip(row_axes, panels, strict=True):
                axes.imshow(image, interpolation="none")
                axes.set(xticks=[], yticks=[], frame_on=False)
                if row_index == 0:
                    axes.set_title(caption, fontsize=9)
        _save_figure(figure, path, overwrite)
