"""The impulse response of a ground-range product. Columns are range and rows are azimuth."""

import numpy as np

PIXEL_SIZE_M = 10.0
PERIOD = 128  # pixels after which the sampled response repeats


def compute_spectral_window(frequencies: np.ndarray, resolution: float, alpha: float) -> np.ndarray:
    """Return a Hamming window of coefficient `alpha` and bandwidth 1 / `resolution`, at cycles per pixel."""
    window = alpha + (1 - alpha) * np.cos(2 * np.pi * frequencies * resolution)
    return (window * (np.abs(frequencies) * resolution <= 0.5)).astype(np.float32)


def compute_phasors(phases: np.ndarray) -> np.ndarray:
    """Return exp(i · phases) as complex64, several times faster than `np.exp`."""
    phases = phases.astype(np.float32)
    return np.stack([np.cos(phases), np.sin(phases)], axis=-1).view(np.complex64)[..., 0]


def compute_responses(
    positions: np.ndarray, size: int, resolution: float, alpha: float, defocus: np.ndarray | float = 0
) -> np.ndarray:
    """Return the (size, n) complex responses of n point scatterers along one image axis, with a peak of 1 in focus.

    Args:
        positions: (n,) pixels from the centre of the axis.
        size: The pixel count of the axis.
        resolution: The reciprocal of the bandwidth, in pixels.
        alpha: The Hamming coefficient.
        defocus: The length in pixels over which a quadratic phase error spreads each scatterer.
    """
    max_index = int(PERIOD / resolution / 2)
    frequencies = np.arange(-max_index, max_index + 1) / PERIOD
    window = compute_spectral_window(frequencies, resolution, alpha)
    synthesis = compute_phasors(2 * np.pi * np.outer(np.arange(size) - (size - 1) / 2, frequencies))
    phases = np.pi * frequencies[:, None] * (frequencies[:, None] * resolution * defocus - 2 * positions)
    return (synthesis * (window / window.sum())) @ compute_phasors(phases)


def simulate_speckle(
    rng: np.random.Generator, size: int, look_count: int, resolutions: tuple[float, float], alpha: float
) -> np.ndarray:
    """Return (size, size) float32 multilook speckle power of mean 1. `resolutions` is azimuth, then range."""
    rows, columns = (compute_spectral_window(np.fft.fftfreq(size), resolution, alpha) for resolution in resolutions)
    noise = rng.standard_normal((look_count, size, size, 2), np.float32).view(np.complex64)[..., 0]
    power = np.square(np.abs(np.fft.ifft2(noise * np.outer(rows, columns)))).mean(axis=0)
    return power / power.mean()
