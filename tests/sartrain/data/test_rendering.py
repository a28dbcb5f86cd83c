import numpy as np
import pytest
import torch
from scipy import ndimage

from sartrain.data.rendering import add_speckle, blur_images, create_noise


@pytest.mark.parametrize("looks", [1, 4])
def test_speckle_preserves_mean_power_and_has_the_stated_looks(looks):
    sea, strength = torch.full((1, 300, 300), 60.0), torch.tensor([looks**-0.5])
    power = add_speckle(sea, strength, create_noise(0, sea.device), torch.tensor([[0.9, 0.3]]), 1).square()
    assert power.mean() == pytest.approx(3600, rel=0.02)
    assert power.mean() ** 2 / power.var() == pytest.approx(looks, rel=0.06)


def test_blur_equals_scipy_gaussian_filter():
    images, sigmas = np.random.default_rng(0).uniform(0, 255, (3, 40, 50)).astype(np.float32), (0, 0.6, 1.5)
    expected = [ndimage.gaussian_filter(*pair, mode="mirror", radius=4) for pair in zip(images, sigmas, strict=True)]
    np.testing.assert_allclose(blur_images(torch.tensor(images), torch.tensor(sigmas), 1.5), expected, atol=1e-3)
