"""Local contrast, as in CFAR detection: each pixel relative to its local background.

    contrast = (3×3 mean − background) / (background + BACKGROUND_OFFSET)

The background is constant in each cell: it is the median of the means of the cells around it.
"""

import cv2
import numpy as np

from sarprep.priors.parameters import ContrastRule

CELL_SIZE = 16  # pixels
BACKGROUND_WINDOW_CELLS = 15  # cells
BACKGROUND_OFFSET = 20  # grey levels; suppresses the contrast of noise on a nearly black sea
MIN_VALID_FRACTION = 0.25  # of a window's cells; with fewer, zeros are treated as a black sea and not as no-data


def _compute_cell_means(image: np.ndarray) -> np.ndarray:
    height, width = image.shape
    padded = cv2.copyMakeBorder(image, 0, -height % CELL_SIZE, 0, -width % CELL_SIZE, cv2.BORDER_REFLECT)
    return cv2.resize(padded, None, fx=1 / CELL_SIZE, fy=1 / CELL_SIZE, interpolation=cv2.INTER_AREA)


def _estimate_background(image: np.ndarray) -> np.ndarray:
    """Return the uint8 background level of each cell of `image`."""
    radius = BACKGROUND_WINDOW_CELLS // 2
    means = cv2.copyMakeBorder(_compute_cell_means(image), radius, radius, radius, radius, cv2.BORDER_REFLECT_101)
    has_data = means > 0
    # Cells without data become a checkerboard of 0 and 255, which cancel in a median.
    checkerboard = np.zeros_like(means)
    checkerboard[::2, ::2] = checkerboard[1::2, 1::2] = 255
    median = cv2.medianBlur(np.where(has_data, means, checkerboard), BACKGROUND_WINDOW_CELLS)
    median[
        cv2.blur(has_data.astype(np.float32), (BACKGROUND_WINDOW_CELLS, BACKGROUND_WINDOW_CELLS)) < MIN_VALID_FRACTION
    ] = 0
    return median[radius:-radius, radius:-radius]


def _compute_contrast(level: np.ndarray, background: np.ndarray) -> np.ndarray:
    background = background.astype(np.float32)
    return (level - background) / (background + BACKGROUND_OFFSET)


def _smooth_image(image: np.ndarray) -> np.ndarray:
    return cv2.blur(image, (3, 3))


def _upsample_cells(cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cells.repeat(CELL_SIZE, axis=1).repeat(CELL_SIZE, axis=0)[: shape[0], : shape[1]]


def _compute_block_maxima(values: np.ndarray, side: int) -> np.ndarray:
    """Return the maximum of each `side` × `side` block of `values`. The last blocks may be smaller."""
    for _ in range(2):  # rows, then columns; whole rows at a time, which NumPy vectorises
        maxima = values[::side].copy()
        for offset in range(1, side):
            rows = values[offset::side]
            np.maximum(maxima[: len(rows)], rows, out=maxima[: len(rows)])
        values = maxima.T
    return np.ascontiguousarray(values)


def compute_local_contrast(image: np.ndarray) -> np.ndarray:
    """Return the (H, W) float32 contrast of an (H, W) uint8 `image`."""
    return _compute_contrast(_smooth_image(image), _upsample_cells(_estimate_background(image), image.shape))


def compute_peak_contrast(image: np.ndarray, cell: int) -> np.ndarray:
    """Return the maximum of `compute_local_contrast` in each block, without computing it for every pixel.

    Args:
        image: (H, W) uint8.
        cell: the side of a block in pixels, a multiple of 16.

    Returns:
        (ceil(H / cell), ceil(W / cell)) float32.
    """
    if cell % CELL_SIZE:
        raise ValueError(f"cell must be a multiple of {CELL_SIZE}, not {cell}")
    peaks = _compute_contrast(_compute_block_maxima(_smooth_image(image), CELL_SIZE), _estimate_background(image))
    return _compute_block_maxima(peaks, cell // CELL_SIZE)


def threshold_contrast(image: np.ndarray, threshold: float) -> np.ndarray:
    """Return `compute_local_contrast(image) > threshold`, compared in grey levels to avoid a division per pixel."""
    backgrounds, cells = np.unique(_estimate_background(image), return_inverse=True)
    is_below_threshold = _compute_contrast(np.arange(256, dtype=np.uint8), backgrounds[:, None]) <= threshold
    threshold_levels = (is_below_threshold.sum(axis=1) - 1).astype(np.uint8)
    return _smooth_image(image) > _upsample_cells(threshold_levels[cells], image.shape)


def compute_contrast_prior(image: np.ndarray, rule: ContrastRule) -> np.ndarray:
    """Return (H, W) bool: the pixels of the uint8 `image` above `rule.threshold` that are not DBSCAN noise."""
    from sarprep.priors.dbscan import compute_prior_map  # numba is slow to load, and screening does not need it

    return compute_prior_map(threshold_contrast(image, rule.threshold).view(np.uint8), rule.mask_rule)
