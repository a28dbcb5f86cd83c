import numpy as np
import pytest
import torch

from sarprep.geometry.oriented import fit_rectangles
from sartrain.ops.oriented import Gaussians, compute_oriented_loss
from tests.sartrain.ops.support import create_oriented_box
from tests.support import create_rectangles


def compute_pair_loss(first, second):
    return float(
        compute_oriented_loss(*(Gaussians.from_corners(torch.tensor(corners)[None]) for corners in (first, second)))
    )


@pytest.mark.parametrize("beam", [8, 38, 40])
def test_loss_is_continuous_in_angle(beam):
    for angle in (0, 45, 90):
        losses = np.array(
            [
                compute_pair_loss(create_oriented_box(0, 0, 40, beam, a), create_oriented_box(0, 0, 40, beam, angle))
                for a in np.arange(-200, 200, 0.5)
            ]
        )
        assert np.abs(np.diff(losses)).max() < 0.04 and losses[400 + 2 * angle] < 0.02 and losses.max() > 0.1
    assert compute_pair_loss(create_oriented_box(0, 0, 40.1, 40, 30), create_oriented_box(0, 0, 40, 40.1, 30)) < 0.02


def test_gaussians_round_trip_to_canonical_corners():
    expected = fit_rectangles(
        np.concatenate([create_rectangles(0, 200), [create_oriented_box(9, 9, 30.5, 30, a) for a in range(3, 180, 7)]])
    )
    np.testing.assert_allclose(Gaussians.from_corners(torch.tensor(expected)).compute_corners(), expected, atol=0.02)
