"""Sentinel-1 Level-1 products in the SAFE layout, with their annotation, calibration and noise files."""

import os
import re
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep.products.base import Product, SentinelAnnotation
from sarprep.products.calibration import AzimuthNoiseBlock, Calibration, LookupTable
from sarprep.products.metadata import ProductMetadata
from sarprep.raster.archives import is_file
from sarprep.raster.base import translate_read_errors
from sarprep.raster.names import parse_path_polarisation
from sarprep.raster.xml import parse_xml

if TYPE_CHECKING:
    from sarprep.geo.orbit import Swath

SPEED_OF_LIGHT_M_S = 299_792_458
ANNOTATION_PREFIXES = ("", "calibration/calibration-", "calibration/noise-")
BURST_MEASUREMENT_NAME = re.compile(r"(?i)s1\w-[ie]w\d-slc-[^/]*\d\.tiff?$")


def _get_annotation_paths(measurement_path: str) -> list[str]:
    """Return the paths of a measurement's annotation, calibration and noise files, which need not exist."""
    directory, name = os.path.split(measurement_path)
    annotation_directory = os.path.normpath(os.path.join(directory, os.pardir, "annotation"))
    stem = os.path.splitext(name)[0]
    return [f"{annotation_directory}/{prefix}{stem}.xml" for prefix in ANNOTATION_PREFIXES]


def _read_number(element: Any, path: str) -> float:
    return float(element.findtext(path))


def _read_array(element: Any, path: str) -> np.ndarray:
    return np.array(element.findtext(path).split(), float)


def _read_lookup_table(vectors: list[Any], value_tag: str) -> LookupTable | None:
    if not vectors:
        return None
    vectors = sorted(vectors, key=lambda vector: _read_number(vector, "line"))
    return LookupTable(
        np.array([_read_number(vector, "line") for vector in vectors]),
        [_read_array(vector, "pixel") for vector in vectors],
        [_read_array(vector, value_tag) for vector in vectors],
    )


def _read_noise(path: str) -> tuple[LookupTable | None, list[AzimuthNoiseBlock]]:
    if not is_file(path):
        return None, []
    root = parse_xml(path)
    with translate_read_errors(path):
        # Products from before March 2018 have only range vectors, under other names.
        range_noise = _read_lookup_table(root.findall("*/noiseRangeVector"), "noiseRangeLut")
        range_noise = range_noise or _read_lookup_table(root.findall("*/noiseVector"), "noiseLut")
        return range_noise, [
            AzimuthNoiseBlock(
                (_read_number(vector, "firstAzimuthLine"), _read_number(vector, "lastAzimuthLine")),
                (_read_number(vector, "firstRangeSample"), _read_number(vector, "lastRangeSample")),
                _read_array(vector, "line"),
                _read_array(vector, "noiseAzimuthLut"),
            )
            for vector in root.findall("*/noiseAzimuthVector")
        ]


def _read_swaths(root: Any) -> "tuple[Swath, ...]":
    """Return each sub-swath's PRF and range of incidence angles."""
    from sarprep.geo.orbit import IW_SWATHS, Swath

    downlinks = root.findall("generalAnnotation/*/downlinkInformation")
    prfs_hz = {downlink.findtext("swath"): _read_number(downlink, "prf") for downlink in downlinks}
    merges, grid = root.findall("swathMerging/*/swathMerge"), root.findall("geolocationGrid/*/geolocationGridPoint")
    if len(prfs_hz) == 1:
        return (Swath(next(iter(prfs_hz.values())), 0, 90),)
    if not (prfs_hz and merges and grid):
        return IW_SWATHS if root.findtext("adsHeader/mode") == "IW" else ()
    columns, angles = np.array([[_read_number(point, tag) for tag in ("pixel", "incidenceAngle")] for point in grid]).T
    to_incidence_deg = np.polynomial.Polynomial.fit(columns, angles, 3)
    return tuple(
        Swath(
            prfs_hz[merge.findtext("swath")],
            float(to_incidence_deg(_read_number(merge, ".//firstRangeSample"))),
            float(to_incidence_deg(_read_number(merge, ".//lastRangeSample"))),
        )
        for merge in merges
    )


class Sentinel1Safe(Product):
    """A `.SAFE` directory or its zip, a measurement taken out of one, or the layout of the AWS archive."""

    NAME = "Sentinel-1"
    FILE_PATTERN = re.compile(r"(?i)\.SAFE/|/s1\w-\w{2,3}-(grd|slc)-[hv]{2}-[^/]*$|/measurement/[ie]w-[hv]{2}\.tiff$")
    MEASUREMENT_PATTERN = re.compile(r"(?i)(/measurement/[^/]*|/s1\w-\w{2,3}-(grd|slc)-[^/]*\.tiff?)$")
    HAS_FIXED_NAMES = IS_SENTINEL_1 = True

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        # Each polarisation also has its own image number. Wave mode numbers its vignettes, whose times differ.
        return super().get_acquisition_key(re.sub(r"(?i)-\d{3}(-cog)?\.tiff$", "", path))

    def list_metadata_files(self) -> list[str]:
        return [path for each in self.measurement_paths for path in _get_annotation_paths(each) if is_file(path)]

    def get_units(self, dataset: Any) -> str:
        return "amplitude" if dataset.dtypes[0] == "uint16" else ""

    def read_metadata(self, dataset: Any) -> ProductMetadata:
        metadata = super().read_metadata(dataset)
        return metadata._replace(has_bursts=True) if BURST_MEASUREMENT_NAME.search(self.path) else metadata

    def read_annotation(self) -> SentinelAnnotation | None:
        from sarprep.geo.orbit import SENTINEL_1_WAVELENGTH_M, ViewingGeometry

        if not is_file(path := _get_annotation_paths(self.path)[0]):
            return None
        root = parse_xml(path)
        orbit, image = root.findall("generalAnnotation/orbitList/orbit"), root.find("imageAnnotation/imageInformation")
        if len(orbit) < 2 or image is None:
            return None
        with translate_read_errors(path):
            first_line_time = datetime.fromisoformat(image.findtext("productFirstLineUtcTime")).replace(tzinfo=None)
            state_vectors = {
                (
                    (
                        datetime.fromisoformat(row.findtext("time")).replace(tzinfo=None) - first_line_time
                    ).total_seconds(),
                    *(_read_number(row, f"{vector}/{axis}") for vector in ("position", "velocity") for axis in "xyz"),
                )
                for row in orbit
            }
            frequency_hz = root.findtext("generalAnnotation/productInformation/radarFrequency")
            wavelength_m = SPEED_OF_LIGHT_M_S / float(frequency_hz) if frequency_hz else SENTINEL_1_WAVELENGTH_M
            geometry = ViewingGeometry(first_line_time, tuple(sorted(state_vectors)), _read_swaths(root), wavelength_m)
            return SentinelAnnotation(geometry, _read_number(image, "azimuthTimeInterval"))

    def read_calibration(self) -> dict[str, Calibration]:
        calibrations = {}
        for measurement_path in self.measurement_paths:
            _, path, noise_path = _get_annotation_paths(measurement_path)
            if is_file(path) and (polarisation := parse_path_polarisation(measurement_path)):
                with translate_read_errors(path):
                    table = _read_lookup_table(parse_xml(path).findall("*/calibrationVector"), "sigmaNought")
                if table:
                    calibrations[polarisation] = Calibration(table, *_read_noise(noise_path))
        return calibrations
