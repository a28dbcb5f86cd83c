import functools

import cv2
import numpy as np
import pytest
import torch
from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D
from scipy import ndimage
from skimage.feature import hog

import sarprep
from sarprep.features import compute, scattering
from sarprep.features.compute import FILTERS, compute_feature
from sarprep.features.registry import FEATURES
from tests.support import create_speckled_image, format_voc, write_file


def compute_image_feature(name, image):
    return compute_feature(name, torch.from_numpy(image)[None, None])[0].float().numpy()


@functools.cache
def get_kymatio_transform(shape):
    return ScatteringTorch2D(2, shape)


def compute_max_channel_error(actual, image):
    expected = get_kymatio_transform(image.shape)(torch.tensor(image, dtype=torch.float32)).numpy()
    assert actual.shape == expected.shape
    actual, expected = actual[:, 5:-5, 5:-5], expected[:, 5:-5, 5:-5]
    return (np.linalg.norm(actual - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))).max()


def compute_reference_gre(image):
    offsets = np.arange(-4, 5)
    weights = np.exp(-(abs(offsets)[:, None] + abs(offsets)) / 2)

    def compute_mean(half):
        return ndimage.correlate(image / 255, weights * half / (weights * half).sum(), mode="mirror") + 1e-4

    following, preceding = offsets > 0, offsets < 0
    return np.hypot(
        np.log(compute_mean(following) / compute_mean(preceding)),
        np.log(compute_mean(following[:, None]) / compute_mean(preceding[:, None])),
    )


@pytest.mark.parametrize("size", [(96, 96), (97, 102), (99, 80)])
@pytest.mark.parametrize("bf16", [False, True])
def test_wst_equals_kymatio(size, bf16, monkeypatch):
    monkeypatch.setattr(scattering, "supports_bf16", lambda _: bf16)
    image = create_speckled_image(1, *size)[0]
    assert compute_max_channel_error(compute_image_feature("wst", image), image / 255) < 0.02


def test_batched_wst_matches_kymatio():
    images = np.stack([create_speckled_image(seed, 96, 96)[0] for seed in range(3)]) / np.float32(255)
    for actual, image in zip(scattering.compute_wst(torch.from_numpy(images)[:, None]), images, strict=True):
        assert compute_max_channel_error(actual.numpy(), image) < 0.015


def test_wst_of_a_constant_image_is_its_mean():
    actual = scattering.compute_wst(torch.ones(1, 1, 32, 40))[0]
    assert (actual[0] - 1).abs().max() < 1e-5 and actual[1:].max() < 1e-4


def test_gre_wst_is_the_scattering_of_gre():
    image = create_speckled_image(1, 96, 96)[0]
    assert compute_max_channel_error(compute_image_feature("gre-wst", image), compute_reference_gre(image)) < 0.02


def test_wst_is_independent_of_the_strip_size(monkeypatch):
    image = torch.rand(2, 1, 203, 90)
    expected = scattering.compute_wst(image)
    monkeypatch.setattr(scattering, "STRIP_PIXELS", 1)
    torch.testing.assert_close(scattering.compute_wst(image), expected, rtol=0.008, atol=0)


def test_stored_wst_of_real_tiles_meets_the_error_and_size_limits(real_data, tmp_path):
    hrsid = sorted((real_data / "hrsid/HRSID_JPG/JPEGImages").iterdir())
    for file in (real_data / "lsssdd/tiles/01_2_17.jpg", real_data / "lsssdd/tiles/01_1_2.jpg", hrsid[3]):
        write_file(tmp_path / "tiles" / file.name, file.read_bytes())
        write_file(tmp_path / "tiles" / f"{file.stem}.xml", format_voc([("ship", (1, 1, 9, 9))]))
    cache = sarprep.build(source=tmp_path / "tiles")
    for sample in cache:
        assert (
            compute_max_channel_error(sample.feature("wst")[:, 50:90, 50:90], sample.image[200:360, 200:360] / 255)
            < 0.02
        )
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/**/*") if path.is_file()) < 3 * 4.5e6


def test_gre_matches_its_definition_and_is_gain_invariant():
    image = create_speckled_image(2, 41, 53)[0] // 2 + 1
    np.testing.assert_allclose(
        compute_image_feature("gre", image)[0], compute_reference_gre(image), rtol=0.017, atol=1e-4
    )
    np.testing.assert_allclose(
        compute_image_feature("gre", image * 1.5), compute_image_feature("gre", image), rtol=0.035, atol=2e-3
    )


@pytest.mark.parametrize("size", [(48, 64), (43, 61)])
def test_hog_equals_scikit_image(size):
    image = create_speckled_image(3, *size)[0]
    image[:16, :16] = 7
    expected = hog(image / 255, 9, (8, 8), (1, 1), block_norm="L2", feature_vector=False)[:, :, 0, 0]
    np.testing.assert_allclose(compute_image_feature("hog", image), expected.transpose(2, 0, 1), atol=3e-3)


def test_canny_is_opencv_after_a_blur():
    image = create_speckled_image(3)[0]
    expected = cv2.Canny(cv2.GaussianBlur(image, (0, 0), 1.4), 50, 150) > 0
    assert expected.any() and np.array_equal(compute_image_feature("canny", image)[0], expected)


def test_haar_is_differences_of_box_means():
    image = create_speckled_image(4, 43, 61)[0]
    padded, actual = np.pad(image / 255, 2, "reflect"), compute_image_feature("haar", image)
    for row, column in np.ndindex(actual.shape[1:]):
        window = padded[4 * row : 4 * row + 8, 4 * column : 4 * column + 8]
        expected = [
            window[:, 4:].mean() - window[:, :4].mean(),
            window[4:].mean() - window[:4].mean(),
            window[:, 2:6].mean() - window[:, [0, 1, 6, 7]].mean(),
            window[2:6].mean() - window[[0, 1, 6, 7]].mean(),
            (window[:4, :4].mean() + window[4:, 4:].mean() - window[:4, 4:].mean() - window[4:, :4].mean()) / 2,
        ]
        np.testing.assert_allclose(actual[:, row, column], expected, rtol=0.009, atol=1e-6)


@pytest.mark.parametrize("name", FEATURES)
def test_smallest_black_image_gives_finite_values_of_the_declared_shape(name):
    actual = compute_image_feature(name, np.zeros((8, 13), np.uint8))
    assert actual.shape == FEATURES[name].get_shape(8, 13) and np.isfinite(actual).all()


@pytest.mark.parametrize("name", sorted(FILTERS.keys() - {"canny"}))
def test_features_stay_on_their_device(name):
    actual = compute_feature(name, torch.empty(2, 1, 64, 96, device="meta"))
    assert actual.is_meta and actual.shape[1:] == FEATURES[name].get_shape(64, 96)


@pytest.mark.parametrize("name", FEATURES)
def test_feature_is_independent_of_the_strip_size(name, monkeypatch):
    image = torch.from_numpy(np.random.default_rng(0).rayleigh(40, (1, 1, 411, 50)).clip(0, 255).round()).float()
    expected = compute.compute_feature(name, image)
    monkeypatch.setattr(compute, "STRIP_PIXELS", 1000)
    actual = compute.compute_feature(name, image)
    assert actual.shape == expected.shape and (actual != expected).float().mean() < 0.01
    torch.testing.assert_close(actual, expected, rtol=0.07, atol=1e-4)
