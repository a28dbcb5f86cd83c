"""Selecting the bands that hold backscatter. Averaging in an angle, a mask or a ratio would erase every ship."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from sarprep.raster.names import find_polarisations, parse_polarisation, remove_polarisation, split_words
from sarprep.utils.errors import ImageError

MAX_BANDS = 16
ANCILLARY_BAND_WORDS = {
    *("alpha", "mask", "datamask", "layover", "shadow", "angle", "inc", "incidence", "theta", "elevation", "dem"),
    *("ratio", "diff", "difference", "index", "rvi", "phase", "coh", "coherence", "noise", "nesz"),
    *("latitude", "longitude", "bathymetry"),
}
REAL_PART_WORDS, IMAGINARY_PART_WORDS = {"i", "re", "real"}, {"q", "im", "imag", "imaginary"}
# As Earth Engine's toBands() and SNAP's stacks write them: 20220612 and 12Jun2022.
DATE_PATTERN = re.compile(r"(?<!\d)20\d\d-?[01]\d-?[0-3]\d(?!\d)|\d\d[A-Z][a-z]{2}20\d\d")
MIN_DISTINCT_VALUES = 16  # a mask or a class map has fewer
MIN_ROUGHNESS = 0.05  # pure speckle has 0.6, and a ramp 0
MIN_QUADRANT_FRACTION = 0.18
MIN_BRIGHTER_FRACTION = 0.8  # of the pixels, in which co-polarised backscatter exceeds cross-polarised
MAX_CONCORDANT_FRACTION = 0.9  # of the gradients' signs; one measurement in two units has 1, independent speckle 0.5

BandSampler = Callable[[int], np.ndarray]


class BandSelection(NamedTuple):
    indices: tuple[int, ...]  # from 0
    # "colour" is red, green and blue; "complex" is pairs of I and Q; "covariance" is that matrix's diagonal.
    kind: Literal["backscatter", "colour", "complex", "covariance"] = "backscatter"


def _is_ancillary(name: str) -> bool:
    return bool(split_words(name) & ANCILLARY_BAND_WORDS) or len(set(find_polarisations(name))) > 1


def resolve_band_option(path: str, band: int | str, names: Sequence[str]) -> int | None:
    """Return the index of the band that `--band` selects.

    Return None for a single-band file that neither matches nor contradicts `band`: other inputs may match it.
    """
    if isinstance(band, int):
        if band > len(names) > 1:
            raise ImageError(f"--band {band} is out of range: {path} has {len(names)} bands.")
        return band - 1 if band <= len(names) else None
    polarisations = [None if _is_ancillary(name) else parse_polarisation(name) for name in names]
    if len(names) == 1:
        polarisations = [polarisations[0] or parse_polarisation(os.path.basename(path))]
    if band in polarisations:
        return polarisations.index(band)
    if any(polarisations):
        available = ", ".join(dict.fromkeys(filter(None, polarisations)))
        raise ImageError(f"{path} has {available}, not {band}. Choose another --band.")
    if len(names) > 1:
        raise ImageError(f"No band of {path} is named {band}. Pass --band a number from 1 to {len(names)}.")
    return None


def _compute_roughness(sample: np.ndarray) -> float:
    """Return the mean absolute second difference of the pixels' ranks, which is the same in any units."""
    is_valid = np.isfinite(sample) & (sample != 0)
    sorted_values = np.sort(sample[is_valid])
    has_valid_neighbours = is_valid[:, :-2] & is_valid[:, 1:-1] & is_valid[:, 2:]
    distinct_count = np.count_nonzero(sorted_values[1:] != sorted_values[:-1])
    if distinct_count < MIN_DISTINCT_VALUES or not has_valid_neighbours.any():
        return 0.0
    ranks = np.searchsorted(sorted_values, sample) / len(sorted_values)
    return float(np.abs(np.diff(ranks, 2))[has_valid_neighbours].mean())


def _is_complex_pair(first: np.ndarray, second: np.ndarray) -> bool:
    """Return True if the samples fill the four quadrants evenly, as I and Q do: speckle has a uniform phase."""
    if first.dtype.kind not in "if":
        return False
    counts = np.array([np.sum(a & b) for a in (first < 0, first > 0) for b in (second < 0, second > 0)])
    return bool(counts.min() > MIN_QUADRANT_FRACTION * counts.sum())


def _measure_speckle(values: np.ndarray) -> float:
    return float(np.nanmedian(np.abs(np.diff(values))))


def _is_ratio(index: int, other_indices: Sequence[int], sample_band: BandSampler) -> bool:
    """Return True if band `index` is the quotient of two others or, in decibels, their difference.

    Each of three such bands follows from the other two, but only the ratio has the speckle of both.
    """
    values = sample_band(index).astype(float)

    def is_equal_to(expected: np.ndarray) -> bool:
        return np.isclose(values, expected, rtol=1e-3, atol=1e-3)[np.isfinite(values) & (values != 0)].mean() > 0.9

    for pair in itertools.permutations(other_indices, 2):
        operands = [sample_band(other_index).astype(float) for other_index in pair]
        with np.errstate(all="ignore"):
            if is_equal_to(operands[0] - operands[1]):
                return _measure_speckle(values) > max(map(_measure_speckle, operands))
            if is_equal_to(operands[0] / operands[1]):
                return _measure_speckle(np.log(values)) > max(map(_measure_speckle, np.log(operands)))
    return False


def _find_complex_pairs(
    names: Sequence[str], indices: Sequence[int], sample_band: BandSampler
) -> list[tuple[int, int]]:
    real_indices = [index for index in indices if split_words(names[index]) & REAL_PART_WORDS]
    imaginary_indices = [index for index in indices if split_words(names[index]) & IMAGINARY_PART_WORDS]
    if real_indices and len(real_indices) == len(imaginary_indices):
        return list(zip(real_indices, imaginary_indices, strict=True))
    if len(indices) > MAX_BANDS or any(map(parse_polarisation, names)):
        return []
    adjacent_pairs = zip(indices[::2], indices[1::2], strict=False)
    return [(i, q) for i, q in adjacent_pairs if _is_complex_pair(sample_band(i), sample_band(q))]


def _compute_brighter_fraction(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of the pixels that differ in which `first` is the larger."""
    brighter_count, darker_count = np.count_nonzero(first > second), np.count_nonzero(first < second)
    return float(brighter_count / (brighter_count + darker_count)) if brighter_count + darker_count else 0.5


def _is_covariance_matrix(samples: Sequence[np.ndarray]) -> bool:
    """Return True if the samples are C11, the two parts of C12, and C22, for which |C12|² ≤ C11 · C22."""
    if len(samples) != 4 or samples[0].dtype.kind != "f":
        return False
    c11, real, imaginary, c22 = np.nan_to_num(np.array(samples, float))
    is_semidefinite = (c11 >= 0) & (c22 >= 0) & (real**2 + imaginary**2 <= 1.01 * c11 * c22)
    return bool(is_semidefinite.mean() > 0.99 and real.min() < 0 and imaginary.min() < 0)


def _order_polarisation_pair(pair: Sequence[int], sample_band: BandSampler) -> tuple[int, int] | None:
    """Return two unnamed bands with the co-polarised one first, or None if they are not such a pair."""
    first, second = (sample_band(index).astype(float) for index in pair)
    concordant_fraction = _compute_brighter_fraction(np.diff(first) * np.diff(second), np.zeros(1))
    brighter_fraction = _compute_brighter_fraction(first, second)
    if (
        concordant_fraction > MAX_CONCORDANT_FRACTION
        or max(brighter_fraction, 1 - brighter_fraction) < MIN_BRIGHTER_FRACTION
    ):
        return None
    return (pair[0], pair[1]) if brighter_fraction > 0.5 else (pair[1], pair[0])


def _find_unnamed_backscatter(path: str, indices: Sequence[int], sample_band: BandSampler) -> tuple[int, ...]:
    """Return a pair of polarisations, or else the first band with speckle."""

    def has_speckle(index: int) -> bool:
        other_indices = [other_index for other_index in indices[:4] if other_index != index]
        return _compute_roughness(sample_band(index)) > MIN_ROUGHNESS and not _is_ratio(
            index, other_indices, sample_band
        )

    speckled_indices = list(itertools.islice(filter(has_speckle, indices), 3))
    first_sample = sample_band(indices[0])
    if len(speckled_indices) == 2 and first_sample.dtype != np.uint8:
        return _order_polarisation_pair(speckled_indices, sample_band) or (speckled_indices[0],)
    if speckled_indices:
        return (speckled_indices[0],)
    are_equal = all(np.array_equal(first_sample, sample_band(index), equal_nan=True) for index in indices)
    if np.nan_to_num(first_sample).any() and not are_equal:
        raise ImageError(f"Cannot determine which band of {path} holds backscatter. Select one with --band.")
    return (indices[0],)


def _require_single_date(path: str, names: Sequence[str]) -> None:
    dates = sorted({match[0] for match in map(DATE_PATTERN.search, names) if match})
    if len(dates) > 1:
        raise ImageError(
            f"{path} stacks {len(dates)} dates ({dates[0]}, {dates[1]}). Export each as its own file, or select one "
            "band by its number with --band."
        )


def select_backscatter_bands(
    path: str, names: Sequence[str], band: int | str | None, is_rgb: bool, sample_band: BandSampler
) -> BandSelection:
    """Return the bands to read: several only if they are polarisations, colours, or I and Q.

    Args:
        path: The file, for error messages.
        names: Each band's description, or "".
        band: The value of `--band`.
        is_rgb: Whether the first bands are tagged as 8-bit red, green and blue.
        sample_band: Returns some rows of the band at an index.
    """
    requested_index = resolve_band_option(path, band, names) if band else None
    if len(names) == 1:
        return BandSelection((0,))
    indices = [index for index, name in enumerate(names) if not _is_ancillary(name)]
    if not isinstance(band, int):
        _require_single_date(path, [names[index] for index in indices])
    if requested_index is None and len(names) > MAX_BANDS:
        raise ImageError(f"{path} has {len(names)} bands, and the limit is {MAX_BANDS}. Select one with --band.")
    if (
        len(names) == 4
        and not any(map(find_polarisations, names))
        and _is_covariance_matrix([*map(sample_band, range(4))])
    ):
        diagonal = (0, 3) if _compute_brighter_fraction(sample_band(0), sample_band(3)) > 0.5 else (3, 0)
        if requested_index is None or requested_index in diagonal:
            return BandSelection(diagonal if requested_index is None else (requested_index,), "covariance")
    complex_pairs = [] if is_rgb else _find_complex_pairs(names, indices, sample_band)
    if requested_index is not None:
        pairs = (BandSelection(pair, "complex") for pair in complex_pairs if requested_index in pair)
        return next(pairs, BandSelection((requested_index,)))
    if complex_pairs:
        return BandSelection(tuple(itertools.chain(*complex_pairs)), "complex")
    if polarised_indices := [index for index in indices if parse_polarisation(names[index])]:
        # SNAP stores one polarisation in several units, such as Amplitude_VV and Intensity_VV.
        quantities = {index: remove_polarisation(names[index]) for index in polarised_indices}
        first_quantity = quantities[polarised_indices[0]]
        return BandSelection(tuple(index for index in polarised_indices if quantities[index] == first_quantity))
    if is_rgb and indices[:3] == [0, 1, 2]:
        return BandSelection((0, 1, 2), "colour")
    if not indices:
        raise ImageError(f"{path} has the bands {', '.join(names)}, and no backscatter. Remove it, or pass --band.")
    return BandSelection(_find_unnamed_backscatter(path, indices, sample_band))
