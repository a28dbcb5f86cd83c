import csv

import numpy as np
import pytest
import rasterio
from scipy.special import expit

from sartrain.simulation.networks import compute_ship_logits, estimate_hull_dimensions
from tests.support import run_command


def create_sea_chips(count, size=48):
    return 10 * np.log10(np.random.default_rng(0).gamma(4.4, 1 / 4.4, (count, 2, size, size)).astype(np.float32))


def read_centred_chip(path, size=48):
    """Return a ship's chip in dB over its border. The padding is the sea's mean, so the file's size is not a cue."""
    with rasterio.open(path) as file:
        power = np.square(file.read(), dtype=np.float32).clip(1)
    border = np.concatenate([power[:, :2], power[:, -2:]], axis=2).reshape(2, -1)
    padded = np.pad(power / np.median(border, axis=1)[:, None, None], ((0, 0), (size, size), (size, size)))
    top, left = ((side - size) // 2 for side in padded.shape[1:])
    chip = padded[:, top : top + size, left : left + size]
    return np.where(chip > 0, 10 * np.log10(chip.clip(1e-3)), create_sea_chips(1)[0])


def test_hull_dimensions_of_real_ships_match_ais(real_data):
    chips, dimensions = [], []
    for table in sorted(real_data.glob("opensarship/*/ships.csv")):
        for row in csv.DictReader(table.read_text().splitlines()):
            if row["length_m"] and row["beam_m"]:
                chips.append(read_centred_chip(table.parent / "chips" / row["chip"]))
                dimensions.append((float(row["length_m"]), float(row["beam_m"])))
    hulls, (lengths_m, beams_m) = estimate_hull_dimensions(np.stack(chips)), np.transpose(dimensions)
    assert len(chips) > 100 and abs(hulls.length_m - lengths_m).mean() < 15.5 and abs(hulls.beam_m - beams_m).mean() < 4


@pytest.mark.parametrize("missing_bands", [[], [0], [1]])
def test_classifier_separates_a_bright_target_from_speckle(missing_bands):
    chips = create_sea_chips(2)
    chips[0, :, 23:26, 23:26], chips[1, :, 24, 24] = 20, 8
    chips[:, missing_bands] = np.nan
    target_probability, speckle_probability = expit(compute_ship_logits(chips))
    assert target_probability > 0.9 and speckle_probability < 0.1


def test_outputs_do_not_depend_on_the_batch_or_the_border():
    chips = create_sea_chips(70, size=64)
    np.testing.assert_allclose(compute_ship_logits(chips)[-1], compute_ship_logits(chips[-1:, :, 16:48, 16:48]), 1e-4)
    expected = estimate_hull_dimensions(chips[-1:, :, 8:56, 8:56]).length_m
    np.testing.assert_allclose(estimate_hull_dimensions(chips).length_m[-1], expected, rtol=1e-4)


def test_empty_batch_gives_empty_outputs_and_small_chips_are_rejected():
    assert (
        compute_ship_logits(create_sea_chips(0)).shape
        == estimate_hull_dimensions(create_sea_chips(0)).beam_m.shape
        == (0,)
    )
    with pytest.raises(ValueError, match="S >= 48"):
        estimate_hull_dimensions(create_sea_chips(1, size=32))


def test_networks_run_without_torch():
    program = (
        "import sys, numpy; from sartrain.simulation.networks import *; chips = numpy.zeros((1, 2, 48, 48));"
        "compute_ship_logits(chips); estimate_hull_dimensions(chips); print(*sys.modules)"
    )
    assert {"torch", "onnxruntime"} & set(run_command("python", "-c", program).split()) == {"onnxruntime"}
