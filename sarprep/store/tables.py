"""The Parquet tables of a cache. docs/cache.md describes their columns."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sarprep.geometry.oriented import create_missing_corners, has_corners
from sarprep.store.location import TABLES_DIRECTORY, Location
from sarprep.store.shards import Size
from sarprep.utils.hashing import hash_bytes

_STRING, _INT, _FLOAT, _DOUBLE = pa.string(), pa.int32(), pa.float32(), pa.float64()
_BOX_COLUMNS = dict.fromkeys(("x0", "y0", "x1", "y1"), _FLOAT)
_ACQUISITION_COLUMNS = {
    "crs": _STRING,
    "transform": pa.list_(_DOUBLE),
    "pixel_width_m": _DOUBLE,
    "pixel_height_m": _DOUBLE,
    "time": pa.timestamp("us", "UTC"),
}
SCHEMAS = {
    "images": {
        "name": _STRING,
        "split": _STRING,
        "tag": _STRING,
        "height": _INT,
        "width": _INT,
        "file": _STRING,
        "top": _INT,
        "left": _INT,
        "pack": _STRING,
        "slot": _INT,
        "digest": _STRING,
        "leak": _STRING,
        "leaks_from": _STRING,
        **_ACQUISITION_COLUMNS,
    },
    "boxes": {
        "image": _INT,
        "image_name": _STRING,
        "label": _INT,
        "class_name": _STRING,
        **_BOX_COLUMNS,
        "role": _STRING,
        "area": _DOUBLE,
        "outline": pa.list_(pa.list_(_FLOAT)),
        "corners": pa.list_(_FLOAT),
    },
    "negatives": {"image": _INT, "image_name": _STRING, **_BOX_COLUMNS},
    "overlaps": {"first": _INT, "second": _INT, "first_name": _STRING, "second_name": _STRING},
    "problems": {"kind": _STRING, "file": _STRING, "detail": _STRING},
    "files": {
        "file": _STRING,
        "stamp": _STRING,
        "digest": _STRING,
        "height": _INT,
        "width": _INT,
        "dtype": _STRING,
        "units": _STRING,
        "level_db": _DOUBLE,
        "has_exif_rotation": pa.bool_(),
        "conversion_key": _STRING,
        "band_names": pa.list_(_STRING),
        **_ACQUISITION_COLUMNS,
    },
    "slots": {"origin": _STRING, "pack": _STRING, "slot": _INT, "height": _INT, "width": _INT, "digest": _STRING},
}


def make_table(name: str, rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Return the table `name` from `rows`, each of which has every column."""
    schema, rows = pa.schema(SCHEMAS[name].items()), list(rows)
    return pa.table([[row[column] for row in rows] for column in schema.names], schema=schema)


def iterate_rows(table: pa.Table, *columns: str) -> Iterable[tuple[Any, ...]]:
    """Return the rows of `table` as tuples of `columns`, by default all of them."""
    return zip(*(table[column].to_pylist() for column in columns or table.column_names), strict=True)


def convert_column(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a string or numeric `column` as an array, with NaN for a null number.

    Arrow's `to_numpy` imports pandas if that is installed, which takes longer than most commands' other imports.
    """
    if column.type == _STRING:
        return np.array(column.to_pylist(), object)
    if column.null_count:
        return np.array(column.to_pylist(), float)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    return np.from_dlpack(pa.concat_arrays(chunks) if chunks else pa.nulls(0, column.type))


def stack_columns(table: pa.Table, *columns: str) -> np.ndarray:
    """Return the numeric `columns` of `table` as a (rows, columns) array, with NaN for null."""
    return np.stack([convert_column(table[column]) for column in columns], axis=1)


def encode_table(name: str, table: pa.Table) -> tuple[str, Any]:
    """Return the file name of `table`, which contains its digest, and its bytes."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    data = memoryview(sink.getvalue())
    return f"{TABLES_DIRECTORY}/{name}-{hash_bytes(data)}.parquet", data


def read_table_file(location: Location, file: str) -> pa.Table:
    data = location.read_bytes(file)
    if hash_bytes(data) not in file:
        raise location.make_damage_error(file, "fails its checksum")
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)


def group_sizes_by_pack(slots: pa.Table) -> Mapping[str, list[Size]]:
    """Return the sizes of each pack's images, in slot order."""
    sizes: dict[str, list[Size]] = {}
    for pack, height, width in iterate_rows(slots, "pack", "height", "width"):
        sizes.setdefault(pack, []).append((height, width))
    return sizes


def format_corner_cells(corners: np.ndarray) -> list[list[float] | None]:
    """Return the `corners` column for (n, 4, 2) oriented boxes."""
    rows = zip(corners.reshape(-1, 8).tolist(), has_corners(corners).tolist(), strict=True)
    return [coordinates if is_present else None for coordinates, is_present in rows]


class BoxTable:
    """A table of boxes as arrays, sorted by image index."""

    def __init__(self, table: pa.Table, image_count: int) -> None:
        self.images, self.boxes = convert_column(table["image"]), stack_columns(table, *_BOX_COLUMNS)
        self._row_offsets = np.searchsorted(self.images, np.arange(image_count + 1))

    def get_rows(self, image_index: int) -> np.ndarray:
        return np.arange(self._row_offsets[image_index], self._row_offsets[image_index + 1])


class ObjectTable(BoxTable):
    """The labelled objects, including the ignored ones."""

    def __init__(self, table: pa.Table, image_count: int) -> None:
        super().__init__(table, image_count)
        self._table = table
        self.areas, self.labels = convert_column(table["area"]), convert_column(table["label"]).astype(np.int64)
        roles = convert_column(table["role"])
        self.ignored, self.crowd = roles != "object", roles == "crowd"

    def get_counted_rows(self, image_index: int) -> np.ndarray:
        """Return the rows of an image's objects that are not ignored."""
        rows = self.get_rows(image_index)
        return rows[~self.ignored[rows]]

    @cached_property
    def corners(self) -> np.ndarray:
        """(n, 4, 2) oriented boxes, with NaN where an object has none."""
        corners, column = create_missing_corners(len(self.images)), self._table["corners"].combine_chunks()
        corners[np.diff(convert_column(column.offsets)) > 0] = convert_column(column.values).reshape(-1, 4, 2)
        return corners

    @cached_property
    def _outline_buffers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        column = self._table["outline"].combine_chunks()
        return (
            convert_column(column.offsets),
            convert_column(column.values.offsets),
            convert_column(column.values.values),
        )

    def get_outline(self, row: int) -> list[np.ndarray]:
        """Return the rings of the object in `row`, each as x, y, x, y, ..."""
        ring_offsets, value_offsets, values = self._outline_buffers
        return [values[value_offsets[ring] : value_offsets[ring + 1]] for ring in range(*ring_offsets[row : row + 2])]

    def concatenate_outlines(self, rows: np.ndarray) -> np.ndarray:
        ring_offsets, value_offsets, values = self._outline_buffers
        is_selected = np.zeros(len(self.images), bool)
        is_selected[rows] = True
        return values[np.repeat(is_selected, np.diff(value_offsets[ring_offsets]))]
