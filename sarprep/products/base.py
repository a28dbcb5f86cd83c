"""The base class of product types, which also reads any image that belongs to no particular type."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from sarprep.products.dimap_header import (
    EmbeddedHeader,
    apply_dimap_header,
    apply_embedded_band_infos,
    read_embedded_header,
)
from sarprep.products.metadata import ProductMetadata, parse_common_metadata, parse_utc_time
from sarprep.raster.base import PICTURE_SUFFIXES, translate_read_errors
from sarprep.raster.names import parse_path_polarisation, parse_polarisation, replace_path_polarisation
from sarprep.raster.sidecars import list_dependencies
from sarprep.utils.errors import ImageError

if TYPE_CHECKING:  # these import rasterio and pyproj, which a JPEG does not need
    from sarprep.geo.orbit import ViewingGeometry
    from sarprep.products.calibration import Calibration
    from sarprep.raster.gdal_bands import GdalBand


class ProductContents(NamedTuple):
    bands: "list[GdalBand]"
    dataset: Any  # the rasterio dataset that has the georeference
    metadata: ProductMetadata


class SentinelAnnotation(NamedTuple):
    viewing_geometry: "ViewingGeometry"  # its reference time is that of the first line
    line_interval_s: float


@dataclass(frozen=True)
class Product:
    """The files of one acquisition. An instance holds only paths, so it is picklable; `open_product` reads it.

    A subclass declares its files by patterns, and overrides the methods for what it states differently.
    """

    NAME: ClassVar[str] = "image"
    FILE_PATTERN: ClassVar[re.Pattern[str]] = re.compile("")  # the absolute paths of the type's images
    MEASUREMENT_PATTERN: ClassVar[re.Pattern[str]] = re.compile("")  # those that are not previews, masks or angles
    HAS_FIXED_NAMES: ClassVar[bool] = False  # otherwise words in a name, such as "mask", identify ancillary files
    TIME_PATTERN: ClassVar[re.Pattern[str] | None] = None  # groups: the date in a path, and its time of day if any
    IS_SENTINEL_1: ClassVar[bool] = False

    measurement_paths: tuple[str, ...]  # the co-polarised file first; a path may lead into a zip archive

    @property
    def path(self) -> str:
        """Identifies the acquisition. `discovery.find_product` is its inverse."""
        return self.measurement_paths[0]

    def __fspath__(self) -> str:
        return self.path

    @classmethod
    def matches_path(cls, path: str) -> bool:
        return bool(cls.FILE_PATTERN.search(path))

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        """Return text that is equal for the absolute paths of one acquisition's measurements."""
        return replace_path_polarisation(path, "")

    @classmethod
    def select_files(cls, paths: Sequence[str]) -> list[str]:
        """Return those of an acquisition's measurements, sorted by polarisation, that are read together."""
        return list(paths[:1] if paths[0].lower().endswith(PICTURE_SUFFIXES) else paths)

    def split_acquisitions(self) -> "list[Product]":
        """Return a product for each acquisition, where one file holds several."""
        return [self]

    def list_metadata_files(self) -> list[str]:
        """Return the existing headers and annotation files that this type reads."""
        return []

    def list_files(self) -> list[str]:
        """Return every file on disk that the pixels, the georeference or the metadata depend on."""
        paths = (*self.measurement_paths, *self.list_metadata_files())
        return list(dict.fromkeys(dependency for path in paths for dependency in list_dependencies(path)))

    def get_units(self, dataset: Any) -> str:
        """Return the units that this type defines for a measurement file, or "" if it defines none."""
        is_grd = re.match("Sentinel-1.* GRD", dataset.tags().get("TIFFTAG_IMAGEDESCRIPTION", ""))
        return "amplitude" if is_grd and dataset.dtypes[0] == "uint16" else ""

    def _read_snap_header(self, path: str, dataset: Any) -> EmbeddedHeader | None:
        """Return the header of a GeoTIFF that SNAP wrote under a name of the user's choice, or None."""
        is_tiff = dataset and dataset.driver in ("GTiff", "SNAP_TIFF") and dataset.dtypes[0] != "uint8"
        return read_embedded_header(path) if is_tiff and not self.HAS_FIXED_NAMES else None

    def open_file_bands(self, path: str, stack: ExitStack) -> "list[GdalBand]":
        """Return the bands of one measurement file. The pages of a TIFF count as bands."""
        from sarprep.raster.gdal_bands import list_bands, open_tiff_pages
        from sarprep.raster.gdal_io import open_local_dataset

        dataset = stack.enter_context(open_local_dataset(path))
        if not dataset.count:
            raise ImageError(f"{path} contains several rasters. Extract one with gdal_translate.")
        pages, units = [dataset, *map(stack.enter_context, open_tiff_pages(dataset, path))], self.get_units(dataset)
        bands = [band for page in pages for band in list_bands(page, path)]
        if not any(band.name for band in bands) and (header := self._read_snap_header(path, dataset)):
            bands = apply_embedded_band_infos(bands, header.root)
        return [replace(band, units_description=f"{band.units_description} {units}") for band in bands]

    def open_bands(self, stack: ExitStack) -> "list[GdalBand]":
        """Return the bands of all measurement files, on one pixel grid."""
        from sarprep.raster.gdal_bands import mosaic_bands

        if len(self.measurement_paths) == 1:
            return self.open_file_bands(self.measurement_paths[0], stack)
        bands, keys = [], []
        for path in self.measurement_paths:
            polarisation = parse_path_polarisation(path)
            file_bands = _name_bands(self.open_file_bands(path, stack), polarisation)
            bands += file_bands
            keys += [(polarisation, index) for index in range(len(file_bands))]
        return mosaic_bands(bands, keys)

    def read_metadata(self, dataset: Any) -> ProductMetadata:
        """Return the metadata. `dataset` is None for a JPEG, PNG or BMP file without a georeference."""
        path = os.path.abspath(self.path)
        metadata = parse_common_metadata(path, dataset.tags() if dataset else {})
        if self.TIME_PATTERN and (match := self.TIME_PATTERN.search(path)):
            has_time_of_day = len(match.groups()) > 1
            if (has_time_of_day or not metadata.start_time) and (time := parse_utc_time("T".join(match.groups()))):
                metadata = metadata._replace(start_time=time, has_time_of_day=has_time_of_day)
        if header := self._read_snap_header(self.path, dataset):
            metadata = apply_dimap_header(metadata, header.root)._replace(tie_points=header.tie_points)
        return metadata._replace(is_sentinel_1=metadata.is_sentinel_1 or self.IS_SENTINEL_1)

    def open_contents(self, stack: ExitStack) -> ProductContents:
        """Open the files, which `stack` closes."""
        with translate_read_errors(self.path):
            bands = self.open_bands(stack)
            dataset = bands[0].tiles[0].dataset
            return ProductContents(bands, dataset, self.read_metadata(dataset))

    def read_annotation(self) -> SentinelAnnotation | None:
        """Return the orbit and the line timing, if the product has them."""
        return None

    def read_calibration(self) -> "dict[str, Calibration]":
        """Return the calibration of each polarisation that has a table."""
        return {}


@dataclass(frozen=True)
class UnreadableProduct(Product):
    """An input that failed during discovery. Opening it raises the error, so that it costs only itself."""

    error_message: str

    def open_contents(self, stack: ExitStack) -> ProductContents:
        raise ImageError(self.error_message)


def _name_bands(bands: "list[GdalBand]", polarisation: str | None) -> "list[GdalBand]":
    """Name the measurement in one of several files after the file's `polarisation`, unless a band states its own."""
    if polarisation is None or any(parse_polarisation(band.name) for band in bands):
        return bands
    if len(bands) == 2 and (bands[0].dtype.startswith("int") or bands[1].name.lower() == "q"):
        return [replace(band, name=f"{part}_{polarisation}") for band, part in zip(bands, "iq", strict=True)]
    units_description = f"{bands[0].units_description} {bands[0].name}"
    return [replace(bands[0], name=polarisation, units_description=units_description)]
