"""Sea clutter: speckle times a texture, with breaking waves, fronts, slicks and rain cells."""

import cv2
import numpy as np

from sartrain.simulation.response import PIXEL_SIZE_M, simulate_speckle

SPECKLE_SIZE = 384
BACKGROUND_SIZE = 72  # pixels over which the local mean power is estimated
BACKGROUND_CELL = 8


def _create_random_field(rng: np.random.Generator, size: int, scale: float) -> np.ndarray:
    """Return a (size, size) Gaussian field of about unit variance, with a correlation length of `scale` pixels."""
    shape = (np.ceil(size / scale / rng.uniform(1, 1.8, 2)).astype(int) + 3).tolist()
    field = cv2.resize(rng.standard_normal(shape, np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
    return field / 0.87  # the deviation after cubic interpolation


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def estimate_background(power: np.ndarray) -> np.ndarray:
    """Return the local mean of (H, W) power: the median of nearby cells' means, as a detector estimates it."""
    cells = cv2.resize(power, None, fx=1 / BACKGROUND_CELL, fy=1 / BACKGROUND_CELL, interpolation=cv2.INTER_AREA)
    cells_db = (128 + 40 * np.log10(cells)).clip(0, 255).round().astype(np.uint8)
    medians = cv2.medianBlur(cells_db, BACKGROUND_SIZE // BACKGROUND_CELL).astype(np.float32)
    return cv2.resize(10 ** ((medians - 128) / 40), power.shape[::-1])


class SeaSimulator:
    """Draws sea patches from a pool of speckle fields, which are the expensive part.

    Args:
        rng: The source of all randomness.
        other_sensor_fraction: Of the fields, those with 1 to 5 looks and another resolution than an IW GRD's.
        field_count: The size of the pool.
    """

    def __init__(self, rng: np.random.Generator, other_sensor_fraction: float, field_count: int = 40) -> None:
        self.rng, self.speckle_fields = rng, []
        for index in range(field_count):
            look_count, resolutions = 4 + index % 2, (rng.uniform(2.05, 2.4), rng.uniform(1.85, 2.2))
            if index < other_sensor_fraction * field_count:
                look_count, resolutions = 1 + index % 5, (rng.uniform(1, 2.6), rng.uniform(1, 2.6))
            self.speckle_fields.append(simulate_speckle(rng, SPECKLE_SIZE, look_count, resolutions, 0.75))

    def _crop_speckle(self, field: np.ndarray, size: int) -> np.ndarray:
        top, left = self.rng.integers(SPECKLE_SIZE - size + 1, size=2)
        return field[top : top + size, left : left + size][:: self.rng.choice([-1, 1]), :: self.rng.choice([-1, 1])]

    def _simulate_breaking_waves(self, size: int, roughness: float) -> np.ndarray:
        """Return the power of point echoes relative to the mean sea. Their motion smears them in azimuth."""
        rng, power = self.rng, np.zeros((size, size), np.float32)
        area_km2 = (size * PIXEL_SIZE_M / 1000) ** 2
        count = rng.poisson(area_km2 * _sample_log_uniform(rng, 0.1, 8) * (1 + 12 * roughness))
        rows, columns = rng.integers(size, size=(2, count))
        power[rows, columns] = 10 ** ((1 + rng.exponential(rng.uniform(0.7, 1.3) + 0.5 * roughness, count)) / 10)
        range_sigma, azimuth_sigma = rng.uniform(0.8, 1.2), _sample_log_uniform(rng, 0.9, 3.5)
        gain = 2 * np.pi * range_sigma * azimuth_sigma  # restores the peak power
        return gain * cv2.GaussianBlur(power, (0, 0), sigmaX=range_sigma, sigmaY=azimuth_sigma)

    def simulate_patch(self, size: int) -> np.ndarray:
        """Return (2, size, size) float32 co- and cross-polarised power, each over its estimated local mean."""
        rng = self.rng
        roughness = rng.random() ** 5  # most seas are nearly pure speckle
        texture_db = _create_random_field(rng, size, _sample_log_uniform(rng, 2, 8)) * (0.2 + 2.2 * roughness)
        texture_db += _create_random_field(rng, size, rng.uniform(10, 40)) * rng.uniform(0, 1)
        if rng.random() < 0.25:  # wind fronts, or slicks
            edges = _create_random_field(rng, size, rng.uniform(15, 90)) - rng.uniform(-0.8, 0.8)
            texture_db += np.tanh(edges * rng.uniform(3, 20)) * rng.uniform(1, 6)
        clutter = np.exp(texture_db * np.float32(np.log(10) / 10))
        clutter *= 1 + self._simulate_breaking_waves(size, roughness)
        # Thermal noise dominates the cross-polarised band except in strong wind.
        noise_fractions = np.array([rng.uniform(0, 0.3), 1 - 0.8 * rng.random() ** 2], np.float32)[:, None, None]
        power = clutter * (1 - noise_fractions) + noise_fractions
        if rng.random() < 0.1:  # rain cells, or the azimuth ambiguities of land
            cells = (_create_random_field(rng, size, rng.uniform(4, 25)) - rng.uniform(1, 2.2)).clip(0, 1)
            power += rng.uniform(0.3, 3.5, (2, 1, 1)).astype(np.float32) * cells
        field = self.speckle_fields[rng.integers(len(self.speckle_fields))]
        bands = [band * self._crop_speckle(field, size) for band in power]
        return np.stack([band / estimate_background(band) for band in bands])
