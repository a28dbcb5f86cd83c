"""Reading the ground truth of whole scenes: points or polygons in a CSV file or a GIS file."""

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import shapely

from sarprep import UserError
from sarprep.datasets.files import open_label_file
from sarprep.datasets.formats.parsers import map_records, parse_csv
from sarprep.datasets.formats.table import COORDINATE_COLUMNS, IMAGE_COLUMNS, is_blank, parse_cell
from sarprep.datasets.records import parse_flag, parse_number
from sarprep.datasets.vector_files import SIGNATURES, read_vector_layers

# Column names in lower case, without separators.
SCENE_COLUMNS = (*IMAGE_COLUMNS, "scene", "product")
LONLAT_COLUMNS = (
    ("longitude", "latitude"),
    ("lon", "lat"),
    ("long", "lat"),
    ("lng", "lat"),
    ("detectlon", "detectlat"),
)
PIXEL_COLUMNS = (*COORDINATE_COLUMNS, ("column", "row"), ("col", "row"), ("x", "y"))
WKT_COLUMNS = ("wkt", "geometry", "geom")
LENGTH_COLUMNS = ("lengthm", "vessellengthm", "length")
BEAM_COLUMNS = ("beamm", "vesselwidthm", "beam")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
GIS_SUFFIXES = (".geojson", ".json", *SIGNATURES)
Cells = dict[str, str]


class TruthObject(NamedTuple):
    scene_names: tuple[str, ...]  # any of them may identify its scene
    lonlat_geometry: shapely.Geometry | None
    pixel_geometry: shapely.Geometry | None
    length_m: float  # NaN if unknown
    beam_m: float
    is_ignored: bool  # uncertain or not a vessel: it need not be detected, and detecting it is no error


def _get_values(cells: Cells, columns: Iterable[str]) -> tuple[str, ...]:
    return tuple(cells[column] for column in columns if not is_blank(cells.get(column, "")))


def _find_values(cells: Cells, column_groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the cells of the first group of columns that the row has and does not leave blank."""
    groups = (group for group in column_groups if cells.keys() >= set(group) and _get_values(cells, group))
    return tuple(cells[column] for column in next(groups, ()))


def _check_lonlat(geometry: shapely.Geometry) -> shapely.Geometry:
    west, south, east, north = geometry.bounds
    if not (west >= -180 and east <= 360 and south >= -90 and north <= 90):
        raise ValueError(f"{west:g}, {south:g} is not a longitude and a latitude in degrees")
    return geometry


def _parse_lonlat_geometry(cells: Cells) -> shapely.Geometry | None:
    for text in _get_values(cells, WKT_COLUMNS):
        if (geometry := shapely.from_wkt(text, on_invalid="ignore")) is None:
            raise ValueError(f"{text[:60]!r} is not a geometry in WKT")
        return _check_lonlat(geometry)
    values = [parse_number(value.replace(",", ".")) for value in _find_values(cells, LONLAT_COLUMNS)]
    return _check_lonlat(shapely.Point(values)) if values else None


def _parse_pixel_geometry(cells: Cells) -> shapely.Geometry | None:
    values = list(map(parse_cell, _find_values(cells, PIXEL_COLUMNS)))
    if len(values) == 8:
        return shapely.Polygon(np.reshape(values, (4, 2)))
    if len(values) == 4:
        return shapely.box(*values)
    return shapely.Point(values) if values else None


def _parse_dimension(cells: Cells, columns: Iterable[str]) -> float:
    """AIS states an unknown dimension as 0."""
    return next((value for value in map(parse_cell, _get_values(cells, columns)) if value > 0), math.nan)


def _create_object(
    cells: Cells, lonlat_geometry: shapely.Geometry | None, pixel_geometry: shapely.Geometry | None
) -> TruthObject | None:
    """Return None for a row without a position, and for a detection that a reviewer rejected."""
    if (lonlat_geometry is None and pixel_geometry is None) or cells.get("verdict", "").lower() == "false":
        return None
    is_ignored = parse_flag(cells.get("difficult")) or cells.get("confidence", "").upper() == "LOW"
    is_ignored |= any(not parse_flag(value) for value in _get_values(cells, ["isvessel"]))
    dimensions = _parse_dimension(cells, LENGTH_COLUMNS), _parse_dimension(cells, BEAM_COLUMNS)
    return TruthObject(_get_values(cells, SCENE_COLUMNS), lonlat_geometry, pixel_geometry, *dimensions, is_ignored)


def _is_header(columns: set[str]) -> bool:
    return any(columns >= set(group) for group in (*LONLAT_COLUMNS, *PIXEL_COLUMNS)) or bool(columns & set(WKT_COLUMNS))


def _parse_record(cells: Cells) -> TruthObject | None:
    return _create_object(cells, _parse_lonlat_geometry(cells), _parse_pixel_geometry(cells))


def _read_csv(path: str) -> list[TruthObject | None]:
    with open_label_file("", path) as data:
        if (objects := map_records(parse_csv(data), _is_header, _parse_record)) is None:
            raise ValueError("no header names longitude and latitude, x and y in pixels, x0, y0, x1 and y1, or wkt")
        return objects


def _read_gis_file(path: str) -> list[TruthObject | None]:
    layers = read_vector_layers(path)
    layers = [layer for layer in layers if layer.name == "detections"] or layers
    if len(layers) != 1:
        raise UserError(f"{path} has {len(layers)} layers with geometry. Save the ground truth as the only one.")
    attributes = layers[0].attributes
    try:
        return [
            _create_object(dict(zip(attributes, map(str, values), strict=True)), geometry, None)
            for geometry, *values in zip(layers[0].geometries, *attributes.values(), strict=True)
            if geometry is not None and not geometry.is_empty
        ]
    except ValueError as error:
        raise UserError(f"Cannot read a length or a beam in {path}: {error}.") from None


def read_scene_truth(path: str | os.PathLike[str]) -> list[TruthObject]:
    path = os.fspath(path)
    if not os.path.isfile(path):
        raise UserError(f"--truth {path} does not exist, or is not a regular file.")
    if not path.lower().endswith((*CSV_SUFFIXES, *GIS_SUFFIXES)):
        raise UserError(f"--truth takes a file that ends in {', '.join((*CSV_SUFFIXES, *GIS_SUFFIXES))}, not {path}.")
    objects = _read_csv(path) if path.lower().endswith(CSV_SUFFIXES) else _read_gis_file(path)
    return [truth_object for truth_object in objects if truth_object is not None]
