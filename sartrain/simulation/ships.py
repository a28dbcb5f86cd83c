"""Ships as point scatterers, imaged as in a Sentinel-1 IW GRD product, in a co- and a cross-polarised band."""

from typing import NamedTuple

import numpy as np

from sartrain.simulation.response import PIXEL_SIZE_M, compute_phasors, compute_responses

IMAGE_SIZE = 56
LOOK_COUNT = 5
MIN_LENGTH_M, MAX_LENGTH_M = 15, 400
PEAK_LENGTHS_M, PEAK_CONTRASTS_DB = (15, 50, 100, 300), (13, 21, 26, 31)
SCATTERERS_PER_STRUCTURE = 5
MULTIPATH_COUNT = 50


class SimulatedShip(NamedTuple):
    amplitude: np.ndarray  # (2, IMAGE_SIZE, IMAGE_SIZE) float16, with a maximum of 1 in each band
    length_m: float
    beam_m: float
    heading: float  # radians from +x towards +y


def sample_length(rng: np.random.Generator, large_fraction: float) -> float:
    """Return a length in metres: that of a merchant ship with probability `large_fraction`, or else log-uniform."""
    if rng.random() < large_fraction:
        return rng.triangular(40, 140, MAX_LENGTH_M)
    return float(np.exp(rng.uniform(np.log(MIN_LENGTH_M), np.log(MAX_LENGTH_M))))


def sample_peak_contrasts(rng: np.random.Generator, ship: SimulatedShip) -> np.ndarray:
    """Return the (2,) ratios in dB of a ship's peak power to the mean sea power of each band."""
    typical = np.interp(np.log(ship.length_m), np.log(PEAK_LENGTHS_M), PEAK_CONTRASTS_DB)
    # A hull that is parallel to the track forms a dihedral with the sea, which faces the radar.
    broadside_db = np.exp(-((np.cos(ship.heading) / 0.2) ** 2)) * rng.uniform(0, 18) * np.array([1, 0.5])
    # Wind raises the co-polarised clutter, while the cross-polarised one stays near the noise floor.
    wind_db = (2 - rng.exponential(3.5)) * np.array([1, 0])
    return typical + broadside_db + wind_db + rng.normal(0, 5.5) + rng.normal(0, 3.5, 2)


def _sample_scatterers(rng: np.random.Generator, length_m: float, beam_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (3, n) positions in metres (towards the bow, across, up) and (n,) mean powers in dB."""
    hull_count = int(np.clip(length_m * rng.uniform(0.3, 0.8), 8, 120))
    along = (np.arange(hull_count) + rng.random(hull_count)) / hull_count - 0.5
    across = rng.uniform(-0.5, 0.5, hull_count)
    across[rng.random(hull_count) < rng.uniform(0.1, 0.9)] = rng.choice([-0.5, 0.5])  # the illuminated side
    across *= np.sqrt(np.clip((0.5 - along) / 0.12, 0, 1))  # the bow is pointed
    heights = rng.uniform(0, 1, hull_count) * (2 + length_m * rng.uniform(0.01, 0.06))
    powers_db = np.interp(along, np.linspace(-0.5, 0.5, 6), rng.normal(0, rng.uniform(0.5, 4), 6))

    # The bridge, the forecastle, and up to four cranes or masts.
    bridge = rng.uniform(-0.45, -0.32) if rng.random() < 0.75 else rng.uniform(-0.3, 0.4)
    centres = np.array([bridge, rng.uniform(0.4, 0.48), *rng.uniform(-0.4, 0.4, rng.integers(5))])
    gains_db = np.array([rng.uniform(2, 14), *rng.uniform(-4, 8, len(centres) - 1)])
    tops = min(4 + 0.14 * length_m, 45) * np.array([1, 0.5, *rng.uniform(0.3, 0.9, len(centres) - 2)])
    centres, gains_db, tops = (values.repeat(SCATTERERS_PER_STRUCTURE) for values in (centres, gains_db, tops))
    along = np.append(along, (centres + rng.normal(0, 0.025, len(centres))).clip(-0.5, 0.5))
    across = np.append(across, rng.uniform(-0.4, 0.4, len(centres)))
    heights = np.append(heights, tops * rng.random(len(centres)))
    # The overhanging bow and stern have no dihedral with the sea, and one of them may be in shadow.
    along = np.interp(along, (-0.5, 0.5), (-0.5 + rng.uniform(0, 0.04), 0.5 - rng.uniform(0, 0.07)))
    return np.stack([along * length_m, across * beam_m, heights]), np.append(powers_db, gains_db)


def simulate_ship(rng: np.random.Generator, length_m: float) -> SimulatedShip:
    """Return the image of a ship without sea clutter. The hull's centre is the image's, to within half a pixel."""
    beam_m = length_m / (6.3 - 3.1 * np.exp((MIN_LENGTH_M - length_m) / 50)) * rng.lognormal(0, 0.09)
    heading, incidence = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(30, 46))
    (along, across, heights), mean_powers_db = _sample_scatterers(rng, length_m, beam_m)
    count = len(along)
    deviations = 0.8 * rng.standard_normal(count) + 0.6 * rng.standard_normal((2, count))
    powers_db = mean_powers_db * [[1], [rng.uniform(0.5, 1.1)]] + deviations * rng.uniform(3, 7)
    if rng.random() < 0.2:  # a specular reflection, which is mostly co-polarised
        powers_db[:, rng.integers(count)] = powers_db.max(axis=1) + rng.uniform(3, 18) * np.array([1, rng.random()])

    x = along * np.cos(heading) - across * np.sin(heading) - heights / np.tan(incidence)  # layover
    y = along * np.sin(heading) + across * np.cos(heading)
    # Pitch, yaw and roll give each scatterer a radial velocity, which displaces it in azimuth.
    motion = rng.lognormal(0, 0.6) * (100 / length_m) ** 0.6
    y += motion * (rng.normal(0, 0.05) * along + rng.normal(0, 0.2) * across + rng.normal(0, 0.4) * heights)
    defocus_m = (rng.random() < 0.4) * rng.normal(0, 25) * motion * (1 + 0.4 * rng.standard_normal(count))

    # Echoes that bounce between the ship and the moving sea arrive later, and are spread in azimuth.
    weights = 10 ** (powers_db[1] / 20)
    sources = rng.choice(count, MULTIPATH_COUNT, p=weights / weights.sum())
    delays = rng.exponential(rng.uniform(3, 12) + 0.05 * length_m * rng.random(), MULTIPATH_COUNT)
    spread = rng.laplace(0, np.exp(rng.uniform(np.log(8), np.log(110))), MULTIPATH_COUNT)
    loss_db = rng.uniform(12, 36) - np.array([[0], [rng.uniform(0, 9)]]) + rng.normal(0, 3, MULTIPATH_COUNT)
    x, y = np.append(x, x[sources] + delays), np.append(y, y[sources] + spread.clip(-500, 500))
    powers_db = np.hstack([powers_db, powers_db[:, sources] - loss_db])
    defocus_m = np.append(defocus_m, 1.5 * spread.clip(-150, 150))

    x, y = np.stack([x, y]) / PIXEL_SIZE_M + rng.uniform(-0.5, 0.5, (2, 1))
    columns = compute_responses(x, IMAGE_SIZE, rng.uniform(1.85, 2.2), rng.uniform(0.68, 0.8))
    rows = compute_responses(y, IMAGE_SIZE, rng.uniform(2.05, 2.4), rng.uniform(0.68, 0.8), defocus_m / PIXEL_SIZE_M)
    phasors = compute_phasors(rng.uniform(0, 2 * np.pi, (2, LOOK_COUNT, len(x))))
    echoes = phasors * (10 ** (powers_db[:, None] / 20)).astype(np.float32)
    looks = ((rows * echoes[:, :, None]).reshape(-1, len(x)) @ columns.T).reshape(2, LOOK_COUNT, IMAGE_SIZE, -1)
    power = np.square(np.abs(looks)).mean(axis=1)
    amplitude = np.sqrt(power / power.max(axis=(1, 2), keepdims=True))
    return SimulatedShip(amplitude.astype(np.float16), length_m, beam_m, heading)
