"""Stream the rows of AIS files (CSV, compressed CSV, zip, Parquet) under canonical column names."""

import codecs
import csv
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import pyarrow as pa

from sarprep.utils.errors import UserError

# The accepted names of each column, in lower case and without separators, in order of preference.
COLUMN_ALIASES = {
    "mmsi": ("mmsi", "ssvid", "userid", "mmsinumber"),
    "time": (
        *("basedatetime", "positiontimestamp", "timestamputc", "datetimeutc", "dtposutc", "msgtime"),
        *("timestamp", "datetime", "timeutc", "unixtime", "time"),
    ),
    "longitude": ("longitude", "lon", "long", "lng", "longitudedegrees"),
    "latitude": ("latitude", "lat", "latitudedegrees"),
    "speed_kn": ("sog", "speedoverground", "sogknots", "speedknots", "speedkn", "speed"),
    "course_deg": ("cog", "courseoverground", "cogdegrees", "coursedeg", "course"),
    "heading_deg": ("heading", "trueheading"),
    "length_m": ("length", "lengthm", "vessellength", "shiplength"),
    "to_bow_m": ("tobow", "dimbow", "dimensiontobow", "a"),  # from the antenna
    "name": ("vesselname", "shipname", "name"),
    "station_type": ("typeofmobile",),
}
REQUIRED_COLUMNS = ("mmsi", "time", "longitude", "latitude")
# Some Danish archives have no header line.
DANISH_ROW = re.compile(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d[,;][A-Za-z][A-Za-z ]+[,;]\d+[,;]")
DANISH_HEADER = (
    *("Timestamp", "Type of mobile", "MMSI", "Latitude", "Longitude", "Navigational status", "ROT", "SOG", "COG"),
    *("Heading", "IMO", "Callsign", "Name", "Ship type", "Cargo type", "Width", "Length"),
)
HEADER_BYTES = 1 << 16
MAX_TITLE_LINES = 20
CSV_BLOCK_BYTES = 4 << 20
PARQUET_BATCH_ROWS = 1 << 17

StreamOpener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass
class AisTable:
    """One CSV or Parquet table. CSV columns are read as bytes, so that only the rows in use are converted."""

    name: str
    columns: dict[str, str]  # the file's name for each canonical column
    iter_batches: Callable[[Callable[[str], None]], Iterator[pa.RecordBatch]]  # takes a handler of malformed rows


def _match_columns(header: Sequence[str]) -> dict[str, int]:
    """Return the index in `header` of each canonical column that it has. Units in parentheses are ignored."""
    names = [re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name.lower()) for name in header]
    matches = {column: [name for name in aliases if name in names] for column, aliases in COLUMN_ALIASES.items()}
    return {column: names.index(aliases[0]) for column, aliases in matches.items() if aliases}


def _require_columns(header: Sequence[str], required: Sequence[str]) -> dict[str, int]:
    indices = _match_columns(header)
    if missing := [column for column in required if column not in indices]:
        raise ValueError(
            f"it has no {' or '.join(missing)} column; its columns are {', '.join(header)[:200]!r}. "
            "Name the columns mmsi, time, longitude and latitude"
        )
    return indices


def _split_line(line: str) -> tuple[list[str], str]:
    delimiter = max(",;\t|", key=line.count)
    return next(csv.reader([line], delimiter=delimiter), []), delimiter


def _open_csv(name: str, open_stream: StreamOpener) -> AisTable:
    with open_stream() as stream:
        start = stream.read(HEADER_BYTES)
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf8"
    lines = re.split(r"\r\n|\r|\n", start.decode(encoding, "replace").lstrip("\ufeff"))[:MAX_TITLE_LINES]
    if DANISH_ROW.match(lines[0]):
        (cells, delimiter), skipped_line_count = _split_line(lines[0]), 0
        header = [*DANISH_HEADER, *[""] * len(cells)][: len(cells)]
    else:
        header_line = max(lines, key=lambda line: len(_match_columns(_split_line(line)[0])))
        (header, delimiter), skipped_line_count = _split_line(header_line), lines.index(header_line) + 1
    indices = _require_columns(header, REQUIRED_COLUMNS)
    column_names = [str(index) for index in range(len(header))]
    for column, index in indices.items():
        column_names[index] = column

    def iter_batches(on_malformed_row: Callable[[str], None]) -> Iterator[pa.RecordBatch]:
        from pyarrow import csv as arrow_csv

        def skip_row(row: Any) -> str:
            on_malformed_row(row.text)
            return "skip"

        with open_stream() as stream:
            yield from arrow_csv.open_csv(
                stream,
                arrow_csv.ReadOptions(
                    block_size=CSV_BLOCK_BYTES,
                    skip_rows=skipped_line_count,
                    column_names=column_names,
                    encoding=encoding,
                ),
                arrow_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=skip_row),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(indices, pa.binary()), include_columns=list(indices)
                ),
            )

    return AisTable(name, {column: header[index] for column, index in indices.items()}, iter_batches)


def _open_parquet(path: str) -> AisTable:
    import pyarrow.parquet as pq

    header = pq.read_schema(path).names
    # NOAA's GeoParquet files store the position only as a WKB point.
    uses_geometry = "geometry" in header and "longitude" not in _match_columns(header)
    indices = _require_columns(header, REQUIRED_COLUMNS[:2] if uses_geometry else REQUIRED_COLUMNS)
    columns = {column: header[index] for column, index in indices.items()}
    if uses_geometry:
        columns["geometry"] = "geometry"

    def iter_batches(on_malformed_row: Callable[[str], None]) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=CSV_BLOCK_BYTES) as file:
            for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=list(columns.values())):
                arrays = (batch[name] for name in columns.values())
                arrays = (
                    array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in arrays
                )
                yield pa.record_batch(list(arrays), names=list(columns))

    return AisTable(path, columns, iter_batches)


@contextmanager
def _open_zip_member(path: str, member: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        yield stream


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert the errors of reading an AIS file to a UserError that names it."""
    try:
        yield
    except (OSError, EOFError, ValueError, RuntimeError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read the AIS file {name}: {str(error).rstrip('.')}.") from None


def open_ais_tables(paths: Sequence[str | os.PathLike[str]]) -> list[AisTable]:
    """Return the tables in `paths`, reading only their headers. A missing column raises UserError."""
    tables = []
    for path in [os.fspath(path) for path in paths]:
        if not os.path.isfile(path):
            raise UserError(
                f"There is no AIS file {path}. --ais takes a CSV, zip or Parquet file, and may be repeated."
            )
        with translate_read_errors(path):
            if path.lower().endswith((".parquet", ".geoparquet", ".pq")):
                tables.append(_open_parquet(path))
            elif path.lower().endswith(".zip"):
                with zipfile.ZipFile(path) as archive:
                    members = [name for name in archive.namelist() if re.search(r"(?i)(^|/)[^./][^/]*\.csv$", name)]
                if not members:
                    raise ValueError("it contains no .csv file")
                tables += [_open_csv(f"{path}/{name}", partial(_open_zip_member, path, name)) for name in members]
            else:
                tables.append(_open_csv(path, partial(pa.input_stream, path)))  # decompresses .gz, .bz2 and .zst
    return tables
