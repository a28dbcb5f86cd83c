"""Measurements, very large images and all formats other than 8-bit JPEG, PNG and BMP, read through GDAL."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from rasterio.enums import ColorInterp

from sarprep.geometry.windows import Window
from sarprep.raster.bands import resolve_band_option, select_backscatter_bands
from sarprep.raster.base import Raster, validate_size
from sarprep.raster.gdal_bands import GdalBand
from sarprep.raster.gdal_io import RGBA
from sarprep.raster.names import get_polarisation_rank, parse_polarisation
from sarprep.raster.radiometry import GreyRule, compute_luma, compute_median_db
from sarprep.raster.units import parse_units, resolve_units
from sarprep.utils.errors import ImageError

SAMPLE_SIDE = 512
MIN_BORDER_ZERO_FRACTION = 0.25


def get_mosaic_shape(bands: Sequence[GdalBand]) -> tuple[int, int]:
    """Return the height and width of the raster that `bands` form."""
    return max(band.shape[0] for band in bands), max(band.shape[1] for band in bands)


class GdalRaster(Raster):
    """The backscatter among `bands`.

    Args:
        path: The first file, or a name for an array.
        bands: All bands, in the order in which `--band` numbers them.
        rule: The grey rule, and the band to read.
        units: The value of `--units`.
        sample_window: The part from which bands, units and `level_db` are determined; by default the whole raster.
    """

    def __init__(
        self,
        path: str,
        bands: Sequence[GdalBand],
        rule: GreyRule,
        units: str | None = None,
        sample_window: Window | None = None,
    ) -> None:
        self._bands, self.rule = list(bands), rule
        self.height, self.width = get_mosaic_shape(bands)
        validate_size(path, self.height, self.width)
        self._sample_window = sample_window or Window(0, 0, self.height, self.width)
        self._band_samples: dict[int, np.ndarray] = {}
        self._select_backscatter(path)
        if self.dtype != "uint8":
            self._resolve_units(path, units)
        self._is_direct = self.dtype != "complex_int16" and all(
            len(group) == 1 and band.is_plain and (band.dtype, band.shape) == (self.dtype, (self.height, self.width))
            for group in self._groups
            for band in [self._bands[group[0]]]
        )

    def _select_backscatter(self, path: str) -> None:
        bands, band_option = self._bands, self.rule.band
        names = [band.name for band in bands]
        is_rgb = bands[0].dtype == "uint8" and tuple(band.colour for band in bands[:3]) == RGBA[:3]
        indices, self._kind = select_backscatter_bands(path, names, band_option, is_rgb, self._sample_band)
        self.is_band_applied = bool(band_option and resolve_band_option(path, band_option, names) is not None)
        self.dtype = bands[indices[0]].dtype
        if len(bands) > 1 or bands[0].is_inverted:  # caches store this text
            self.conversion_key = f"Bands(positions={indices}, kind={self._kind!r}) {bands[0].is_inverted}"

        # Each output band comes from one stored band, from I and Q, or from red, green and blue.
        group_size = {"complex": 2, "colour": 3}.get(self._kind, 1)
        groups = [indices[start : start + group_size] for start in range(0, len(indices), group_size)]
        polarisations = [parse_polarisation(names[group[0]]) for group in groups]
        if len(groups) == 1 and len(bands) == group_size:  # the file has one measurement, which its name may describe
            polarisations = [polarisations[0] or parse_polarisation(os.path.basename(path))]
        output_names = []
        for polarisation, (index, *_) in zip(polarisations, groups, strict=True):
            if polarisation and polarisations.count(polarisation) == 1:
                output_names.append(polarisation)
            else:
                output_names.append(
                    names[index] if names.count(names[index]) == 1 and names[index] else f"band {index + 1}"
                )
        order = sorted(range(len(groups)), key=lambda index: get_polarisation_rank(polarisations[index]))
        self._groups = [groups[index] for index in order]
        self.band_names = tuple(output_names[index] for index in order)

    def _has_full_scale_mask(self) -> bool:
        if self.dtype != "uint16" or len(self._bands) != 2 or self._bands[1].name:
            return False
        return set(np.unique(self._sample_band(1)).tolist()) - {0} == {65535}

    def _resolve_units(self, path: str, option: str | None) -> None:
        first_band = self._bands[self._groups[0][0]]
        description = "power" if self._kind == "covariance" else f"{first_band.units_description} {first_band.name}"
        if self.dtype == "uint16" and not first_band.is_scaled and parse_units(description) == "amplitude":
            self.units = "amplitude"  # sampling a zipped product would cost as much as reading all its pixels
            return
        default = self.rule.units if self.rule.dtype == self.dtype else None
        if not (option or default or parse_units(description)) and self._has_full_scale_mask():
            raise ImageError(
                f"{path} has a mask band of 65535, as Sentinel Hub's rescaled layers do, so its units are unknown. "
                "Keep the name that it was downloaded with, or pass --units power for a raw layer."
            )
        self.units, scale = resolve_units(path, self._sample_values(), description, option, default)
        if self.units == "db":
            if scale != 1 or not (first_band.is_scaled or self.dtype.startswith("float")):
                self._bands = [
                    replace(band, scale=band.scale * scale, offset=band.offset * scale, needs_nan=True)
                    for band in self._bands
                ]
                self._band_samples.clear()
            sample = self._sample_band(self._groups[0][0])
            # Products fill their borders with untagged zeros, but 0 dB is also a valid, bright measurement.
            edges = (sample[0], sample[-1], sample[:, 0], sample[:, -1])
            self.zero_is_nodata = any((edge == 0).mean() > MIN_BORDER_ZERO_FRACTION for edge in edges)

    def _sample_band(self, index: int) -> np.ndarray:
        if index not in self._band_samples:
            self._band_samples[index] = self._read_sample(self._bands[index])
        return self._band_samples[index]

    def _read_sample(self, band: GdalBand) -> np.ndarray:
        """Read whole rows at full resolution: a decimated read would use averaged overviews where they exist."""
        top, left, height, width = self._sample_window
        step = math.ceil(math.sqrt(height * width) / SAMPLE_SIDE)
        if step < 8:
            row_step, column_step = (max(min(step, side // 8), 1) for side in (height, width))
            return np.ascontiguousarray(band.read_values(self._sample_window)[::row_step, ::column_step])
        row_step = max(4 * step, height // SAMPLE_SIDE)
        rows = range(top + row_step // 2, top + height, row_step) or [top]
        values = np.concatenate([band.read_values(Window(row, left, 1, width)) for row in rows])
        return values[:, :: max(min(step // 4, width // 8), 1)]

    def _combine_group(self, stored_values: list[np.ndarray]) -> np.ndarray:
        if self._kind == "complex":
            return stored_values[0] + np.complex64(1j) * stored_values[1]
        if self._kind == "colour":
            return compute_luma(np.stack(stored_values))
        return stored_values[0] if self._palette is None else self._palette.take(stored_values[0])

    def _sample_values(self) -> np.ndarray:
        return np.stack([self._combine_group(list(map(self._sample_band, group))) for group in self._groups])

    @cached_property
    def _palette(self) -> np.ndarray | None:
        band = self._bands[self._groups[0][0]]
        if band.colour != ColorInterp.palette or band.dtype != "uint8":
            return None
        colours = band.tiles[0].dataset.colormap(band.tiles[0].number)
        return compute_luma(np.array([colours.get(value, (0, 0, 0))[:3] for value in range(256)], np.uint8).T)

    def read_values(self, window: Window) -> np.ndarray:
        window = window.intersect(Window(0, 0, self.height, self.width)) or window
        first_bands = [self._bands[group[0]] for group in self._groups]
        if self._is_direct:  # stacking would copy every pixel again
            values = np.empty((len(first_bands), *window.shape), self.dtype)
            for band, out in zip(first_bands, values, strict=True):
                band.read_into(window, out)
            return values
        bands = [self._combine_group([self._bands[i].read_values(window) for i in group]) for group in self._groups]
        return bands[0][None] if len(bands) == 1 else np.stack(bands)

    def _select_band_indices(self, indices: list[int]) -> "GdalRaster":
        view = copy.copy(self)
        view._groups = [self._groups[index] for index in indices]
        view.band_names = tuple(self.band_names[index] for index in indices)
        vars(view).pop("level_db", None)
        return view

    def sample_mean_power(self) -> np.ndarray:
        return self.convert_to_mean_power(self._sample_values())

    @cached_property
    def level_db(self) -> float | None:
        return compute_median_db(self.sample_mean_power()) if self.units else None
