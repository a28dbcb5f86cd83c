"""The wavelet scattering transform (J = 2, L = 8, order 2) by short spatial filters.

Values, sample positions and channel order are kymatio's: the local mean, eight orientations at each of two
scales, then every coarse orientation of every fine orientation's modulus.

The wavelets are least-squares fits to kymatio's, for images whose pixels are correlated as speckle's are. That lets
them be shorter, and the coarse ones, which are most of the work, be factorised. A channel is within about 1%.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sarprep.features.devices import supports_bf16
from sarprep.features.filters import pad_by_reflection
from sarprep.features.registry import FEATURES

PARAMETERS = FEATURES["wst"].parameters
assert PARAMETERS["scales"] == PARAMETERS["order"] == 2, "the filters here are fitted for 2 scales and order 2 only"
ORIENTATION_COUNT = int(PARAMETERS["orientations"])
FINE_RADIUS, COARSE_RADIUS, MEAN_RADIUS = 4, 9, 6  # filter radii in pixels
MARGIN = FINE_RADIUS + COARSE_RADIUS + MEAN_RADIUS
STRIP_PIXELS = 1_000_000  # bounds the memory that a large image needs
RANK = 16  # of the coarse wavelets' factors
CORRELATION = 0.6  # of neighbouring values in speckle and in its moduli, roughly
MEAN_POWER = 1e3  # against a variance of 1: so large that a constant image still gives zero


def _make_gaussian(radius: int, sigma: float, theta: float = 0, slant: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return an oriented Gaussian of unit integral, and each tap's coordinate along its short axis."""
    rows, columns = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    along = rows * math.cos(theta) + columns * math.sin(theta)
    across = columns * math.cos(theta) - rows * math.sin(theta)
    gaussian = np.exp(-(along**2 + (slant * across) ** 2) / (2 * sigma**2))
    return gaussian * slant / (2 * math.pi * sigma**2), along


def _make_morlets(scale: int, radius: int) -> np.ndarray:
    """Return (2L, 1, k, k): the real parts of all orientations, then the imaginary parts."""
    wavelets = []
    for step in range(ORIENTATION_COUNT):
        theta = (ORIENTATION_COUNT // 2 - 1 - step) * math.pi / ORIENTATION_COUNT
        envelope, along = _make_gaussian(radius, 0.8 * 2**scale, theta, 4 / ORIENTATION_COUNT)
        wave = envelope * np.exp(0.75j * math.pi / 2**scale * along)
        wavelets.append(wave - envelope * wave.sum() / envelope.sum())
    return np.concatenate([np.real(wavelets), np.imag(wavelets)])[:, None]


def _make_correlation_matrix(size: int) -> np.ndarray:
    """Return the assumed correlation between `size` consecutive pixels of a row or a column."""
    positions = np.arange(size)
    return CORRELATION ** abs(positions[:, None] - positions)


def _truncate_wavelets(wavelets: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return (C, 1, rows, columns) least-squares approximations of `wavelets`, on their central taps."""
    size = wavelets.shape[-1]
    covariance = _make_correlation_matrix(size) + MEAN_POWER

    def make_estimator(length: int) -> np.ndarray:
        kept = np.arange(length) + (size - length) // 2
        return np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept])

    return make_estimator(rows) @ wavelets @ make_estimator(columns).T


def _factorize_wavelets(wavelets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factorize (C, 1, rows, columns) `wavelets` at stride 2 into two convolutions with half the multiplications.

    The first, (RANK, 1, 2, columns) at stride 2, projects each pair of rows on a basis that all the filters share.
    The second, (C, RANK, rows / 2, 1), combines neighbouring pairs.
    """
    count, _, rows, columns = wavelets.shape
    # An SVD of the filters times the correlation's square root gives the least squared error in their outputs.
    within_pair = np.linalg.cholesky(
        np.kron(_make_correlation_matrix(2), _make_correlation_matrix(columns)) + MEAN_POWER
    )
    between_pairs = np.linalg.cholesky(_make_correlation_matrix(rows)[::2, ::2])
    weighted = wavelets.reshape(count, rows // 2, 2 * columns) @ within_pair
    directions = np.linalg.svd(np.vstack(between_pairs.T @ weighted))[2][:RANK]
    basis, weights = directions @ np.linalg.inv(within_pair), directions @ weighted.mT
    return basis.reshape(RANK, 1, 2, columns), weights[..., None]


class _Filters(NamedTuple):
    fine: Tensor
    coarse_basis: Tensor
    coarse: Tensor  # applied to the basis's output
    pair_sum: Tensor  # adds each wavelet's real and imaginary part
    mean: Tensor
    half_mean: Tensor  # for maps at half resolution


@cache
def _make_filters(device: torch.device, dtype: torch.dtype) -> _Filters:
    fine = _truncate_wavelets(_make_morlets(0, 2 * FINE_RADIUS), 2 * FINE_RADIUS + 1, 2 * FINE_RADIUS + 1)
    coarse = _truncate_wavelets(_make_morlets(1, 2 * COARSE_RADIUS), 2 * COARSE_RADIUS, 2 * COARSE_RADIUS + 1)
    mean = _make_gaussian(MEAN_RADIUS, 1.6)[0]
    # kymatio takes the half-resolution filter from the low frequencies of the full one.
    offsets = np.arange(-MEAN_RADIUS, MEAN_RADIUS + 1)
    halve = np.sinc((offsets[::2, None] - offsets) / 2)
    half_mean = halve @ mean @ halve.T
    means = [np.tile(gaussian / gaussian.sum(), (ORIENTATION_COUNT, 1, 1, 1)) for gaussian in (mean, half_mean)]
    banks = [fine, *_factorize_wavelets(coarse), np.ones((ORIENTATION_COUNT, 1, 1, 2)), *means]
    tensors = (torch.tensor(bank, dtype=dtype, device=device) for bank in banks)
    return _Filters(*(tensor.to(memory_format=torch.channels_last) for tensor in tensors))


def _compute_modulus(values: Tensor, wavelets: Tensor) -> Tensor:
    squares = functional.conv2d(values, wavelets).square_()
    # In channels-last memory a pixel's real and imaginary parts can be viewed as two pixels side by side, which a
    # convolution adds far faster than slices do.
    count, _, height, width = squares.shape
    interleaved = squares.permute(0, 2, 3, 1).reshape(count, height, 2 * width, ORIENTATION_COUNT).permute(0, 3, 1, 2)
    pair_sum = _make_filters(values.device, values.dtype).pair_sum
    return functional.conv2d(interleaved, pair_sum, stride=(1, 2), groups=ORIENTATION_COUNT).sqrt_()


def _compute_coarse_means(values: Tensor) -> Tensor:
    filters = _make_filters(values.device, values.dtype)
    modulus = _compute_modulus(functional.conv2d(values, filters.coarse_basis, stride=2), filters.coarse)
    return functional.conv2d(modulus, filters.half_mean, stride=2, groups=ORIENTATION_COUNT)


def _scatter_strip(padded: Tensor) -> Tensor:
    filters = _make_filters(padded.device, padded.dtype)

    def trim_margin(values: Tensor, margin: int) -> Tensor:
        return values[..., margin:-margin, margin:-margin]

    fine_modulus = _compute_modulus(padded, filters.fine)
    # The second order is most of the work. A modulus varies about as much as its mean, so bf16 loses little.
    second_order_dtype = torch.bfloat16 if supports_bf16(padded.device) else padded.dtype
    # Deinterleaving the channels row by row stays within the CPU cache.
    planes = fine_modulus.to(second_order_dtype).transpose(1, 2).contiguous().transpose(1, 2)
    channels = [
        functional.conv2d(trim_margin(padded, FINE_RADIUS + COARSE_RADIUS), filters.mean[:1], stride=4),
        functional.conv2d(trim_margin(fine_modulus, COARSE_RADIUS), filters.mean, stride=4, groups=ORIENTATION_COUNT),
        _compute_coarse_means(trim_margin(padded, FINE_RADIUS)),
    ]
    for part in planes.split(max(STRIP_PIXELS // planes[:, 0].numel(), 1), dim=1):
        second = _compute_coarse_means(part.flatten(0, 1)[:, None])
        channels.append(second.float().reshape(len(padded), -1, *second.shape[2:]))
    return torch.cat(channels, dim=1)


def compute_wst(images: Tensor) -> Tensor:
    """Return the (N, 81, H // 4, W // 4) scattering coefficients of (N, 1, H, W) `images`."""
    height, width = images.shape[2:]
    # kymatio centres the image in its padding, which moves the samples by up to two pixels.
    top, left = (height % 4 + 1) // 2, (width % 4 + 1) // 2
    padded = pad_by_reflection(images, MARGIN)[..., top:, left : left + width // 4 * 4 - 3 + 2 * MARGIN]
    rows, step = height // 4, max(STRIP_PIXELS // width // 4, 16)
    bounds = ((4 * row, 4 * min(row + step, rows) - 3 + 2 * MARGIN) for row in range(0, rows, step))
    strips = [_scatter_strip(padded[:, :, start:stop]) for start, stop in bounds]
    return strips[0] if len(strips) == 1 else torch.cat(strips, dim=2)
