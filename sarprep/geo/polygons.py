"""The user's land mask or area of interest: a vector file, a raster, or four bounds."""

import math
import os
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyproj
import shapely
from rasterio import Affine, features, windows

from sarprep.geo.geodesy import WGS84, is_geographic, reproject_points
from sarprep.geo.projection import LocalProjection, PolygonLayer, PolygonSource
from sarprep.raster.archives import require_regular_file
from sarprep.raster.base import IMAGE_SUFFIXES, translate_read_errors
from sarprep.raster.gdal_io import open_local_dataset
from sarprep.raster.sidecars import find_sidecars
from sarprep.utils.errors import UserError

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".zip", ".kml", ".fgb")
MAX_RASTER_SIDE = 4096  # a larger window of a mask is decimated


def _get_constant_layer(layer: PolygonLayer, projection: LocalProjection, margin_m: float) -> PolygonLayer:
    return layer


def _create_constant_source(polygons: np.ndarray, crs: str) -> PolygonSource:
    return partial(_get_constant_layer, PolygonLayer(polygons, np.ones(len(polygons), bool), crs))


def _validate_crs(path: str, crs: str | None, bounds: Sequence[float]) -> str:
    if not crs:
        raise UserError(f"{path} has no coordinate reference system. Save it with one; a shapefile needs its .prj.")
    try:
        reproject_points(np.zeros((1, 2)), crs, WGS84)
    except pyproj.exceptions.ProjError:
        raise UserError(f"The CRS of {path} cannot be transformed to WGS 84. Save it with its true CRS.") from None
    if is_geographic(crs) and max(abs(bounds[1]), abs(bounds[3])) > 91:  # global grids overhang the poles
        raise UserError(f"{path} has latitudes beyond 90°. Save it in longitude and latitude, or with its true CRS.")
    return crs


def _read_vector_file(path: str) -> PolygonSource:
    """Read the only layer that has polygons. Other layers, such as QGIS's styles, are ignored."""
    import pyogrio

    layers = {}
    with translate_read_errors(path):
        for name, geometry_type in pyogrio.list_layers(os.path.abspath(path)):
            if geometry_type is None:
                continue
            metadata, _, wkb, _ = pyogrio.raw.read(os.path.abspath(path), layer=name, columns=[], force_2d=True)
            geometries = shapely.make_valid(shapely.from_wkb(wkb, on_invalid="fix"))
            parts = shapely.get_parts(shapely.get_parts(geometries))  # a collection may contain multipolygons
            if len(polygons := parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]):
                layers[name] = polygons, metadata["crs"]
    if not layers:
        raise UserError(f"{path} has no polygons. Lines and points do not define an area.")
    if len(layers) > 1:
        raise UserError(f"{path} has several polygon layers: {', '.join(layers)}. Export one of them to its own file.")
    ((polygons, crs),) = layers.values()
    return _create_constant_source(polygons, _validate_crs(path, crs, shapely.total_bounds(polygons)))


def _polygonize_raster(path: str, projection: LocalProjection, margin_m: float) -> PolygonLayer:
    """Return the regions that are neither zero nor no-data."""
    polygons = []
    with open_local_dataset(path) as dataset, translate_read_errors(path):
        crs, size = str(dataset.crs), (dataset.width, dataset.height)
        for west, south, east, north in projection.transform_bounds(crs, margin_m):
            corners = np.array([dataset.index(x, y, op=float)[::-1] for x in (west, east) for y in (south, north)])
            (left, top), (right, bottom) = corners.min(axis=0).clip(0, size), np.ceil(corners.max(axis=0)).clip(0, size)
            window = windows.Window.from_slices((int(top), int(bottom)), (int(left), int(right)))
            if not (window.width and window.height):
                continue
            step = math.ceil(max(window.width, window.height) / MAX_RASTER_SIDE)
            height, width = math.ceil(window.height / step), math.ceil(window.width / step)
            values = dataset.read(1, window=window, out_shape=(height, width), masked=True)
            is_inside = np.nan_to_num(values.filled(0)) != 0
            to_file_pixels = [[window.width / width, 0, window.col_off], [0, window.height / height, window.row_off]]
            matrix = np.reshape(dataset.transform, (3, 3)) @ [*to_file_pixels, [0, 0, 1]]
            shapes = features.shapes(is_inside.view(np.uint8), is_inside, transform=Affine(*matrix[:2].ravel()))
            polygons += [shapely.geometry.shape(shape) for shape, _ in shapes]
    return PolygonLayer(np.array(polygons, object), np.ones(len(polygons), bool), crs)


def read_polygon_source(path: str | os.PathLike[str]) -> PolygonSource:
    """Return the polygons of a vector file, or the non-zero regions of a georeferenced raster. It is picklable."""
    path = os.fspath(path)
    for dependency in (path, *find_sidecars(path)):
        require_regular_file(dependency)
    if path.lower().endswith(VECTOR_SUFFIXES):
        return _read_vector_file(path)
    if not path.lower().endswith(IMAGE_SUFFIXES):
        raise UserError(f"{path} is neither a GeoTIFF nor a vector file ({', '.join(VECTOR_SUFFIXES)}).")
    with open_local_dataset(path) as dataset:
        if not dataset.crs or dataset.transform.is_identity or dataset.transform.is_degenerate:
            raise UserError(f"A raster mask requires a geotransform and a CRS, and {path} lacks them.")
        _validate_crs(path, str(dataset.crs), dataset.bounds)
    return partial(_polygonize_raster, os.path.abspath(path))


def parse_area(area: str | os.PathLike[str] | Sequence[float]) -> PolygonSource:
    """Parse `--area`: a file, or west, south, east and north in degrees. West exceeds east across the antimeridian."""
    if isinstance(area, os.PathLike) or (isinstance(area, str) and ("," not in area or os.path.exists(area))):
        return read_polygon_source(area)
    try:
        west, south, east, north = map(float, area.split(",") if isinstance(area, str) else area)
    except ValueError:
        west = south = east = north = math.nan
    if not (-90 <= south < north <= 90 and -180 <= west <= 360 and -180 <= east <= 360 and west != east):
        raise UserError(f"--area takes a file, or west,south,east,north in degrees, such as 3,51,4.5,52; not {area}.")
    box = shapely.box(west, south, east if east > west else east + 360, north)
    return _create_constant_source(np.array([box]), WGS84)
