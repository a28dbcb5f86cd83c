"""Read the layers of GeoJSON, GeoPackage, shapefile and FlatGeobuf files as geometries in longitude and latitude."""

import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyproj
import shapely

from sarprep.datasets.files import decode_text, get_stem, open_label_file, translate_parse_errors
from sarprep.datasets.formats.parsers import normalize_column_name

# GDAL selects a driver by content, so the signature is checked first: some of its drivers open URLs.
SIGNATURES = {".gpkg": b"SQLite format 3", ".shp": b"\0\0\x27\x0a", ".fgb": b"fgb"}


@dataclass
class VectorLayer:
    name: str
    geometries: np.ndarray  # shapely, in longitude and latitude; None for a feature without one
    attributes: dict[str, list[Any]]  # keyed by `normalize_column_name`; None for a null

    def get_attribute(self, *names: str) -> list[Any]:
        """Return the values of the first of `names` that the layer has, or all None."""
        return next((self.attributes[name] for name in names if name in self.attributes), [None] * len(self.geometries))


def _make_layer(name: str, geometries: np.ndarray, crs: Any, attributes: dict[str, list[Any]]) -> VectorLayer:
    if not crs:
        raise ValueError(f"the layer {name} has no coordinate reference system; a shapefile needs its .prj")
    try:
        transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except pyproj.exceptions.ProjError:
        raise ValueError(f"the coordinate reference system of the layer {name} is not georeferenced") from None
    geometries = shapely.transform(geometries, transformer.transform, interleaved=False)
    if not (abs(shapely.get_coordinates(geometries)) <= (360, 90)).all():
        raise ValueError(f"the coordinates of the layer {name} are outside the range of its CRS, {str(crs)[:40]}")
    return VectorLayer(name, geometries, {normalize_column_name(key): values for key, values in attributes.items()})


def _parse_geojson(name: str, data: bytes) -> VectorLayer:
    document = json.loads(decode_text(data))
    features = [document] if document.get("type") == "Feature" else document["features"]
    texts = [json.dumps(feature["geometry"]) if feature["geometry"] else None for feature in features]
    try:
        geometries = shapely.from_geojson(np.array(texts, object), on_invalid="raise")
    except shapely.errors.GEOSException as error:
        raise ValueError(f"a geometry is invalid ({str(error).strip()})") from None
    rows = [feature.get("properties") or {} for feature in features]
    attributes = {key: [row.get(key) for row in rows] for key in set().union(*rows)}
    crs = (document.get("crs") or {}).get("properties", {}).get("name", "EPSG:4326")
    return _make_layer(name, geometries, crs, attributes)


def read_vector_layers(path: str) -> list[VectorLayer]:
    """Return the layers of `path` that have a geometry column. Raises UserError if it cannot be read."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in SIGNATURES:
        with open_label_file("", path) as data:
            return [_parse_geojson(get_stem(path), data)]
    import pyogrio

    with translate_parse_errors(path, pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError):
        with open(path, "rb") as stream:
            if not stream.read(16).startswith(SIGNATURES[suffix]):
                raise ValueError(f"its content is not that of a {suffix} file")
        layers = []
        for name, geometry_type in pyogrio.list_layers(os.path.abspath(path)):
            if geometry_type:  # QGIS stores its styles in a table without geometry
                metadata, table = pyogrio.read_arrow(os.path.abspath(path), layer=name, datetime_as_string=True)
                geometry_column = metadata["geometry_name"] or "wkb_geometry"
                geometries = shapely.from_wkb(table[geometry_column].to_numpy(), on_invalid="fix")
                layers.append(_make_layer(name, geometries, metadata["crs"], table.drop([geometry_column]).to_pydict()))
        return layers
