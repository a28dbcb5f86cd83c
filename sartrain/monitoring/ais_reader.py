"""Select the AIS reports near each scene in time and space, in one streaming pass over the files."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sarprep.geo.geodesy import convert_to_ecef
from sartrain.monitoring.ais_files import AisTable, open_ais_tables, translate_read_errors
from sartrain.monitoring.ais_values import decode_text, parse_numbers, parse_times

MAX_REPORT_AGE_S = 3600
MIN_BUFFERED_ROWS = 20_000
MAX_MALFORMED_FRACTION = 0.01
MAX_SPEED_KN = 102.2  # AIS encodes an unknown speed as 102.3, course as 360 and heading as 511
NOAA_COURSE_OFFSET_DEG = 409.6  # older NOAA files store the 12-bit course as a signed number
MAX_LENGTH_M = 500
# MMSI ranges of base stations, distress beacons and aids to navigation (ITU-R M.585).
NON_SHIP_MMSI_RANGES = ((2_000_000, 8_000_000), (970_000_000, 975_000_000), (992_000_000, 998_000_000))
REPORT_DTYPE = np.dtype(
    [
        ("mmsi", "i8"),
        ("time", "f8"),  # Unix seconds
        ("lonlat", "f8", 2),
        ("speed_kn", "f4"),  # NaN if unknown, as are the next four
        ("course_deg", "f4"),
        ("heading_deg", "f4"),
        ("length_m", "f4"),
        ("to_bow_m", "f4"),
        ("name", "O"),
        ("is_ship", "?"),
    ]
)


class AisQuery(NamedTuple):
    """Selects the reports within MAX_REPORT_AGE_S of `time` and `radius_m` of `centre`."""

    time: float  # Unix seconds
    centre: np.ndarray  # Earth-centred
    radius_m: float


@dataclass
class AisSelection:
    reports: list[np.ndarray]  # one array of REPORT_DTYPE per query
    time_range: tuple[float, float]  # of all rows in the files; (inf, -inf) if there are none
    active_minutes: np.ndarray  # the Unix minutes near a query's time that have a report anywhere
    warnings: list[str] = field(default_factory=list)


def check_ais_files(paths: Sequence[str | os.PathLike[str]]) -> None:
    """Raise UserError if a file in `paths` is missing, lacks a required column or starts with invalid values."""
    for table in open_ais_tables(paths):
        with translate_read_errors(table.name):
            for batch, times in _iter_timed_batches(table, []):
                _convert_reports(table, batch, times, _parse_positions(table, batch))
                break


def _parse_column(table: AisTable, batch: pa.RecordBatch, name: str, parse: Callable = parse_numbers) -> np.ndarray:
    if name not in table.columns:
        return np.full(len(batch), np.nan)
    try:
        return parse(batch[name])
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"in the column {table.columns[name]!r}, {error}") from None


def _iter_timed_batches(table: AisTable, warnings: list[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield each batch with its Unix times. Lines with the wrong field count are skipped, unless they are many."""
    row_count, malformed_count, example = 0, 0, ""
    parse = partial(parse_times, is_day_first="station_type" in table.columns or table.columns["time"] == "# Timestamp")

    def count_malformed_row(text: str) -> None:
        nonlocal malformed_count, example
        if text.strip(" \t,;\x1a"):
            malformed_count, example = malformed_count + text.count("\n") + 1, example or text[:80]

    for batch in table.iter_batches(count_malformed_row):
        if batch["time"].type == pa.binary():  # concatenated files repeat the header
            is_header = pc.ends_with(batch["time"], table.columns["time"])
            batch = batch.filter(pc.invert(is_header)) if is_header.true_count else batch
        row_count += len(batch)
        yield batch, _parse_column(table, batch, "time", parse)
    description = f"{malformed_count:,} lines do not have the header's field count, such as {example!r}"
    if malformed_count > max(MAX_MALFORMED_FRACTION * row_count, 2) or (malformed_count and not row_count):
        raise ValueError(description)
    if malformed_count:
        warnings.append(f"In the AIS file {table.name}, {description}. They were skipped.")


def _parse_positions(table: AisTable, batch: pa.RecordBatch) -> np.ndarray:
    """Return (n, 2) longitudes and latitudes, with NaN for an unknown position, which AIS encodes as 181, 91."""
    if "geometry" in table.columns:
        import shapely

        geometries = shapely.from_wkb(batch["geometry"].to_numpy(zero_copy_only=False), on_invalid="ignore")
        lonlat = shapely.bounds(geometries)[:, :2]
    else:
        lonlat = np.column_stack([_parse_column(table, batch, name) for name in ("longitude", "latitude")])
    is_known = (abs(lonlat) <= (360, 90)).all(axis=1) & (lonlat[:, 0] != 181)
    return np.where(is_known[:, None], lonlat, np.nan)


def _decode_strings(column: pa.Array) -> np.ndarray:
    """Return `column` as an object array in which equal strings share one object."""
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return decode_text(encoded.dictionary).to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()]


def _convert_reports(table: AisTable, batch: pa.RecordBatch, times: np.ndarray, lonlat: np.ndarray) -> np.ndarray:
    """Return `batch` as REPORT_DTYPE. A missing MMSI is -1."""
    mmsi, speed, course, heading, length = (
        _parse_column(table, batch, name) for name in ("mmsi", "speed_kn", "course_deg", "heading_deg", "length_m")
    )
    course = np.where(course < 0, (course + NOAA_COURSE_OFFSET_DEG).round(1), course)
    reports = np.zeros(len(batch), REPORT_DTYPE)
    reports["mmsi"], reports["time"], reports["lonlat"] = np.where(abs(mmsi) < 1e11, mmsi, -1), times, lonlat
    reports["speed_kn"] = np.where((speed >= 0) & (speed <= MAX_SPEED_KN), speed, np.nan)
    reports["heading_deg"] = np.where((heading >= 0) & (heading < 360), heading, np.nan)
    reports["course_deg"] = np.where(course < 360, course, reports["heading_deg"])
    reports["length_m"] = np.where((length > 0) & (length <= MAX_LENGTH_M), length, np.nan)
    to_bow = _parse_column(table, batch, "to_bow_m")
    reports["to_bow_m"] = np.where((to_bow > 0) & (to_bow <= length), to_bow, np.nan)
    reports["name"] = _decode_strings(batch["name"]) if "name" in table.columns else None
    reports["is_ship"] = ~np.any([(start <= mmsi) & (mmsi < stop) for start, stop in NON_SHIP_MMSI_RANGES], axis=0)
    if "station_type" in table.columns:
        station_types = pc.dictionary_encode(batch["station_type"], null_encoding="encode")
        is_vessel_class = pc.match_substring_regex(decode_text(station_types.dictionary), "(?i)^class").fill_null(True)
        reports["is_ship"] &= is_vessel_class.take(station_types.indices).to_numpy(zero_copy_only=False)
    return reports


def _subsample_reports(reports: np.ndarray, time: float) -> np.ndarray:
    """Keep one report per MMSI and time bin, which bounds memory. Bins are 5 s wide at `time`, and widen with age.

    The position is part of the key, so that ships that share an MMSI each keep their reports.
    """
    offsets = reports["time"] - time
    time_bins = np.floor(4 * np.sign(offsets) * np.log1p(abs(offsets) / 20)).astype(np.int64) % 64
    cells = np.floor(50 * reports["lonlat"]).astype(np.int64) % 1024
    keys = reports["mmsi"] << 26 | time_bins << 20 | cells[:, 0] << 10 | cells[:, 1]
    order = np.lexsort([abs(offsets) + MAX_REPORT_AGE_S * np.isnan(reports["speed_kn"]), keys])
    return reports[order[np.diff(keys[order], prepend=-1) != 0]]


class _QueryBuffer:
    """Accumulates the reports of one query, and subsamples them whenever their count has doubled."""

    def __init__(self, query: AisQuery) -> None:
        self.query = query
        self._parts = [np.empty(0, REPORT_DTYPE)]
        self._row_count = 0

    def append(self, reports: np.ndarray) -> None:
        self._parts.append(reports)
        self._row_count += len(reports)
        if self._row_count > 2 * len(self._parts[0]) + MIN_BUFFERED_ROWS:
            self.compact()

    def compact(self) -> np.ndarray:
        reports = _subsample_reports(np.concatenate(self._parts, dtype=REPORT_DTYPE), self.query.time)
        self._parts, self._row_count = [reports], len(reports)
        return reports


def _distribute_reports(table: AisTable, batch: pa.RecordBatch, times: np.ndarray, buffers: list[_QueryBuffer]) -> None:
    """Append to each buffer the rows of `batch` that its query selects."""
    lonlat = _parse_positions(table, batch)
    points, selections = convert_to_ecef(lonlat), {}
    for buffer in buffers:
        rows = np.flatnonzero(abs(times - buffer.query.time) <= MAX_REPORT_AGE_S)
        rows = rows[np.linalg.norm(points[rows] - buffer.query.centre, axis=1) <= buffer.query.radius_m]
        if len(rows):
            selections[buffer] = rows
    if selections:
        selected_rows = np.unique(np.concatenate(list(selections.values())))
        reports = _convert_reports(table, batch.take(selected_rows), times[selected_rows], lonlat[selected_rows])
        for buffer, rows in selections.items():
            indices = selected_rows.searchsorted(rows)
            buffer.append(reports[indices[reports["mmsi"][indices] >= 0]])


def read_ais(paths: Sequence[str | os.PathLike[str]], queries: Sequence[AisQuery]) -> AisSelection:
    """Return the reports in `paths` that each of `queries` selects."""
    buffers = [_QueryBuffer(query) for query in queries]
    first_time, last_time = np.inf, -np.inf
    active_minutes: set[float] = set()
    warnings: list[str] = []
    # The time windows all have one width, so a time is inside one if more have started than ended.
    query_times = np.sort([query.time for query in queries])
    starts, ends = query_times - MAX_REPORT_AGE_S, query_times + MAX_REPORT_AGE_S
    for table in open_ais_tables(paths):
        with translate_read_errors(table.name):
            for batch, times in _iter_timed_batches(table, warnings):
                first_time = np.fmin.reduce(times, initial=first_time, where=times > 0)
                last_time = np.fmax.reduce(times, initial=last_time)
                rows = np.flatnonzero(starts.searchsorted(times, "right") > ends.searchsorted(times))
                if len(rows):
                    active_minutes.update(np.unique(times[rows] // 60).tolist())
                    _distribute_reports(table, batch.take(rows), times[rows], buffers)
    reports = [buffer.compact() for buffer in buffers]
    return AisSelection(reports, (first_time, last_time), np.array(sorted(active_minutes)), warnings)
