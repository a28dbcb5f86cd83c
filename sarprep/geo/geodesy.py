"""Distances, directions and coordinate transformations on the WGS 84 ellipsoid."""

from functools import lru_cache

import numpy as np
import pyproj

WGS84 = "EPSG:4326"
ELLIPSOID = pyproj.Geod(ellps="WGS84")
METRES_PER_DEGREE = 111_200  # of latitude, approximately


@lru_cache(256)
def _get_transformer(source_crs: str, target_crs: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source_crs, target_crs, always_xy=True)


@lru_cache(256)
def is_geographic(crs: str) -> bool:
    return pyproj.CRS(crs).is_geographic


def reproject_points(points: np.ndarray, source_crs: str, target_crs: str) -> np.ndarray:
    """Transform (n, 2) x and y between two coordinate reference systems. A point outside the domain gives inf."""
    if source_crs == target_crs:
        return points.astype(float)
    return np.column_stack(_get_transformer(source_crs, target_crs).transform(*points.T))


def wrap_longitudes(degrees: np.ndarray, centre: float | np.ndarray = 0) -> np.ndarray:
    """Return `degrees` shifted by whole turns to within 180° of `centre`."""
    return degrees - 360 * np.floor((degrees - centre + 180) / 360)


def compute_offsets_m(origins: np.ndarray, lonlat: np.ndarray) -> np.ndarray:
    """Return the metres east and north, along geodesics, from `origins` to (..., 2) `lonlat`, with broadcasting."""
    starts, ends = np.broadcast_to(origins, lonlat.shape).reshape(-1, 2), lonlat.reshape(-1, 2)
    azimuths, _, distances = ELLIPSOID.inv(*starts.T, *ends.T)
    radians = np.radians(azimuths)
    return (np.column_stack([np.sin(radians), np.cos(radians)]) * np.reshape(distances, (-1, 1))).reshape(lonlat.shape)


def estimate_offsets_m(origin: np.ndarray, lonlat: np.ndarray) -> np.ndarray:
    """Approximate `compute_offsets_m` near one `origin` by an equirectangular projection, which is far faster."""
    degrees = np.column_stack([wrap_longitudes(lonlat[:, 0] - origin[0]), lonlat[:, 1] - origin[1]])
    return METRES_PER_DEGREE * degrees * np.array([np.cos(np.radians(origin[1])), 1])


def apply_offsets_m(origins: np.ndarray, offsets_m: np.ndarray) -> np.ndarray:
    """Return the longitude and latitude at (..., 2) `offsets_m` from `origins`: the inverse of `compute_offsets_m`."""
    starts, (east, north) = np.broadcast_to(origins, offsets_m.shape).reshape(-1, 2), offsets_m.reshape(-1, 2).T
    azimuths, distances = np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    longitudes, latitudes, _ = ELLIPSOID.fwd(starts[:, 0], starts[:, 1], azimuths, distances)
    return np.column_stack([longitudes, latitudes]).reshape(offsets_m.shape)


def compute_local_axes(lonlat: np.ndarray) -> np.ndarray:
    """Return (n, 3, 3) Earth-fixed unit vectors: east, north and up at each of (n, 2) `lonlat`."""
    (sin_lon, sin_lat), (cos_lon, cos_lat) = np.sin(np.radians(lonlat)).T, np.cos(np.radians(lonlat)).T
    east = [-sin_lon, cos_lon, np.zeros(len(lonlat))]
    north = [-sin_lat * cos_lon, -sin_lat * sin_lon, cos_lat]
    up = [cos_lat * cos_lon, cos_lat * sin_lon, sin_lat]
    return np.array([east, north, up]).transpose(2, 0, 1)


def convert_to_ecef(lonlat: np.ndarray) -> np.ndarray:
    """Return the (n, 3) Earth-centred, Earth-fixed coordinates in metres of (n, 2) `lonlat` on the ellipsoid."""
    normals = compute_local_axes(lonlat)[:, 2]
    prime_vertical_radii = ELLIPSOID.a / np.sqrt(1 - ELLIPSOID.es * normals[:, 2:] ** 2)
    return prime_vertical_radii * normals * (1, 1, 1 - ELLIPSOID.es)
