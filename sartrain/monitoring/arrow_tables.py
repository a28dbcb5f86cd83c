"""Conversion between NumPy columns and Arrow tables."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sartrain.monitoring.prediction import Columns


def convert_to_table(columns: Columns) -> pa.Table:
    """Object arrays become string columns. Masked values and NaN become null."""
    arrays = {}
    for name, values in columns.items():
        if values.dtype.kind in "OU":
            arrays[name] = pa.array(values.tolist(), pa.string())
        else:
            arrays[name] = pa.array(np.ma.masked_invalid(values) if values.dtype.kind == "f" else values)
    return pa.table(arrays)


def convert_to_columns(table: pa.Table) -> Columns:
    columns: Columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
            values = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy()
            columns[name] = np.ma.array(values, mask=column.is_null().to_numpy())
        else:
            columns[name] = column.to_numpy()
    return columns


def select_columns(table: pa.Table, names: tuple[str, ...]) -> pa.Table:
    """Return those of the columns `names` that `table` has."""
    return table.select([name for name in names if name in table.column_names])


def get_column(table: pa.Table, name: str, dtype: pa.DataType) -> pa.Array:
    """Return a column as `dtype`, or nulls if `table` lacks it."""
    return table[name].cast(dtype).combine_chunks() if name in table.column_names else pa.nulls(len(table), dtype)


def replace_rows(table: pa.Table, mask: pa.Array, values: pa.Table) -> pa.Table:
    """Write `values`, which has a row for each true element of `mask`. A column that `table` lacks is added."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in zip(values.column_names, values.columns, strict=True):
        columns[name] = pc.replace_with_mask(get_column(table, name, column.type), mask, column.combine_chunks())
    return pa.table(columns)
