"""Training chips for the two networks: simulated ships composed with simulated sea, in dB over the local mean."""

from collections.abc import Sequence

import cv2
import numpy as np

from sartrain.simulation.networks import CLASSIFIER_CHIP_SIZE, HULL_CHIP_SIZE, MIN_PEAK_CONTRAST_DB
from sartrain.simulation.response import PIXEL_SIZE_M
from sartrain.simulation.sea import SeaSimulator
from sartrain.simulation.ships import IMAGE_SIZE, LOOK_COUNT, SimulatedShip, sample_peak_contrasts

SHIPS_PER_KM2 = 1 / 50  # the prior of the classifier's probability
PATCH_SIZE = 256
PEAK_WINDOW = 9
BAND_MASKS, BAND_PROBABILITIES = ((True, True), (True, False), (False, True)), (0.65, 0.25, 0.1)
NEIGHBOUR_PROBABILITY, LAND_PROBABILITY, ROTATION_PROBABILITY = 0.1, 0.06, 0.25
MAX_ROTATION_DEG = 15  # between a map grid and the track, outside the polar regions


def _crop_square(power: np.ndarray, row: int, column: int, size: int) -> np.ndarray:
    return power[:, row - size // 2 : row + size // 2, column - size // 2 : column + size // 2]


def _crop_sea(rng: np.random.Generator, patches: Sequence[np.ndarray], size: int) -> np.ndarray:
    row, column = rng.integers(size // 2, PATCH_SIZE - size // 2, 2)
    return _crop_square(patches[int(rng.integers(len(patches)))], row, column, size).copy()


def add_ship(rng: np.random.Generator, power: np.ndarray, ship: SimulatedShip, offset: Sequence[int]) -> None:
    """Add `ship` to (2, S, S) `power` in place, with its centre `offset` (x, y) pixels from the array's."""
    size, gains = power.shape[1], 10 ** (sample_peak_contrasts(rng, ship) / 20)
    left, top = ((size - IMAGE_SIZE) // 2 + shift for shift in offset)
    sea = power[:, max(top, 0) : max(top + IMAGE_SIZE, 0), max(left, 0) : max(left + IMAGE_SIZE, 0)]
    visible = ship.amplitude[:, max(-top, 0) :, max(-left, 0) :][:, : sea.shape[1], : sea.shape[2]]
    amplitude = visible * gains.astype(np.float32)[:, None, None]
    # The fields add coherently, so the power has a cross term whose variance falls with the look count.
    coherence = (rng.random(sea.shape, np.float32) - 0.5) * (6 / LOOK_COUNT) ** 0.5
    sea += amplitude * (amplitude + 2 * np.sqrt(sea) * coherence)


def _add_neighbour(
    rng: np.random.Generator, power: np.ndarray, ship: SimulatedShip, ships: Sequence[SimulatedShip]
) -> None:
    """With `NEIGHBOUR_PROBABILITY`, add one of `ships` where its hull does not touch that of the central `ship`."""
    if rng.random() < NEIGHBOUR_PROBABILITY:
        neighbour, bearing = ships[int(rng.integers(len(ships)))], rng.uniform(0, 2 * np.pi)
        clearance_m = sum(hull.length_m / 2 * abs(np.cos(hull.heading - bearing)) for hull in (ship, neighbour))
        distance = clearance_m / PIXEL_SIZE_M + rng.uniform(9, 22)
        add_ship(rng, power, neighbour, [round(distance * np.cos(bearing)), round(distance * np.sin(bearing))])


def _sample_band_mask(rng: np.random.Generator) -> np.ndarray:
    return np.array(BAND_MASKS[rng.choice(len(BAND_MASKS), p=BAND_PROBABILITIES)])


def _convert_to_chip(rng: np.random.Generator, power: np.ndarray, band_mask: np.ndarray) -> np.ndarray:
    """Return `power` in dB, with NaN in the missing bands and sometimes beyond a straight coast."""
    chip = 10 * np.log10(np.maximum(power, 1e-3))
    chip[~band_mask] = np.nan
    if rng.random() < LAND_PROBABILITY:
        steps, bearing = np.arange(chip.shape[1]) - chip.shape[1] / 2, rng.uniform(0, 2 * np.pi)
        is_land = steps * np.cos(bearing) + steps[:, None] * np.sin(bearing) > rng.uniform(0.1, 0.5) * len(steps)
        chip[:, is_land & (np.nanmax(chip, axis=0) < 10)] = np.nan
    return chip


def create_hull_example(
    rng: np.random.Generator, ships: Sequence[SimulatedShip], patches: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a chip, and its log length, log beam, cosine and sine of twice the heading, and centre x and y."""
    ship, power = ships[int(rng.integers(len(ships)))], _crop_sea(rng, patches, HULL_CHIP_SIZE)
    offset = rng.normal(0, 1 + ship.length_m / 130, 2).round().clip(-7, 7).astype(int)
    add_ship(rng, power, ship, offset.tolist())
    _add_neighbour(rng, power, ship, ships)
    linear: np.ndarray = np.diag(rng.choice([-1.0, 1.0], 2))
    if rng.random() < ROTATION_PROBABILITY:
        linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-1, 1) * MAX_ROTATION_DEG, 1)[:, :2] @ linear
    centre = np.full(2, (HULL_CHIP_SIZE - 1) / 2)
    matrix = np.column_stack([linear, centre - linear @ centre])
    power = np.stack([cv2.warpAffine(band, matrix, band.shape, borderMode=cv2.BORDER_REFLECT) for band in power])
    power *= rng.lognormal(0, 0.15, (2, 1, 1)).astype(np.float32)  # the error of the local mean
    x, y = linear @ [np.cos(ship.heading), np.sin(ship.heading)]
    targets = [np.log(ship.length_m), np.log(ship.beam_m), x * x - y * y, 2 * x * y, *linear @ offset]
    return _convert_to_chip(rng, power, _sample_band_mask(rng)), np.array(targets, np.float32)


def find_peaks(power: np.ndarray, margin: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, columns and contrasts in dB of the candidates that lie `margin` pixels inside (C, H, W) power.

    A candidate is a local maximum of the 3×3 mean that reaches `MIN_PEAK_CONTRAST_DB` in some band.
    """
    contrast: np.ndarray = np.stack([cv2.blur(band, (3, 3)) for band in power]).max(axis=0)
    is_peak = contrast >= cv2.dilate(contrast, np.ones((PEAK_WINDOW, PEAK_WINDOW), np.uint8))
    is_peak &= contrast >= 10 ** (MIN_PEAK_CONTRAST_DB / 10)
    rows, columns = (indices + margin for indices in is_peak[margin:-margin, margin:-margin].nonzero())
    return rows, columns, 10 * np.log10(contrast[rows, columns])


def _get_keep_probabilities(contrasts_db: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sampling rates of sea peaks and of ships. Faint sea peaks and bright ships are plentiful and easy."""
    return np.minimum(10 ** ((contrasts_db - 12) / 5), 1), np.interp(contrasts_db, (14, 20), (1, 0.2))


def create_classifier_examples(
    sea: SeaSimulator, ships: Sequence[SimulatedShip], patch_count: int, ship_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return candidate chips, whether each is a ship, and the offsets that sampling adds to their log odds.

    The negatives are the candidates of `patch_count` sea patches, and some of the sidelobes of the ships. A model
    that is trained on its logit plus the offset has the log odds of a sea with `SHIPS_PER_KM2`.
    """
    rng, margin = sea.rng, CLASSIFIER_CHIP_SIZE // 2
    chips, is_ship, contrasts = [], [], []
    patches: list[np.ndarray] = []

    def add_examples(power: np.ndarray, band_mask: np.ndarray, peaks: Sequence[np.ndarray], label: bool) -> None:
        is_kept = rng.random(len(peaks[2])) < _get_keep_probabilities(peaks[2])[label]
        for row, column, contrast in zip(*(values[is_kept] for values in peaks), strict=True):
            chip = _convert_to_chip(rng, _crop_square(power, row, column, CLASSIFIER_CHIP_SIZE), band_mask)
            chips.append(chip.astype(np.float16))
            is_ship.append(label)
            contrasts.append(contrast)

    for _ in range(patch_count):
        power, band_mask = sea.simulate_patch(PATCH_SIZE), _sample_band_mask(rng)
        add_examples(power, band_mask, find_peaks(power[band_mask], margin), False)
        patches = [*patches[-500:], power]
    for _ in range(ship_count):
        ship, band_mask = ships[int(rng.integers(len(ships)))], _sample_band_mask(rng)
        power = _crop_sea(rng, patches, IMAGE_SIZE + CLASSIFIER_CHIP_SIZE)
        add_ship(rng, power, ship, (0, 0))
        peaks = rows, columns, peak_contrasts = find_peaks(power[band_mask], margin)
        positions = (columns + 1j * rows - (1 + 1j) * (power.shape[1] - 1) / 2) * np.exp(-1j * ship.heading)
        along_m, across_m = np.abs([positions.real, positions.imag]) * PIXEL_SIZE_M
        hull_distances_m = np.hypot((along_m - ship.length_m / 2).clip(0), (across_m - ship.beam_m / 2).clip(0))
        on_hull = np.flatnonzero(hull_distances_m < 40)
        if len(on_hull):
            strongest = on_hull[[peak_contrasts[on_hull].argmax()]]
            is_sidelobe = (hull_distances_m > 60) & (peak_contrasts < peak_contrasts[strongest] - 12)
            # Without its source in the chip, a sidelobe would look like a faint ship.
            is_sidelobe &= np.abs(positions - positions[strongest]) < margin - 2
            add_examples(power, band_mask, [values[is_sidelobe] for values in peaks], False)
            _add_neighbour(rng, power, ship, ships)
            add_examples(power, band_mask, [values[strongest] for values in peaks], True)

    sea_km2 = patch_count * ((PATCH_SIZE - 2 * margin) * PIXEL_SIZE_M / 1000) ** 2
    sea_rates, ship_rates = _get_keep_probabilities(np.array(contrasts))
    offsets = np.log(ship_count / SHIPS_PER_KM2 * ship_rates / (sea_km2 * sea_rates))
    return np.stack(chips), np.array(is_ship), offsets.astype(np.float32)
