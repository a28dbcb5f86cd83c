"""Detection of images that show the same pixels: overlapping tiles, crops, and re-encoded, flipped or rotated copies.

Speckle is random, so the pattern around a bright point identifies its position in one acquisition. An image's
*keypoints* are the brightest point of each cell of a grid, each with a 32-bit descriptor of its neighbourhood. Two
images overlap if several equal descriptors agree on one transform between the images. Equal descriptors are found by
sorting, so no pair of images is compared.

Each keypoint is described twice: as it lies, and in the one of the eight flips and 90° rotations that its gradient
selects. The second descriptor is invariant to those, but compression noise can change the selection.
"""

from collections.abc import Sequence

import numba
import numpy as np

MAX_CELLS_PER_SIDE = 16  # of a square image
MIN_CELL_SIZE = 16
DESCRIPTOR_RADIUS, GRADIENT_RADIUS = 10, 5
MIN_VOTES = 3
MIN_UNEQUAL_COMPARISONS = 28  # of the 32; flat and saturated areas all have the same descriptor
MAX_MATCHES = 3  # a descriptor that many images share matches each with only this many others

_ANGLES = np.pi * np.arange(32) * 0.382  # the golden angle spreads the samples evenly
_RADII = np.sqrt(np.linspace(3**2, (DESCRIPTOR_RADIUS - 1) ** 2, 32))
# Each bit compares two opposite points, so the shape of a symmetric bright object decides none of them.
_OFFSETS = np.rint(_RADII * [np.sin(_ANGLES), np.cos(_ANGLES)]).astype(np.int64).T
# (8, 2, 2) matrices on (y, x). Bit 0 of the index negates x, bit 1 negates y, and bit 2 first swaps the axes.
_ORIENTATIONS = np.array(
    [np.diag([y, x]) @ swap for swap in ([[1, 0], [0, 1]], [[0, 1], [1, 0]]) for y in (1, -1) for x in (1, -1)]
)
_ORIENTED_OFFSETS = np.ascontiguousarray(_OFFSETS @ _ORIENTATIONS.mT)


@numba.njit(nogil=True, cache=True, inline="always")
def _sum_block(image: np.ndarray, y: int, x: int) -> int:
    total = 0
    for row in range(y - 1, y + 2):
        total += np.int64(image[row, x - 1]) + image[row, x] + image[row, x + 1]
    return total


@numba.njit(nogil=True, cache=True)
def _find_column_maxima(image: np.ndarray, top: int, bottom: int, maxima: np.ndarray, sums: np.ndarray) -> None:
    """Set each column's `maxima` to its largest 3×3 sum in the high 16 bits, and its row - `top` in the low ones."""
    maxima[:] = 0
    for y in range(top, bottom):
        above, centre, below, row = image[y - 1], image[y], image[y + 1], np.uint32(y - top)
        for x in range(len(sums)):
            sums[x] = np.uint16(above[x]) + centre[x] + below[x]
        for x in range(len(sums) - 2):
            block_sum = np.uint32(np.uint16(sums[x] + sums[x + 1] + sums[x + 2]))
            maxima[x] = max(maxima[x], np.uint32(block_sum << 16 | row))


@numba.njit(nogil=True, cache=True)
def _compute_descriptor(image: np.ndarray, y: int, x: int, offsets: np.ndarray) -> tuple[int, int]:
    """Return the descriptor at `y`, `x`, and how many of its comparisons were between unequal values."""
    descriptor = unequal_count = 0
    for dy, dx in offsets:
        difference = _sum_block(image, y + dy, x + dx) - _sum_block(image, y - dy, x - dx)
        descriptor = 2 * descriptor + (difference > 0)
        unequal_count += difference != 0
    return descriptor, unequal_count


@numba.njit(nogil=True, cache=True)
def _compute_keypoints(image: np.ndarray, y_edges: np.ndarray, x_edges: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    keypoints, count = np.empty((len(y_edges) * len(x_edges), 5), np.int32), 0
    maxima, sums = np.empty(image.shape[1], np.uint32), np.empty(image.shape[1], np.uint16)
    for row in range(len(y_edges) - 1):
        _find_column_maxima(image, y_edges[row], y_edges[row + 1], maxima, sums)
        for column in range(len(x_edges) - 1):
            x = x_edges[column] + np.argmax(maxima[x_edges[column] - 1 : x_edges[column + 1] - 1])
            y = y_edges[row] + (maxima[x - 1] & 0xFFFF)
            gradient_y = _sum_block(image, y + GRADIENT_RADIUS, x) - _sum_block(image, y - GRADIENT_RADIUS, x)
            gradient_x = _sum_block(image, y, x + GRADIENT_RADIUS) - _sum_block(image, y, x - GRADIENT_RADIUS)
            orientation = 4 * (abs(gradient_y) > abs(gradient_x)) + 2 * (gradient_y < 0) + (gradient_x < 0)
            descriptor, unequal_count = _compute_descriptor(image, y, x, offsets[0])
            if unequal_count >= MIN_UNEQUAL_COMPARISONS:
                keypoints[count, 0], keypoints[count, 1], keypoints[count, 2] = y, x, descriptor
                keypoints[count, 3] = _compute_descriptor(image, y, x, offsets[orientation])[0]
                keypoints[count, 4] = orientation
                count += 1
    return keypoints[:count].copy()


def _compute_cell_edges(length: int, cell_size: int) -> np.ndarray:
    """Return edges that are symmetric about the centre, so that a flipped copy has the same cells."""
    span = length - 2 * DESCRIPTOR_RADIUS
    if span < 2:
        return np.zeros(0, np.int64)
    return DESCRIPTOR_RADIUS + np.linspace(0, span, max(-(-span // cell_size), 2) + 1).round().astype(np.int64)


def find_keypoints(image: np.ndarray) -> np.ndarray:
    """Return (n, 5) int32 keypoints of a uint8 `image`: y, x, descriptor, invariant descriptor and orientation."""
    pixels = np.ascontiguousarray(image).view()
    pixels.flags.writeable = False  # so that one compiled signature serves read-only and writable images
    cell_size = max(MIN_CELL_SIZE, int(np.sqrt(image.size)) // MAX_CELLS_PER_SIDE)
    y_edges, x_edges = (_compute_cell_edges(length, cell_size) for length in image.shape)
    return _compute_keypoints(pixels, y_edges, x_edges, _ORIENTED_OFFSETS)


def _match_images(
    image_indices: np.ndarray, points: np.ndarray, descriptors: np.ndarray, orientations: np.ndarray
) -> np.ndarray:
    """Return the (n, 2) pairs of images with `MIN_VOTES` matches that agree on a transform."""
    order = np.argsort(descriptors, kind="stable")
    descriptors, matches = descriptors[order], []
    for step in range(1, MAX_MATCHES + 1):
        starts = np.flatnonzero(descriptors[step:] == descriptors[:-step])
        matches.append(np.stack([order[starts], order[starts + step]]))
    pairs = np.hstack(matches)
    first, second = pairs[:, image_indices[pairs[0]] != image_indices[pairs[1]]]

    # Each match votes for the transform p1 = M p2 + t. The orientations form a group, so M is one of them.
    products = _ORIENTATIONS[:, None, None] @ _ORIENTATIONS.mT[:, None]
    product_indices = (products == _ORIENTATIONS).all(axis=(3, 4)).argmax(axis=2)
    matrix_indices = product_indices[orientations[first], orientations[second]]
    dy, dx = (points[first] - np.einsum("nij,nj->ni", _ORIENTATIONS[matrix_indices], points[second])).T
    image_count = int(image_indices.max(initial=0)) + 1
    pair_keys = image_indices[first].astype(np.int64) * image_count + image_indices[second]
    # One integer for a pair and its transform sorts much faster than five columns.
    keys = pair_keys << 19 | matrix_indices << 16 | (dy & 0xFF) << 8 | dx & 0xFF
    keys, vote_counts = np.unique(keys, return_counts=True)
    return np.stack(np.divmod(keys[vote_counts >= MIN_VOTES] >> 19, image_count), axis=1)


def find_overlaps(keypoints: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (n, 2) indices of the images that show the same pixels, the lower first, from their `keypoints`."""
    rows = np.concatenate([np.zeros((0, 5), np.int32), *keypoints])
    image_indices = np.repeat(np.arange(len(keypoints), dtype=np.int32), [len(points) for points in keypoints])
    unrotated_pairs = _match_images(image_indices, rows[:, :2], rows[:, 2], np.zeros(len(rows), np.int32))
    invariant_pairs = _match_images(image_indices, rows[:, :2], rows[:, 3], rows[:, 4])
    return np.unique(np.vstack([unrotated_pairs, invariant_pairs]), axis=0)
