"""Parse a label file's bytes as JSON, XML, CSV or rows of text, independently of the label format."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

from lxml import etree

from sarprep.datasets.files import decode_lines, decode_text

DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
DECIMAL_COMMA = re.compile(r"\d+(\s+-?[01](,\d+)?)+")  # normalised coordinates with decimal commas
XML_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, encoding="utf-8")
MAX_TITLE_ROWS = 20
Parsed = TypeVar("Parsed")


class Row(NamedTuple):
    line: int
    fields: list[str]


def parse_json(data: bytes) -> Any:
    return json.loads(decode_text(data))


def parse_xml(data: bytes) -> Any:
    tree = etree.fromstring(decode_text(data).lstrip().encode(), XML_PARSER)
    declarations = tree.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise ValueError("it declares XML entities, which are never expanded")
    return tree


@cache
def normalize_tag(tag: str) -> str:
    """Return `tag` in lower case, without its namespace."""
    return tag.rpartition("}")[2].lower()


def _split_fields(line: str) -> list[str]:
    if "," not in line:
        return line.split()
    return line.replace(",", "." if DECIMAL_COMMA.fullmatch(line) else " ").split()


def parse_rows(data: bytes) -> list[Row]:
    """Return the fields of each line that is not a comment or a header."""
    lines = enumerate(decode_lines(data), 1)
    rows = (
        Row(row, _split_fields(line)) for row, line in lines if line and line[0] != "#" and not DOTA_HEADER.match(line)
    )
    return [row for row in rows if row.fields]


def parse_csv(data: bytes) -> list[Row]:
    text = decode_text(data)
    # The delimiter is on the most lines. Decimal commas can outnumber it, but are not in the header.
    lines = text[:10_000].splitlines()
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def map_records(
    rows: list[Row], is_header: Callable[[set[str]], bool], parse_record: Callable[[dict[str, str]], Parsed]
) -> list[Parsed] | None:
    """Return `parse_record` of each CSV row below the header, or None if no row satisfies `is_header`.

    A record maps normalised column names to cells. Titles above the header, and repeats of it, are skipped.
    """
    headers = ([normalize_column_name(cell) for cell in row.fields] for row in rows[:MAX_TITLE_ROWS])
    index, columns = next(((index, names) for index, names in enumerate(headers) if is_header(set(names))), (0, []))
    if not columns:
        return None

    def parse_row(fields: list[str]) -> Parsed:
        if any(fields[len(columns) :]) or any(columns[len(fields) :]):
            raise ValueError(f"there are {len(fields)} cells for {len(columns)} columns")
        return parse_record(dict(zip(columns, fields, strict=False)))

    return list(map_rows([row for row in rows[index + 1 :] if row.fields != rows[index].fields], parse_row))


def is_number(field: str) -> bool:
    return NUMBER.fullmatch(field) is not None


def has_coordinates(fields: list[str]) -> bool:
    """Return True if `fields` are mostly numeric, and so a label row (possibly malformed) and not prose."""
    number_count = sum(map(is_number, fields))
    return number_count >= 3 and 2 * number_count > len(fields)


def map_rows(rows: list[Row], parse_row: Callable[[list[str]], Parsed]) -> Iterator[Parsed]:
    """Yield `parse_row` of each row, adding the line number to any ValueError."""
    for line, fields in rows:
        try:
            yield parse_row(fields)
        except ValueError as error:
            raise ValueError(f"on line {line}, {error}") from None
