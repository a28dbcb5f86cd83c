"""A mapping from pixels to the water surface, fitted to ground control points that may lie on high terrain.

A radar images a hilltop nearer than the sea below it, by the height over the tangent of the incidence angle. That shift
is fitted together with a polynomial and excluded from the mapping. A thin-plate spline interpolates the residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MAX_DEGREE = 3
MAX_POINTS = 1500  # the spline's cost is cubic in the point count
SEA_LEVEL_TOLERANCE_M = 0.1  # products give points at sea a height of almost exactly 0
MIN_RELIEF_M = 1


def _compute_monomials(points: np.ndarray, degree: int) -> np.ndarray:
    x, y = points.T
    return np.stack([x**i * y**j for i in range(degree + 1) for j in range(degree + 1 - i)], axis=1)


def _select_degree(points: np.ndarray) -> int | None:
    """Return the highest degree that `points` determine. Above 1, that takes twice as many points as terms."""
    for degree in range(MAX_DEGREE, 0, -1):
        terms = _compute_monomials(points, degree)
        if np.linalg.matrix_rank(terms, 1e-3) == terms.shape[1] and (degree == 1 or len(points) >= 2 * terms.shape[1]):
            return degree
    return None


def estimate_water_height(heights: np.ndarray) -> float:
    """Return 0 if any control point is at sea, and otherwise the lowest of `heights`."""
    return 0 if np.abs(heights).min() < SEA_LEVEL_TOLERANCE_M else float(heights.min())


def _compute_height_terms(points: np.ndarray, heights: np.ndarray, monomials: np.ndarray) -> np.ndarray:
    """Return height above the water times a plane, or as much of that as is independent of `monomials`."""
    for degree in (1, 0):
        terms = (heights - estimate_water_height(heights))[:, None] * _compute_monomials(points, degree)
        relief = terms - monomials @ np.linalg.lstsq(monomials, terms)[0]
        is_determined = np.linalg.matrix_rank(relief, MIN_RELIEF_M * len(points) ** 0.5) == terms.shape[1]
        if is_determined and len(points) >= monomials.shape[1] + 3 * terms.shape[1]:
            return terms
    return np.zeros((len(points), 0))


@dataclass(frozen=True)
class ControlPointModel:
    """Maps (n, 2) pixels to map coordinates at `estimate_water_height`."""

    centre: np.ndarray
    scale: float
    degree: int
    coefficients: np.ndarray
    residual_spline: Callable[[np.ndarray], np.ndarray]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        points = (pixels - self.centre) / self.scale
        return _compute_monomials(points, self.degree) @ self.coefficients + self.residual_spline(points)


def fit_control_points(pixels: np.ndarray, coordinates: np.ndarray, heights: np.ndarray) -> ControlPointModel | None:
    """Fit the model, or return None if the points are collinear.

    Args:
        pixels: (n, 2) column and row of each control point.
        coordinates: (n, 2) its map x and y.
        heights: (n,) its height in metres.
    """
    from scipy.interpolate import RBFInterpolator

    _, unique_indices = np.unique(pixels, axis=0, return_index=True)
    indices = np.random.default_rng(0).permutation(unique_indices)[:MAX_POINTS]
    centre, scale = pixels.mean(axis=0), max(np.ptp(pixels, axis=0).max() / 2, 1)
    points, coordinates = (pixels[indices] - centre) / scale, coordinates[indices]
    if (degree := _select_degree(points)) is None:
        return None
    monomials = _compute_monomials(points, degree)
    terms = np.hstack([monomials, _compute_height_terms(points, heights[indices], monomials)])
    coefficients = np.linalg.lstsq(terms, coordinates)[0]
    spline = RBFInterpolator(points, coordinates - terms @ coefficients)
    return ControlPointModel(centre, scale, degree, coefficients[: monomials.shape[1]], spline)
