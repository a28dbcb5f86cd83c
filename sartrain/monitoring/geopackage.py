"""Reading and writing `Layers` as a GeoPackage. GDAL writes features, and SQLite updates attributes."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyogrio

from sarprep import UserError
from sarprep.utils.outputs import write_output
from sartrain.monitoring.layers import GEOMETRY_COLUMN, PREVIEW_KEY_PREFIX, Layers

CRS = "EPSG:4326"
GEOMETRY_TYPES = {"detections": "Polygon", "scenes": "MultiPolygon", "ais_unmatched": "Point"}
REQUIRED_COLUMNS = {"detections": {"id", "scene_id"}, "scenes": {"scene_id", "file", "path", "time", "status"}}
FID_COLUMN = "fid"
METADATA_TABLE = "gpkgext_sartrain"  # GDAL lists no table with this prefix as a layer
SQL_TYPES = {pa.bool_(): "BOOLEAN", pa.int32(): "MEDIUMINT", pa.int64(): "INTEGER", pa.string(): "TEXT"}
# The spatial index's triggers call these, but only when a geometry or a feature id changes.
TRIGGER_FUNCTIONS = ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY")


@contextmanager
def translate_errors(action: str, path: Path) -> Iterator[None]:
    """Raise a `UserError` that names `path` for a failure of GDAL or SQLite, such as a full disk."""
    try:
        yield
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, sqlite3.Error, pa.ArrowException) as error:
        raise UserError(f"Cannot {action} {path}: {error}") from None


@contextmanager
def open_transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as connection, connection:
        for name in TRIGGER_FUNCTIONS:
            connection.create_function(name, 1, None)
        yield connection


def _list_columns(connection: sqlite3.Connection, table_name: str) -> set[str]:
    """In lower case, since SQLite ignores case. Empty if there is no such table."""
    return {name.lower() for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table_name])}


def check_layers(path: Path) -> None:
    """Raise `UserError` unless the file has the layers, columns and CRS that `--append` depends on."""
    with open_transaction(path) as connection:
        for name, required_columns in REQUIRED_COLUMNS.items():
            if missing := required_columns - _list_columns(connection, name):
                raise UserError(
                    f"--append requires a GeoPackage that `predict` wrote, but {path} has no layer {name} with the "
                    f"columns {', '.join(sorted(missing))}. Choose another output path."
                )
        names = [name for name in GEOMETRY_TYPES if _list_columns(connection, name)]
    for name in names:
        if (crs := pyogrio.read_info(path, layer=name)["crs"]) != CRS:
            raise UserError(f"--append requires {CRS}, but the layer {name} of {path} has {crs}. Reproject it.")


def read_layer(
    path: Path, name: str, columns: Sequence[str] | None = None, read_geometry: bool = True, scene_id: str | None = None
) -> pa.Table:
    """Return the feature ids, and those of `columns` that the layer has, of all rows or of one scene's."""
    where = scene_id and "scene_id = '{}'".format(scene_id.replace("'", "''"))
    layer, table = pyogrio.read_arrow(
        path, layer=name, columns=columns, read_geometry=read_geometry, where=where, return_fids=True
    )
    names = {layer["fid_column"]: FID_COLUMN, layer["geometry_name"]: GEOMETRY_COLUMN}
    return pa.table({names.get(column, column): table[column] for column in table.column_names})


def has_layer(path: Path, name: str) -> bool:
    with open_transaction(path) as connection:
        return bool(_list_columns(connection, name))


def read_metadata(path: Path, include_previews: bool = False) -> dict[str, Any]:
    with open_transaction(path) as connection:
        if not _list_columns(connection, METADATA_TABLE):
            return {}
        query = f"SELECT key, value FROM {METADATA_TABLE} WHERE ? OR key NOT LIKE '{PREVIEW_KEY_PREFIX}%'"
        return {key: json.loads(value) for key, value in connection.execute(query, [include_previews])}


def _add_missing_columns(connection: sqlite3.Connection, name: str, table: pa.Table) -> None:
    if existing := _list_columns(connection, name):
        for field in table.schema:
            if field.name not in existing | {GEOMETRY_COLUMN, FID_COLUMN}:
                connection.execute(f'ALTER TABLE {name} ADD COLUMN "{field.name}" {SQL_TYPES.get(field.type, "REAL")}')


def update_rows(connection: sqlite3.Connection, name: str, changes: pa.Table) -> None:
    """Write the values of `changes` that are not null to the rows that its `fid` column names."""
    _add_missing_columns(connection, name, changes)
    for column in changes.drop_columns(FID_COLUMN).column_names:
        # One statement for each distinct value: a new scene gives thousands of rows the same count.
        groups = changes.filter(changes[column].is_valid()).group_by(column).aggregate([(FID_COLUMN, "list")])
        id_lists = map(json.dumps, groups[f"{FID_COLUMN}_list"].to_pylist())
        connection.executemany(
            f'UPDATE {name} SET "{column}" = ? WHERE rowid IN (SELECT value FROM json_each(?))',
            zip(groups[column].to_pylist(), id_lists, strict=True),
        )


def delete_scenes(connection: sqlite3.Connection, scene_ids: Sequence[str]) -> None:
    """Delete the scenes' rows in every layer, and their metadata."""
    for scene_id in scene_ids:
        for name in GEOMETRY_TYPES:
            if "scene_id" in _list_columns(connection, name):
                connection.execute(f"DELETE FROM {name} WHERE scene_id = ?", [scene_id])
        if _list_columns(connection, METADATA_TABLE):
            connection.execute(f"DELETE FROM {METADATA_TABLE} WHERE key LIKE '%/' || ?", [scene_id])


def insert_layers(path: Path, layers: Layers) -> None:
    """Add the rows and metadata of `layers` to the file, creating it, a layer or a column if necessary."""
    for name, geometry_type in GEOMETRY_TYPES.items():
        if (table := getattr(layers, name)) is None:
            continue
        if is_existing := path.exists() and has_layer(path, name):
            with open_transaction(path) as connection:
                _add_missing_columns(connection, name, table)
        pyogrio.write_arrow(
            table,
            path,
            layer=name,
            driver="GPKG",
            geometry_name=GEOMETRY_COLUMN,
            geometry_type=geometry_type,
            crs=CRS,
            append=is_existing,
        )
    with open_transaction(path) as connection:
        connection.execute(f"CREATE TABLE IF NOT EXISTS {METADATA_TABLE} (key TEXT PRIMARY KEY, value TEXT)")
        entries = ((key, json.dumps(value)) for key, value in layers.metadata.items())
        connection.executemany(f"INSERT OR REPLACE INTO {METADATA_TABLE} VALUES (?, ?)", entries)


def write_geopackage(path: Path, layers: Layers, overwrite: bool) -> None:
    with translate_errors("write", path), write_output(path, overwrite) as temporary_path:
        insert_layers(temporary_path, layers)


def read_geopackage(path: Path) -> Layers:
    """Return every layer with all its columns, and the previews. Detections come without their geometry."""
    with translate_errors("read", path):
        return Layers(
            read_layer(path, "detections", read_geometry=False),
            read_layer(path, "scenes"),
            read_layer(path, "ais_unmatched") if has_layer(path, "ais_unmatched") else None,
            read_metadata(path, include_previews=True),
        )
