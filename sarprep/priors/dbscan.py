"""DBSCAN's noise test on a pixel grid, without clustering.

A kept pixel is not noise exactly when some kept pixel within Eps of it has MinPts kept pixels within Eps.
Indexing the kept pixels in row-major order makes those on one row of a disc a range of indices. So a row's count is a
difference of prefix sums, and its largest count is a range maximum query. Both take constant time and no branch.

The kernels index with unsigned integers, for which numba emits no check for negative indices.
"""

from collections.abc import Sequence
from functools import cache

import numba
import numpy as np

from sarprep.priors.parameters import PriorRule


@cache
def _compute_half_widths(eps: tuple[float, ...]) -> np.ndarray:
    """Return (Eps, 2 * radius + 1): the half width of each row of each disc; -1 for a row outside the disc."""
    if list(eps) != sorted(eps):
        raise ValueError(f"eps must be in ascending order, not {eps}")
    offsets = np.arange(-int(eps[-1]), int(eps[-1]) + 1)
    is_inside = offsets[:, None] ** 2 + offsets**2 <= np.square(eps)[:, None, None]
    return (is_inside.sum(axis=2) - 1) // 2


@numba.njit(nogil=True, cache=True)
def _index_pixels(positions: np.ndarray, height: int, width: int, margin: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `positions` in a padded image, and the count of kept pixels before each position in that image.

    The padding is `margin` rows above and below, and `margin` columns on the right, which also precede the next row.
    """
    padded_positions = np.empty(len(positions), np.uint32)
    prefix_sums = np.empty((height + 2 * margin) * (width + margin) + margin + 1, np.uint32)
    start = 0
    for index in range(len(positions)):
        row = np.uint32(positions[index]) // np.uint32(width)
        position = positions[index] + row * margin + margin * (width + margin) + margin
        padded_positions[index] = position
        for offset in range(np.uint64(start), np.uint64(position + 1)):
            prefix_sums[offset] = index
        start = position + 1
    prefix_sums[start:] = len(positions)
    return padded_positions, prefix_sums


@numba.njit(nogil=True, cache=True)
def _count_neighbours(
    positions: np.ndarray, prefix_sums: np.ndarray, starts: np.ndarray, stops: np.ndarray, cap: int, counts: np.ndarray
) -> None:
    """Raise `counts`, which holds lower bounds, to the count of kept pixels in each disc, up to `cap`."""
    for index in range(len(positions)):
        if counts[index] == cap:
            continue
        position, count = np.int64(positions[index]), np.int64(0)
        for row in range(len(starts)):
            count += np.int64(prefix_sums[np.uint64(position + stops[row])])
            count -= np.int64(prefix_sums[np.uint64(position + starts[row])])
        counts[index] = min(count, np.int64(cap))


@numba.njit(nogil=True, cache=True)
def _build_sparse_table(values: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `table` and `offsets` for range maximum queries of up to `max_length` values.

    With `left, right = offsets[stop - start]`, the maximum of `values[start:stop]` is the larger of
    `table[left + start]` and `table[right + start]`. It is 0 for an empty range.
    """
    size = len(values) + 1
    table = np.zeros((int(np.log2(max_length)) + 2, size), values.dtype)  # row k > 0 has windows of 2 ** (k - 1)
    for index in range(len(values)):
        table[1, index] = values[index]
    offsets, level, window = np.zeros((max_length + 1, 2), np.uint64), 1, 1
    for length in range(1, max_length + 1):
        if length == 2 * window:
            left, right, maxima = table[level], table[level, window:], table[level + 1]
            for index in range(len(right)):
                maxima[index] = max(left[index], right[index])
            level, window = level + 1, length
        offsets[length, 0], offsets[length, 1] = level * size, level * size + length - window
    return table.ravel(), offsets


@numba.njit(nogil=True, cache=True)
def _compute_survival(
    positions: np.ndarray, prefix_sums: np.ndarray, row_stride: int, half_widths: np.ndarray, cap: int
) -> np.ndarray:
    survival = np.empty((len(half_widths), len(positions)), np.int16)
    counts = np.zeros(len(positions), np.int16)
    margin = half_widths.shape[1] // 2
    starts, stops = np.empty(2 * margin + 1, np.int64), np.empty(2 * margin + 1, np.int64)
    for disc in range(len(half_widths)):
        radius = half_widths[disc, margin]
        diameter = 2 * radius + 1
        for row in range(diameter):
            centre, half_width = (row - radius) * row_stride, half_widths[disc, margin + row - radius]
            starts[row], stops[row] = centre - half_width, centre + half_width + 1
        # Neither a count nor a survival value decreases as Eps grows, so one that has reached `cap` is final.
        _count_neighbours(positions, prefix_sums, starts[:diameter], stops[:diameter], cap, counts)
        table, offsets = _build_sparse_table(counts, diameter)
        for index in range(len(positions)):
            best = max(counts[index], survival[disc - 1, index]) if disc else counts[index]
            if best < cap and counts[index] > 1:
                position = np.int64(positions[index])
                for row in range(diameter):
                    start = prefix_sums[np.uint64(position + starts[row])]
                    length = prefix_sums[np.uint64(position + stops[row])] - start
                    best = max(best, table[offsets[length, 0] + start], table[offsets[length, 1] + start])
            survival[disc, index] = best
    return survival


def find_kept_pixels(image: np.ndarray, levels: tuple[int, int]) -> np.ndarray:
    """Return the ascending flat positions of the pixels of `image` that lie within `levels`."""
    kept = image >= levels[0]
    if levels[1] < 255:
        kept &= image <= levels[1]
    return np.flatnonzero(kept)


def compute_survival(positions: np.ndarray, shape: tuple[int, ...], eps: Sequence[float], cap: int) -> np.ndarray:
    """Return (Eps, n) int16: the largest MinPts, up to `cap`, at which each kept pixel is not noise.

    Args:
        positions: The result of `find_kept_pixels`.
        shape: The image's height and width.
        eps: Distances in ascending order.
        cap: The largest MinPts of interest.
    """
    (height, width), margin, half_widths = shape, int(eps[-1]), _compute_half_widths(tuple(eps))
    padded_positions, prefix_sums = _index_pixels(positions, height, width, margin)
    return _compute_survival(padded_positions, prefix_sums, width + margin, half_widths, cap)


def compute_prior_map(image: np.ndarray, rule: PriorRule) -> np.ndarray:
    """Return (H, W) bool: the pixels of `image` within `rule.levels` that are not DBSCAN noise."""
    positions = find_kept_pixels(image, rule.levels)
    prior = np.zeros(image.size, bool)
    prior[positions] = compute_survival(positions, image.shape, [rule.eps], rule.min_pts)[0] >= rule.min_pts
    return prior.reshape(image.shape)
