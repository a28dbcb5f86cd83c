"""HTML pages made of sections with tables, charts and galleries. All text is escaped, and all images are inline."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from sarprep.report.drawing import encode_data_url
from sarprep.report.figures import create_figure
from sarprep.utils.outputs import write_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_TABLE_ROWS = 500


@dataclass
class Section:
    title: str
    note: str = ""
    tables: list[dict[str, Any]] = field(default_factory=list)
    charts: list[tuple[str, str]] = field(default_factory=list)
    galleries: list[tuple[str, list[tuple[str, str]]]] = field(default_factory=list)

    def add_table(self, header: Sequence[str], rows: Sequence[Sequence[Any]], title: str = "") -> None:
        if rows:
            table = {"title": title, "header": header, "rows": rows[:MAX_TABLE_ROWS]}
            self.tables.append(table | {"omitted_count": max(len(rows) - MAX_TABLE_ROWS, 0)})

    @contextmanager
    def add_chart(self, title: str, x_label: str = "", y_label: str = "") -> Iterator["Axes"]:
        with create_figure() as figure:
            axes = figure.subplots()
            axes.set(xlabel=x_label, ylabel=y_label)
            yield axes
            figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
        self.charts.append((title, f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"))

    def add_gallery(self, title: str, panels: Sequence[tuple[str, Image.Image]]) -> None:
        if panels:
            self.galleries.append((title, [(caption, encode_data_url(image)) for caption, image in panels]))


def render_page(path: Path, package: str, template: str, *, overwrite: bool = False, **variables: Any) -> None:
    """Render the Jinja `template` of `package` to `path`, with every one of `variables` escaped."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(package, "."), autoescape=True)
    html = environment.get_template(template).render(**variables)
    with write_output(path, overwrite) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="backslashreplace")  # for file names that are not UTF-8


def write_page(path: Path, title: str, sections: Sequence[Section], overwrite: bool = False) -> None:
    render_page(path, "sarprep.report", "page.html", overwrite=overwrite, title=title, sections=sections)
