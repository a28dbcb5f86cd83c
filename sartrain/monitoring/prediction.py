"""One scene's detections, as `predict` returns them and as table columns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from sartrain.structures.instances import Instances

if TYPE_CHECKING:
    import shapely

    from sarprep.geo.georeference import Georeference

BOX_COLUMNS = ("x0", "y0", "x1", "y1")
CORNER_COLUMNS = tuple(f"corner{number}_{axis}" for number in (1, 2, 3, 4) for axis in "xy")

# Arrays of one length. A missing value is None in an object array, NaN in a float array, and masked in any other.
Columns = dict[str, np.ndarray]


@dataclass
class Prediction:
    """One scene's detections, in descending order of score."""

    file: str
    name: str
    instances: Instances  # in the file's pixels
    classes: list[str]
    attributes: Columns = field(default_factory=dict)  # further columns, such as `longitude` and `id`
    search: dict[str, Any] = field(default_factory=dict)  # band, units, threshold, searched area and so on
    georeference: "Georeference | None" = None
    outlines_lonlat: np.ndarray | None = None  # (n, 4, 2)
    footprint: "shapely.Geometry | None" = None  # the searched area, in longitude and latitude

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def boxes(self) -> np.ndarray:
        """(n, 4) x0, y0, x1 and y1."""
        return self.instances.boxes

    @property
    def scores(self) -> np.ndarray:
        return self.instances.scores

    @property
    def labels(self) -> np.ndarray:
        """(n,) indices into `classes`."""
        return self.instances.labels

    @property
    def oriented_boxes(self) -> np.ndarray | None:
        """(n, 4, 2) corners, or None if the run predicts upright boxes."""
        return self.instances.corners

    def get_columns(self) -> Columns:
        """Return the detections as one array for each output column."""
        numbers = {"score": self.scores, **dict(zip(BOX_COLUMNS, self.boxes.T, strict=True))}
        if self.oriented_boxes is not None:
            numbers |= dict(zip(CORNER_COLUMNS, self.oriented_boxes.reshape(-1, 8).T, strict=True))
        return {
            "file": np.full(len(self), escape_file_name(self.file), object),
            "class": np.array(self.classes, object)[self.labels],
            **{name: values.astype(float).round(5) for name, values in numbers.items()},
            **self.attributes,
        }

    def rows(self) -> list[dict[str, Any]]:
        """Return a dict for each detection, as in the CSV. With a georeference, `ring` is its GeoJSON outline."""
        rows = convert_to_rows(self.get_columns())
        if self.outlines_lonlat is not None:
            for row, ring in zip(rows, convert_to_rings(self.outlines_lonlat).tolist(), strict=True):
                row["ring"] = ring
        return rows


def escape_file_name(name: str) -> str:
    """Replace the bytes of `name` that are not UTF-8 with backslash escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def convert_to_rings(outlines_lonlat: np.ndarray) -> np.ndarray:
    """Convert (n, 4, 2) corners to (n, 5, 2) closed, anticlockwise rings, as RFC 7946 requires."""
    first, last = (outlines_lonlat[:, index] - outlines_lonlat[:, 0] for index in (1, 3))
    is_anticlockwise = first[:, 0] * last[:, 1] > first[:, 1] * last[:, 0]
    rings = outlines_lonlat[:, [0, 1, 2, 3, 0]].round(8)
    return np.where(is_anticlockwise[:, None, None], rings, rings[:, ::-1])


def convert_to_list(values: np.ndarray) -> list[Any]:
    """Return a column's Python values, with None for each missing one."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        values = np.ma.masked_invalid(values)
    return values.tolist()


def convert_to_rows(columns: Columns) -> list[dict[str, Any]]:
    lists = map(convert_to_list, columns.values())
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def concatenate_columns(predictions: Sequence[Prediction]) -> Columns:
    """Return every column that any of `predictions` has, masked in the rows of those that lack it."""
    tables = [prediction.get_columns() for prediction in predictions]
    tables = tables or [Prediction("", "", Instances.create_empty(), []).get_columns()]
    dtypes = {name: values.dtype for table in tables for name, values in table.items()}
    return {
        name: np.ma.concatenate(
            [table[name] if name in table else np.ma.masked_all(len(table["file"]), dtype) for table in tables]
        )
        for name, dtype in dtypes.items()
    }
