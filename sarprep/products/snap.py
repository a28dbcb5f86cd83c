"""SNAP's BEAM-DIMAP: NAME.dim describes the ENVI images in NAME.data. GDAL reads the images, but not the header."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any

import numpy as np

from sarprep.products.base import Product, ProductContents
from sarprep.products.dimap_header import apply_band_info, apply_dimap_header
from sarprep.raster.archives import is_file
from sarprep.raster.base import translate_read_errors
from sarprep.raster.names import split_words
from sarprep.raster.xml import parse_xml

BACKSCATTER_WORDS = {"sigma", "gamma", "beta", "amplitude", "intensity"}
TIE_POINT_GRIDS = ("longitude", "latitude")


class BeamDimap(Product):
    NAME = "BEAM-DIMAP"
    FILE_PATTERN = re.compile(r"\.data/(tie_point_grids/)?[^/]*$")
    MEASUREMENT_PATTERN = re.compile(r"\.data/[^/]*\.img$")
    HAS_FIXED_NAMES = True

    @classmethod
    def matches_path(cls, path: str) -> bool:
        match = cls.FILE_PATTERN.search(path)
        return match is not None and is_file(f"{path[: match.start()]}.dim")

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        return os.path.dirname(path)

    @classmethod
    def select_files(cls, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if split_words(os.path.basename(path)) & BACKSCATTER_WORDS] or list(paths)

    @property
    def _data_directory(self) -> str:
        return os.path.dirname(self.path) or os.getcwd()

    @property
    def _header_path(self) -> str:
        return f"{self._data_directory.removesuffix('.data')}.dim"

    @property
    def _tie_point_paths(self) -> list[str]:
        return [f"{self._data_directory}/tie_point_grids/{name}.img" for name in TIE_POINT_GRIDS]

    def list_metadata_files(self) -> list[str]:
        return list(filter(is_file, (self._header_path, *self._tie_point_paths)))

    def _read_tie_points(self, header: Any) -> np.ndarray | None:
        """Return the tie points of a product that is still in radar geometry."""
        from sarprep.raster.gdal_io import open_local_dataset

        grids = {grid.findtext("TIE_POINT_GRID_NAME"): grid for grid in header.iter("Tie_Point_Grid_Info")}
        if not grids.keys() >= set(TIE_POINT_GRIDS):
            return None
        coordinates = []
        for path in self._tie_point_paths:
            with open_local_dataset(path) as dataset:
                coordinates.append(dataset.read(1))
        left, top, column_step, row_step = (
            float(grids["latitude"].findtext(tag)) for tag in ("OFFSET_X", "OFFSET_Y", "STEP_X", "STEP_Y")
        )
        rows, columns = np.indices(coordinates[0].shape)
        return np.stack([left + column_step * columns, top + row_step * rows, *coordinates], axis=2).reshape(-1, 4)

    def open_contents(self, stack: ExitStack) -> ProductContents:
        header = parse_xml(self._header_path)
        with translate_read_errors(self._header_path):
            band_infos = {info.findtext("BAND_NAME"): info for info in header.iter("Spectral_Band_Info")}
            bands = []
            for path in self.measurement_paths:
                name = PurePath(path).stem
                bands.append(apply_band_info(self.open_file_bands(path, stack)[0], name, band_infos.get(name)))
            dataset = bands[0].tiles[0].dataset
            metadata = apply_dimap_header(self.read_metadata(dataset), header)
            # The sub-swaths of an SLC differ in size.
            bands = [band for band in bands if band.shape == bands[0].shape]
            tie_points = self._read_tie_points(header) if dataset.transform.is_identity else None
            return ProductContents(bands, dataset, metadata._replace(tie_points=tie_points))
