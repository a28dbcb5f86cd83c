"""The mapping between pixels and longitude and latitude on the water surface, and measurements on the ground."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import rasterio
from rasterio.crs import CRS
from rasterio.errors import CRSError

from sarprep.geo.control_points import estimate_water_height, fit_control_points
from sarprep.geo.geodesy import (
    WGS84,
    apply_offsets_m,
    compute_offsets_m,
    is_geographic,
    reproject_points,
    wrap_longitudes,
)
from sarprep.geo.geoid import compute_geoid_heights
from sarprep.geo.orbit import ViewingGeometry
from sarprep.geo.rpcs import apply_rpcs, read_rpcs
from sarprep.geometry.oriented import convert_boxes_to_corners
from sarprep.raster.gdal_io import open_gdal_name
from sarprep.utils.errors import ImageError

POLAR_LATITUDE = 70  # beyond it, longitude is too nonlinear across a scene to be fitted
MAX_COASTAL_HEIGHT_M = 30  # a scene whose lowest point is further above the geoid is inland
MAX_GEOLOCATION_SIDE = 36  # nodes that are read from each side of a geolocation array
NEWTON_ITERATIONS = 5
JACOBIAN_STEP_PIXELS = 4

PixelMapping = Callable[[np.ndarray], np.ndarray]  # from (n, 2) columns and rows to (n, 2) map x and y


@dataclass(frozen=True)
class Georeference:
    """A picklable mapping from pixels to coordinates in `crs`. Pixel (0, 0) is the outer corner of the first pixel."""

    crs: str
    to_map: PixelMapping
    is_radar_geometry: bool = False  # rows are azimuth lines: the image is not map-projected
    centre: tuple[float, float] = (0, 0)  # column and row
    transform: tuple[float, ...] | None = None  # the six affine coefficients, if the mapping is affine

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        tie_points: np.ndarray | None = None,
        viewing_geometry: ViewingGeometry | None = None,
        origin: tuple[int, int] = (0, 0),
    ) -> "Georeference | None":
        """Use the first that gives a position on Earth: tie points, a geotransform, geolocation arrays, GCPs, RPCs.

        Args:
            dataset: A rasterio dataset, or None.
            tie_points: (n, 4) column, row, longitude and latitude from the product's metadata.
            viewing_geometry: If it is exact, GCPs are moved from the ellipsoid to the geoid.
            origin: The column and row of the dataset's first pixel in a mosaic.
        """
        if dataset is None:
            return None
        centre = (origin[0] + dataset.width / 2, origin[1] + dataset.height / 2)
        for create in (
            partial(_create_from_tie_points, tie_points, centre),
            partial(_create_from_transform, dataset, centre, origin),
            lambda: _create_from_tie_points(_read_geolocation_arrays(dataset), centre),
            partial(_create_from_gcps, dataset, centre, viewing_geometry),
            partial(_create_from_rpcs, dataset, centre),
        ):
            try:
                with rasterio.Env():  # sends GDAL's messages to the log
                    georeference = create()
                    if georeference and (np.abs(georeference.to_lonlat(np.array([centre]))) <= (360, 90)).all():
                        return georeference
            except pyproj.exceptions.ProjError:  # no transformation to WGS 84 exists
                continue
        return None

    def to_lonlat(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (n, 2) longitude and latitude of (n, 2) columns and rows."""
        if not len(pixels):
            return np.zeros((0, 2))
        return reproject_points(self.to_map(pixels.astype(float)), self.crs, WGS84)

    def _compute_newton_steps(self, pixels: np.ndarray, targets: np.ndarray) -> np.ndarray:
        stencil = JACOBIAN_STEP_PIXELS * np.array([[0, 0], [1, 0], [0, 1]])
        coordinates = self.to_map((pixels[:, None] + stencil).reshape(-1, 2)).reshape(-1, 3, 2)
        jacobians = (coordinates[:, 1:] - coordinates[:, :1]).transpose(0, 2, 1) / JACOBIAN_STEP_PIXELS
        return np.matvec(np.linalg.inv(jacobians), targets - coordinates[:, 0])

    def to_pixels(self, lonlat: np.ndarray) -> np.ndarray:
        """Return the (n, 2) columns and rows of (n, 2) `lonlat`: approximate far outside the image, or not finite."""
        centre, targets = np.array([self.centre], float), reproject_points(lonlat, WGS84, self.crs)
        with np.errstate(invalid="ignore"):
            if is_geographic(self.crs):
                targets[:, 0] = wrap_longitudes(targets[:, 0], self.to_map(centre)[0, 0])
            pixels = centre + self._compute_newton_steps(centre, targets)
        is_near = (np.abs(pixels - centre) < 1.5 * centre + 1000).all(axis=1)
        if self.transform is None and is_near.any():
            for _ in range(NEWTON_ITERATIONS):
                pixels[is_near] += self._compute_newton_steps(pixels[is_near], targets[is_near])
        return pixels

    def transform_outlines(self, corners: np.ndarray) -> np.ndarray:
        """Return `to_lonlat` of (n, 4, 2) corners. A box on the antimeridian stays on the side of its first corner."""
        lonlat = self.to_lonlat(corners.reshape(-1, 2)).reshape(-1, 4, 2)
        lonlat[..., 0] = wrap_longitudes(lonlat[..., 0], wrap_longitudes(lonlat[:, :1, 0]))
        return lonlat

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return `transform_outlines` of (n, 4) axis-aligned boxes, clockwise in the image from the top left."""
        return self.transform_outlines(convert_boxes_to_corners(boxes))

    def compute_pixel_size(self, height: int, width: int) -> np.ndarray:
        """Return the width and height in metres of the central pixel of an image of this size."""
        box = np.array([[width, height] * 2]) / 2 + (-4, -4, 4, 4)
        return measure_sides_m(self.transform_boxes(box))[0] / 8


def _is_terrestrial(crs: CRS | None) -> bool:
    return bool(crs and (crs.is_geographic or crs.is_projected))


def _read_prj_sidecar(image_path: str) -> CRS | None:
    """Read the CRS of a world file, which GDAL ignores for most formats."""
    paths = (Path(image_path).with_suffix(suffix) for suffix in (".prj", ".PRJ"))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return None
    try:
        return CRS.from_wkt(path.read_text("utf-8-sig", "replace"), morph_from_esri_dialect=True)
    except CRSError:
        raise ImageError(f"{path} is not a coordinate reference system in WKT. Correct or remove it.") from None


def _apply_affine(matrix: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return pixels @ matrix[:2, :2].T + matrix[:2, 2]


def _create_from_transform(dataset: Any, centre: tuple[float, float], origin: tuple[int, int]) -> Georeference | None:
    if dataset.transform.is_identity or not _is_terrestrial(crs := dataset.crs or _read_prj_sidecar(dataset.name)):
        return None
    matrix = np.reshape(dataset.transform, (3, 3))
    matrix[:2, 2] -= matrix[:2, :2] @ origin
    return Georeference(str(crs), partial(_apply_affine, matrix), False, centre, tuple(matrix[:2].ravel().tolist()))


def _read_geolocation_arrays(dataset: Any) -> np.ndarray | None:
    """Return (n, 4) tie points from the longitude and latitude arrays of a NetCDF file."""
    tags, arrays = dataset.tags(ns="GEOLOCATION"), []
    if dataset.driver != "netCDF" or not tags:
        return None
    for axis in "XY":
        if "://" in (name := tags[f"{axis}_DATASET"]):
            return None
        with open_gdal_name(name, [dataset.driver]) as array_dataset:
            rows, columns = (
                np.unique(np.linspace(0, side - 1, MAX_GEOLOCATION_SIDE).round().astype(int))
                for side in array_dataset.shape
            )
            windows = (((row, row + 1), (0, array_dataset.width)) for row in rows.tolist())
            arrays.append([array_dataset.read(int(tags[f"{axis}_BAND"]), window=each)[0, columns] for each in windows])
    x, y = (
        float(tags[f"{axis}_OFFSET"]) + float(tags[f"{axis}_STEP"]) * indices + 0.5  # CF coordinates are pixel centres
        for axis, indices in (("PIXEL", columns), ("LINE", rows))
    )
    return np.stack([*np.meshgrid(x, y), *arrays], axis=2).reshape(-1, 4)


def _create_from_tie_points(tie_points: np.ndarray | None, centre: tuple[float, float]) -> Georeference | None:
    return None if tie_points is None else _fit_georeference(np.pad(tie_points, ((0, 0), (0, 1))), WGS84, centre)


def _create_from_gcps(
    dataset: Any, centre: tuple[float, float], viewing_geometry: ViewingGeometry | None
) -> Georeference | None:
    gcps, crs = dataset.gcps
    if not gcps or not _is_terrestrial(crs):
        return None
    table = np.array([(gcp.col, gcp.row, gcp.x, gcp.y, gcp.z or 0) for gcp in gcps], float)
    if viewing_geometry and viewing_geometry.is_exact and crs.is_geographic:
        table[:, :2] += 0.5  # the annotated grid gives pixel indices, which are the centres of those pixels
        lonlat = table[:, 2:4]
        heights_m = compute_geoid_heights(lonlat) - estimate_water_height(table[:, 4])
        if not estimate_water_height(table[:, 4]) or heights_m.max() > -MAX_COASTAL_HEIGHT_M:
            lonlat[:] = apply_offsets_m(lonlat, viewing_geometry.compute_height_displacement(lonlat, heights_m))
    return _fit_georeference(table, str(crs), centre)


def _fit_georeference(table: np.ndarray, crs: str, centre: tuple[float, float]) -> Georeference | None:
    """Fit rows of column, row, x, y and height."""
    table = table[np.isfinite(table).all(axis=1)].astype(float)
    if is_geographic(crs):
        table = table[np.abs(table[:, 3]) <= 90]
    if not len(table):
        return None
    pixels, coordinates, heights = table[:, :2], table[:, 2:4], table[:, 4]
    if is_geographic(crs) and np.abs(coordinates[:, 1]).min() > POLAR_LATITUDE:
        polar_crs = "EPSG:3413" if coordinates[0, 1] > 0 else "EPSG:3031"
        coordinates, crs = reproject_points(coordinates, crs, polar_crs), polar_crs
    elif is_geographic(crs) and np.ptp(coordinates[:, 0]) > 180:  # across the antimeridian
        coordinates[:, 0] %= 360
    model = fit_control_points(pixels, coordinates, heights)
    return Georeference(crs, model, True, centre) if model else None


def _create_from_rpcs(dataset: Any, centre: tuple[float, float]) -> Georeference | None:
    rpcs = read_rpcs(dataset, dataset.name.removeprefix("/vsizip/"))
    return Georeference(WGS84, partial(apply_rpcs, rpcs), False, centre) if rpcs else None


def measure_sides_m(corners: np.ndarray) -> np.ndarray:
    """Return the (n, 2) width and height on the ellipsoid of boxes from `Georeference.transform_boxes`."""
    return np.linalg.norm(compute_offsets_m(corners[:, :1], corners[:, [1, 3]]), axis=2)


def measure_length_beam_axis(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the length and beam in metres, and the axis from 0 to 180° clockwise from true north.

    Where pixels are not square, a rectangle in pixels is a parallelogram on the ground. So these come from the second
    moments of the (n, 4, 2) `corners` in longitude and latitude, which any affine grid preserves.
    """
    offsets = compute_offsets_m(corners.mean(axis=1, keepdims=True), corners)
    variances, directions = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets / 4)
    beam, length = 2 * np.sqrt(variances.clip(0)).T
    return length, beam, np.degrees(np.arctan2(*directions[:, :, 1].T)) % 180
