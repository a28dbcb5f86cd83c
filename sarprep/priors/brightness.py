"""The brightness interval: 2-means on each box's pixels, solved exactly on their histogram."""

import numpy as np

from sarprep.priors.parameters import Brightness

GREY_LEVELS = np.arange(256)


def compute_pixel_bounds(boxes: np.ndarray) -> np.ndarray:
    """Return the integer x0, y0, x1, y1 of the pixels that each of the float `boxes` touches."""
    return np.concatenate([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])], axis=1).astype(np.int64)


def compute_box_histograms(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    crops = (image[y0:y1, x0:x1] for x0, y0, x1, y1 in compute_pixel_bounds(boxes).tolist())
    return np.array([np.bincount(crop.ravel(), minlength=256) for crop in crops]).reshape(-1, 256)


def compute_foreground_levels(histograms: np.ndarray) -> np.ndarray:
    """Return (n, 2): the median and the maximum of the brighter cluster of each of the n `histograms`."""
    count, mass = histograms.cumsum(axis=1), (histograms * GREY_LEVELS).cumsum(axis=1).astype(float)
    total, total_mass = count[:, -1:], mass[:, -1:]
    # Minimizing the within-cluster variance maximizes the inter-cluster variance.
    pair_count = count * (total - count)
    numerator = (mass * total - total_mass * count) ** 2
    between_variance = np.divide(numerator, pair_count, out=np.zeros_like(mass), where=pair_count > 0)
    dark_count = np.take_along_axis(count, between_variance.argmax(axis=1, keepdims=True), axis=1)
    dark_count[between_variance.max(axis=1) == 0] = 0  # one grey level: all foreground

    def get_level_at_rank(rank: np.ndarray) -> np.ndarray:
        return (count <= rank).sum(axis=1)

    median = (get_level_at_rank((dark_count + total - 1) // 2) + get_level_at_rank((dark_count + total) // 2)) / 2
    return np.stack([median, get_level_at_rank(total - 1)], axis=1)


def fit_brightness_interval(levels: np.ndarray, cut_at_max: bool = False) -> Brightness:
    """Return the interval for `levels`, the result of `compute_foreground_levels` for all training boxes."""
    median, maximum = levels.mean(axis=0).tolist()
    return Brightness(median=median, max=maximum, low=2 * median - maximum, cut_at_max=cut_at_max)
