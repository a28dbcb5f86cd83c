"""Determining whether measurements are amplitude, power or decibels."""

import math
from typing import NamedTuple

import numpy as np

from sarprep.raster.names import split_words
from sarprep.raster.radiometry import MAX_FILL_VALUE
from sarprep.utils.errors import ImageError

MAX_DB = 150  # above any product's values
MIN_POWER = -1  # thermal noise removal leaves slightly negative powers, but none this low
# The median of a calibrated image lies between this and a tenth of it, so the median determines a decimal scale.
MIN_MEDIAN_DB = -45
MAX_VALUE_COUNT = 4096  # about this many values are enough for the percentiles
CALIBRATED_POWER_WORDS = {"sigma", "gamma", "beta"}


class Units(NamedTuple):
    name: str  # "amplitude", "power" or "db"
    scale: float = 1  # converts stored values to these units, for decibels that were multiplied by 10, 100 or 1,000


def parse_units(description: str) -> str | None:
    """Return the units that a band's name and metadata state, if any."""
    words = split_words(description.replace("dB", "_db_"))
    if words & {"db", "decibel", "decibels"}:
        return "db"
    if words & {"intensity", "power"}:
        return "power"
    return "amplitude" if words & {"amplitude", "magnitude"} else None


def _get_valid_values(sample: np.ndarray) -> np.ndarray:
    values = sample[np.isfinite(sample) & (sample != 0)]
    values = values[:: len(values) // MAX_VALUE_COUNT | 1]  # an odd step does not follow the columns
    return values[values > values.min()] if values.size and values.min() <= MAX_FILL_VALUE else values


def _get_decibel_scale(values: np.ndarray) -> float:
    median = float(np.median(values)) if values.size else 0
    return 10.0 ** -math.ceil(math.log10(median / MIN_MEDIAN_DB)) if median < 1.5 * MIN_MEDIAN_DB else 1


def _is_plausible(units: Units, values: np.ndarray) -> bool:
    if not values.size:
        return True
    low, median, high = np.percentile(values, [5, 50, 99.9]) * units.scale
    if units.name != "db":
        return bool(median > MIN_POWER)
    # Calibrated linear values lie mostly between 0 and 1, whereas speckle spans several decibels.
    return bool(median > MAX_FILL_VALUE and high < MAX_DB and (low < MIN_POWER or median > 1))


def _describe_range(name: str, values: np.ndarray) -> str:
    return f"{name} has values from {values.min():g} to {values.max():g}"


def _infer_units(name: str, values: np.ndarray, description: str, option: str | None, default: str | None) -> Units:
    decibels, stated_units = Units("db", _get_decibel_scale(values)), parse_units(description)
    if stated_units == "db":
        if values.size and np.median(values) > MAX_DB:
            raise ImageError(
                f"{_describe_range(name, values)}, but its metadata states decibels. Export it as floating-point "
                "decibels, or record its scale and offset with gdal_edit."
            )
        return decibels
    if values.dtype.kind == "f" and values.size and MAX_FILL_VALUE < np.percentile(values, 5) < MIN_POWER:
        return Units("db")
    if stated_units:
        return Units(stated_units)
    if option:
        if not _is_plausible(units := decibels if option == "db" else Units(option), values):
            raise ImageError(
                f"{_describe_range(name, values)}, which cannot be --units {option}. Pass its true units, or read it "
                "separately from the other files."
            )
        return units
    if default and _is_plausible(units := decibels if default == "db" else Units(default), values):
        return units
    if not values.size or (values.dtype.kind in "ui" and values.min() >= 0):
        return Units("amplitude")  # the digital numbers of a ground-range product, or only no-data
    if np.percentile(values, 75) < MIN_POWER and _is_plausible(decibels, values):
        return decibels
    if split_words(description) & CALIBRATED_POWER_WORDS and 0 < np.median(values) < 1:
        return Units("power")
    raise ImageError(
        f"Cannot determine whether {name} holds amplitude, power or decibels. "
        "Pass --units amplitude, --units power or --units db."
    )


def resolve_units(name: str, sample: np.ndarray, description: str, option: str | None, default: str | None) -> Units:
    """Return the units of an image. Its metadata and unambiguous values take precedence over `option`.

    Args:
        name: The image's name, for error messages.
        sample: A (C, H, W) sample of its values.
        description: The name and unit metadata of its first band.
        option: The value of `--units`.
        default: The units that a cache or run has recorded for files of this data type.
    """
    if sample.dtype.kind == "c":
        return Units("amplitude")
    units = _infer_units(name, _get_valid_values(sample), description, option, default)
    if len(sample) > 1 and len({_is_plausible(units, _get_valid_values(band)) for band in sample}) > 1:
        raise ImageError(f"The bands of {name} are not all in the same units. Select one with --band.")
    return units
