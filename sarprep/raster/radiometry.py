"""Conversion of radar measurements to power and to grey levels."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from sarprep.raster.names import POLARISATIONS
from sarprep.utils.errors import UserError, require_choice

UNITS = ("amplitude", "power", "db")
MAX_LEVEL_DIFFERENCE_DB = 30  # sea and land differ by less; digital numbers and sigma0 by more
MAX_FILL_VALUE = -99  # a value this low is an untagged fill such as -9999, in any units


class GreyRule(BaseModel, frozen=True):
    """grey = 255 · sqrt(P / (P + knee · reference)), for power P. Grey 0 is no-data."""

    knee: float = 64.0
    reference_db: float | None = None  # the training files' median power
    units: str | None = None  # the value of --units for the training files
    dtype: str | None = None  # of the files that `units` applied to
    band: int | str | None = None  # a band number from 1, or a polarisation

    def get_reference_power(self, level_db: float) -> float:
        """Return the power of `reference_db`, or of the image's `level_db` if the two differ in calibration."""
        if self.reference_db is not None and abs(self.reference_db - level_db) < MAX_LEVEL_DIFFERENCE_DB:
            return 10 ** (self.reference_db / 10)
        return 10 ** (level_db / 10)


def apply_band_and_units(rule: GreyRule, band: int | str | None, units: str | None) -> tuple[GreyRule, str | None]:
    """Validate `--band` and `--units`.

    Args:
        rule: The rule whose band applies if `band` is None.
        band: A band number from 1, as an integer or as text, or a polarisation in any letter case.
        units: "amplitude", "power" or "db", in any letter case.

    Returns:
        `rule` with that band, and `units` in lower case.
    """
    if units:
        units = units.lower()
        require_choice("units", units, UNITS)
    if band is not None:
        name = str(band).strip().upper()
        if name not in POLARISATIONS and not (name.isdecimal() and int(name) >= 1):
            raise UserError(f"--band takes a number from 1 or one of {', '.join(POLARISATIONS)}, not {band!r}.")
        rule = rule.model_copy(update={"band": name if name in POLARISATIONS else int(name)})
    return rule, units or None


def fit_reference_db(levels_db: Sequence[float]) -> float:
    """Return the median of `levels_db` in whole decibels, so that one more image seldom changes every other."""
    return float(round(float(np.median(levels_db))))


def compute_power(values: np.ndarray, units: str, zero_is_nodata: bool = True) -> np.ndarray:
    """Return float32 power, with 0 for no-data: NaN, infinities, fill values and, if `zero_is_nodata`, zeros."""
    if values.dtype == np.uint16 and units == "power":
        return values.astype(np.float32)
    if values.dtype == np.uint16 and units == "amplitude" and values.size:
        import cv2  # twice as fast as NumPy; not at module level, where `--help` would load it

        rows = values.reshape(-1, values.shape[-1])
        return cv2.multiply(rows, rows, dtype=cv2.CV_32F).reshape(values.shape)
    values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float32, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        if units == "db":
            power = np.exp(values * np.float32(math.log(10) / 10))
        else:
            power = np.maximum(values, np.float32(1e-15)) ** (2 if units == "amplitude" else 1)
    is_valid = (values > MAX_FILL_VALUE) & np.isfinite(power)
    if zero_is_nodata:
        is_valid &= values != 0
    return np.where(is_valid, power, np.float32(0))


def average_bands(power: np.ndarray) -> np.ndarray:
    """Return the (H, W) mean of (C, H, W) `power` over the bands that have data."""
    if len(power) == 1:
        return power[0]
    return power.sum(axis=0) / np.maximum((power > 0).sum(axis=0, dtype=np.float32), 1)


def compute_median_db(power: np.ndarray) -> float | None:
    """Return the median of the valid `power` in decibels, or None if there is none."""
    valid_power = power[power > 0]
    return 10 * math.log10(np.median(valid_power)) if valid_power.size else None


def compute_grey(power: np.ndarray, rule: GreyRule, level_db: float) -> np.ndarray:
    """Return the uint8 grey levels of `power`, for an image whose median is `level_db`."""
    curve = np.sqrt(power / (power + np.float32(rule.knee * rule.get_reference_power(level_db))))
    return np.maximum(np.rint(255 * curve).astype(np.uint8), power > 0)  # only no-data is 0


def invert_grey(grey: np.ndarray, rule: GreyRule) -> np.ndarray:
    """Return the float32 power, over the reference, that `compute_grey` maps to `grey`; for 255, the lowest such."""
    fractions = np.square(np.minimum(grey, np.float32(254.5)) / 255)
    return np.float32(rule.knee) * fractions / (1 - fractions)


def compute_luma(rgb: np.ndarray) -> np.ndarray:
    """Return the luma of (3, H, W) uint8 red, green and blue, with JPEG's weights."""
    red, green, blue = rgb.astype(np.uint32)
    return ((19595 * red + 38470 * green + 7471 * blue + 32768) >> 16).astype(np.uint8)
