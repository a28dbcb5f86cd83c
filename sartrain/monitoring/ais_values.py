"""Convert AIS columns, as text or typed, to times and numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_VALUES = pa.array(["", "na", "n/a", "nan", "nat", "null", "none", "unknown", "undefined", "-", "\\n", "#n/a"])
TIME_PATTERN = (
    r"(?i)^(?P<first>\d{1,4})(?P<separator>[-/.])(?P<second>\d\d?)[-/.](?P<third>\d{1,4}),?[T ]+"
    r"(?P<hour>\d\d?):(?P<minute>\d\d):(?P<seconds>\d\d(?:\.\d+)?) ?(?P<meridiem>[AP]M|) ?"
    r"(?:Z|UTC|GMT|)(?:(?P<sign>[+-])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d|))?$"
)
ISO_TIME_LENGTH = len("2024-01-31T10:08:57")
MIN_UNIX_SECONDS, MAX_UNIX_SECONDS = 6e8, 5e9  # 1989 to 2128


def _is_text(column: pa.Array) -> bool:
    return not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type))


def decode_text(column: pa.Array) -> pa.Array:
    """Return `column` as trimmed strings, with null for missing values. Invalid UTF-8 is read as Windows-1252."""
    try:
        text = column.cast(pa.string())
    except pa.ArrowInvalid:
        text = pa.array([value and value.decode("cp1252", "replace") for value in column.to_pylist()], pa.string())
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), MISSING_VALUES), None, text)


def parse_numbers(column: pa.Array) -> np.ndarray:
    """Return `column` as float64, with NaN for missing values. A comma is a decimal separator."""
    if _is_text(column):
        encoded = pc.dictionary_encode(column)  # most columns have few distinct values
        numbers = pc.replace_substring(decode_text(encoded.dictionary), ",", ".").cast(pa.float64())
        column = numbers.take(encoded.indices)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse_unix_times(values: np.ndarray) -> np.ndarray:
    """Return seconds from Unix times in seconds, milliseconds, microseconds or nanoseconds."""
    seconds = values
    for _ in range(3):
        seconds = np.where(seconds > MAX_UNIX_SECONDS, seconds / 1000, seconds)
    if (is_invalid := (seconds < MIN_UNIX_SECONDS) & (values != 0)).any():
        raise ValueError(f"{values[is_invalid][0]:.15g} is not a Unix time. Write times as 2024-01-31T10:08:57")
    return seconds


def _parse_formatted_times(text: pa.Array, is_day_first: bool) -> np.ndarray:
    """Return Unix seconds from non-null strings that match TIME_PATTERN."""
    parts = pc.extract_regex(text, TIME_PATTERN)

    def reject(is_invalid: np.ndarray, reason: str) -> None:
        if is_invalid.any():
            value = text[int(is_invalid.argmax())].as_py()
            raise ValueError(f"{value[:60]!r} {reason}. Write times as 2024-01-31T10:08:57, in UTC")

    def get_number(name: str) -> np.ndarray:
        return pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()).to_numpy()

    def has_text(name: str, value: str) -> np.ndarray:
        return pc.equal(pc.utf8_upper(parts.field(name)), value).to_numpy(zero_copy_only=False)

    reject(parts.is_null().to_numpy(zero_copy_only=False), "is not a date and a time with seconds")
    first, second, third = (get_number(name).astype(int) for name in ("first", "second", "third"))
    is_year_first = first > 31
    has_day_first = ~is_year_first & (is_day_first | has_text("separator", ".") | (first > 12))
    has_month_first = ~is_year_first & ~has_day_first
    reject(has_month_first & (second <= 12) & (first != second), "could be day/month or month/day")
    year = np.where(is_year_first, first, third)
    month = np.where(has_month_first, first, second)
    day = np.select([is_year_first, has_day_first], [third, first], second)
    reject((year < 1000) | (month < 1) | (month > 12) | (day < 1) | (day > 31), "is not a date with a four-digit year")
    days = (12 * (year - 1970) + month - 1).astype("datetime64[M]").astype("datetime64[D]").astype(int) + day - 1
    hour = np.where(has_text("meridiem", ""), get_number("hour"), get_number("hour") % 12)
    hour += 12 * has_text("meridiem", "PM")
    offset = np.where(has_text("sign", "-"), -1, 1) * (60 * get_number("offset_hours") + get_number("offset_minutes"))
    return 86_400 * days + 60 * (60 * hour + get_number("minute") - offset) + get_number("seconds")


def _convert_timestamps(column: pa.Array) -> np.ndarray:
    microseconds = column.cast(pa.timestamp("us", column.type.tz), safe=False).cast(pa.int64())
    return microseconds.to_numpy(zero_copy_only=False) / 1e6


def parse_times(column: pa.Array, is_day_first: bool) -> np.ndarray:
    """Return `column` as Unix seconds, with NaN for missing values. A time without a zone is UTC.

    Args:
        column: Timestamps, Unix times, or text.
        is_day_first: True if 01/02/2024 is known to be 1 February. Otherwise such a date raises ValueError.
    """
    if pa.types.is_timestamp(column.type):
        return _convert_timestamps(column)
    if pa.types.is_temporal(column.type):
        raise ValueError(f"it has the type {column.type}, not a date with a time")
    if not _is_text(column):
        return _parse_unix_times(parse_numbers(column))
    column = column.cast(pa.binary())
    if len(column) and len(first_value := column[0].as_py() or b"") >= ISO_TIME_LENGTH and first_value[4:5] == b"-":
        try:
            zone = "UTC" if any(mark in first_value[ISO_TIME_LENGTH:] for mark in b"Z+-") else None
            return _convert_timestamps(column.view(pa.string()).cast(pa.timestamp("us", zone)))
        except pa.ArrowInvalid:
            pass  # the general path handles mixed formats and missing values, and reports invalid ones
    encoded = pc.dictionary_encode(column, null_encoding="encode")  # many reports share each second
    text = decode_text(encoded.dictionary)
    is_number = pc.match_substring_regex(text, r"^[\d.,]+([eE]\+?\d+)?$")
    seconds = _parse_unix_times(parse_numbers(pc.if_else(is_number, text, None)))
    is_formatted = pc.fill_null(pc.invert(is_number), False)
    seconds[is_formatted.to_numpy(zero_copy_only=False)] = _parse_formatted_times(
        text.filter(is_formatted), is_day_first
    )
    return seconds[encoded.indices.to_numpy()]
