"""The bands of GDAL datasets, so that several files, pages or variables can form one raster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags

from sarprep.geometry.windows import Window
from sarprep.raster.base import MAX_GRID_ERROR_PIXELS, translate_read_errors
from sarprep.raster.gdal_io import list_subdatasets, open_gdal_name
from sarprep.utils.errors import ImageError

UNIT_TAG_WORDS = ("unit", "expression_convention")  # the second is OPERA's
MAX_PAGES = 256


class BandTile(NamedTuple):
    """One band of one dataset, and the window of the raster that it fills."""

    path: str
    dataset: Any
    number: int  # from 1, as in GDAL
    window: Window
    has_mask: bool


@dataclass(frozen=True)
class GdalBand:
    """A band and its metadata. A product type replaces the fields that its files leave out."""

    tiles: tuple[BandTile, ...]  # several in a mosaic
    name: str
    dtype: str
    units_description: str
    scale: float
    offset: float
    colour: ColorInterp
    is_inverted: bool  # the TIFF's photometric interpretation is MINISWHITE
    nodata: float | None = None  # in addition to the dataset's own
    mask: "GdalBand | None" = None  # a band that is zero where this one has no data
    needs_nan: bool = False  # 0 is a valid value, so integers are read as floats

    @cached_property
    def shape(self) -> tuple[int, int]:
        windows = np.array([tile.window for tile in self.tiles])
        height, width = (windows[:, :2] + windows[:, 2:]).max(axis=0).tolist()
        return height, width

    @property
    def is_scaled(self) -> bool:
        return self.dtype != "uint8" and (self.scale, self.offset) != (1, 0)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the values are exactly those that one dataset stores, so that `read_into` applies."""
        is_converted = self.is_scaled or self.needs_nan or self.is_inverted or self.colour == ColorInterp.palette
        has_nodata = self.tiles[0].has_mask or self.nodata is not None or self.mask is not None
        return len(self.tiles) == 1 and self.tiles[0].window[:2] == (0, 0) and not (is_converted or has_nodata)

    def read_into(self, window: Window, out: np.ndarray) -> None:
        tile, (top, left, height, width) = self.tiles[0], window
        with translate_read_errors(tile.path):
            tile.dataset.read(tile.number, out, ((top, top + height), (left, left + width)))

    def _read_stored_values(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (H, W) values, and where the datasets have no data if that can be anywhere."""
        values = is_nodata = None
        for tile in self.tiles:
            if (overlap := window.intersect(tile.window)) is None:
                continue
            ranges = tuple((axis.start, axis.stop) for axis in overlap.get_slices(tile.window))
            with translate_read_errors(tile.path):
                tile_values = tile.dataset.read(tile.number, window=ranges)
                tile_nodata = tile.dataset.read_masks(tile.number, window=ranges) == 0 if tile.has_mask else None
            if overlap == window and values is None:
                return tile_values, tile_nodata
            if values is None or is_nodata is None:
                values, is_nodata = np.zeros(window.shape, tile_values.dtype), np.ones(window.shape, bool)
            values[overlap.get_slices(window)] = tile_values
            is_nodata[overlap.get_slices(window)] = False if tile_nodata is None else tile_nodata
        if values is None:
            return np.zeros(window.shape, self.dtype.replace("complex_int16", "complex64")), np.ones(window.shape, bool)
        return values, is_nodata

    def read_values(self, window: Window) -> np.ndarray:
        """Return the (H, W) scaled values, with NaN for no-data, or 0 if their type has no NaN."""
        values, is_nodata = self._read_stored_values(window)
        nodata_masks = [] if is_nodata is None else [is_nodata]
        if self.nodata is not None:
            nodata_masks.append(values == self.nodata)
        if self.mask:
            nodata_masks.append(self.mask.read_values(window) == 0)
        if self.is_inverted and values.dtype.kind == "u" and self.colour != ColorInterp.palette:
            values = ~values
        if self.is_scaled or self.needs_nan:
            values = values * np.float32(self.scale) + np.float32(self.offset)
        for nodata_mask in nodata_masks:
            values[nodata_mask] = np.nan if values.dtype.kind == "f" else 0
        return values


def list_bands(dataset: Any, path: str) -> list[GdalBand]:
    """Return the bands of `dataset`, which reads the file at `path`."""
    window, dataset_tags = Window(0, 0, dataset.height, dataset.width), dataset.tags()
    is_inverted = dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
    colours, mask_flags, bands = dataset.colorinterp, dataset.mask_flag_enums, []
    for index in range(dataset.count):
        tags = dataset_tags | dataset.tags(index + 1)
        unit_tags = [value for key, value in tags.items() if any(word in key.lower() for word in UNIT_TAG_WORDS)]
        name = dataset.descriptions[index] or tags.get("NETCDF_VARNAME", "")
        band = GdalBand(
            tiles=(BandTile(path, dataset, index + 1, window, MaskFlags.all_valid not in mask_flags[index]),),
            name="alpha" if colours[index] == ColorInterp.alpha else name,
            dtype=dataset.dtypes[index],
            units_description=" ".join([*unit_tags, dataset.units[index] or ""]),
            scale=dataset.scales[index],
            offset=dataset.offsets[index],
            colour=colours[index],
            is_inverted=is_inverted,
        )
        bands.append(band)
    return bands


def open_tiff_pages(dataset: Any, path: str) -> list[Any]:
    """Open the later pages of a TIFF that have the size of its first page. The caller closes them."""
    names = list_subdatasets(dataset)[1:] if dataset.driver == "GTiff" else []
    if len(names) >= MAX_PAGES:
        raise ImageError(f"{path} has {len(names) + 1:,} pages, and the limit is {MAX_PAGES}. Extract one of them.")
    pages = [open_gdal_name(name, ["GTiff"]) for name in names]
    for page in pages:
        if page.shape != dataset.shape:
            page.close()
    return [page for page in pages if not page.closed]


def _compute_tile_origin(tile: BandTile, reference: BandTile) -> tuple[int, int]:
    """Return the row and column of the first pixel of `tile` in the pixel grid of `reference`."""
    dataset, reference_dataset = tile.dataset, reference.dataset
    if dataset.transform == reference_dataset.transform:
        is_aligned = not dataset.transform.is_identity or dataset.shape == reference_dataset.shape
        origin = np.zeros(2)
    else:
        matrices = [np.reshape(each.transform, (3, 3)) for each in (reference_dataset, dataset)]
        corners = np.array([[0, dataset.width, 0], [0, 0, dataset.height], [1, 1, 1]])
        with translate_read_errors(reference.path):
            offsets = (np.linalg.solve(*matrices) @ corners - corners)[:2].T
        origin = offsets[0].round()
        is_aligned = np.abs(offsets - origin).max() < MAX_GRID_ERROR_PIXELS
    if not is_aligned or dataset.crs != reference_dataset.crs:
        raise ImageError(
            f"{reference.path} and {tile.path} belong to one acquisition by their names, but have different pixel "
            "grids. Pass only one of them, or select a polarisation with --band."
        )
    return int(origin[1]), int(origin[0])


def mosaic_bands(bands: Sequence[GdalBand], keys: Sequence[object]) -> list[GdalBand]:
    """Place single-tile `bands` on one pixel grid by their geotransforms, and merge those with equal `keys`."""
    origins = np.array([_compute_tile_origin(band.tiles[0], bands[0].tiles[0]) for band in bands])
    merged_bands: dict[object, GdalBand] = {}
    for band, key, (top, left) in zip(bands, keys, (origins - origins.min(axis=0)).tolist(), strict=True):
        window = Window(top, left, *band.shape)
        mask = band.mask and replace(band.mask, tiles=(band.mask.tiles[0]._replace(window=window),))
        previous_tiles = merged_bands[key].tiles if key in merged_bands else ()
        merged_bands[key] = replace(band, tiles=(*previous_tiles, band.tiles[0]._replace(window=window)), mask=mask)
    return list(merged_bands.values())
