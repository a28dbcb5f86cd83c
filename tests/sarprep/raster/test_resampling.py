import cv2
import numpy as np
import pytest

from sarprep.geometry.windows import Window
from sarprep.products.opening import open_raster
from sarprep.raster.resampling import ResampledRaster, compute_pixel_zoom
from tests.sarprep.raster.support import VH, VV, get_full_window, write_bands


@pytest.mark.parametrize("zoom", [(0.25, 0.25), (0.37, 0.37), (2, 2), (3.3, 0.5)])
def test_resampling_preserves_centroid_and_total_power(zoom):
    rows, columns = np.indices((400, 600)) + 0.5
    power = (1 + 500 * np.exp(-((columns - 411) ** 2 + (rows - 222) ** 2) / 200)).astype("f4")
    with open_raster(power, units="power") as source:
        raster = ResampledRaster(source, np.array(zoom))
        top, left = raster.height // 3, raster.width // 3
        (excess,) = raster.read_power(Window(top, left, raster.height - top, raster.width - left)) - 1
    moments = cv2.moments(excess)
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5 + (left, top)
    assert centroid / zoom == pytest.approx([411, 222], abs=0.5)
    assert excess.sum() / np.prod(zoom) == pytest.approx((power - 1).sum(), rel=0.02)


def test_downsampling_averages_the_power_of_each_band():
    expected = np.reshape([VV, VH], (2, 12, 4, 16, 4)).mean(axis=(2, 4))
    with open_raster(write_bands([VH, VV], ("VH", "VV")), units="power") as source:
        raster = ResampledRaster(source, np.array([0.25, 0.25]))
        window = get_full_window(raster)
        np.testing.assert_allclose(raster.read_power(window), expected, rtol=1e-5)
        np.testing.assert_allclose(raster.select_bands(["VH"]).read_power(window), expected[1:], rtol=1e-5)


@pytest.mark.parametrize(
    ("pixel_size", "expected"), [((12, 13), (1, 1)), ((7.9, 10), (0.79, 1)), ((40, 40), (4, 4)), ((100, 50), (4, 2))]
)
def test_compute_pixel_zoom(pixel_size, expected):
    assert compute_pixel_zoom(10, np.array(pixel_size)) == pytest.approx(expected)
