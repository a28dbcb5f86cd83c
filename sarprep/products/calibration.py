"""Calibration and thermal noise tables, interpolated on a grid of the caller's choice."""

from typing import NamedTuple

import numpy as np


class LookupTable(NamedTuple):
    """Vectors along range, each with its own columns, at increasing rows."""

    rows: np.ndarray
    columns: list[np.ndarray]
    values: list[np.ndarray]

    def interpolate_grid(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the (len(rows), len(columns)) float32 bilinear interpolation, constant beyond the table."""
        vectors = np.array(
            [np.interp(columns, *vector) for vector in zip(self.columns, self.values, strict=True)], "f4"
        )
        positions = np.interp(rows, self.rows, np.arange(len(self.rows)))
        lower = positions.astype(int)
        upper, weights = np.minimum(lower + 1, len(self.rows) - 1), (positions - lower).astype("f4")[:, None]
        return vectors[lower] * (1 - weights) + vectors[upper] * weights


class AzimuthNoiseBlock(NamedTuple):
    """The factor of the range noise in one block of a sub-swath. Both ranges are inclusive."""

    row_range: tuple[float, float]
    column_range: tuple[float, float]
    rows: np.ndarray
    factors: np.ndarray


class Calibration(NamedTuple):
    """The tables of one polarisation. Rows and columns are pixel indices in the file."""

    sigma0_amplitudes: LookupTable  # sigma0 = (digital number / amplitude)²
    range_noise: LookupTable | None
    azimuth_noise: list[AzimuthNoiseBlock]

    def interpolate_gain(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the (len(rows), len(columns)) factors from `Raster.read_power` to sigma0."""
        return self.sigma0_amplitudes.interpolate_grid(rows, columns) ** -2

    def interpolate_noise(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """Return the thermal noise power in the units of `Raster.read_power`, or None if there is no table."""
        if self.range_noise is None:
            return None
        noise = self.range_noise.interpolate_grid(rows, columns)
        for block in self.azimuth_noise:
            in_rows, in_columns = (
                (indices >= first) & (indices < last + 1)
                for indices, (first, last) in ((rows, block.row_range), (columns, block.column_range))
            )
            noise[np.ix_(in_rows, in_columns)] *= np.interp(rows[in_rows], block.rows, block.factors)[:, None]
        return noise
