import cv2
import numpy as np
import pytest
import shapely

from sarprep.geometry.oriented import compute_polygon_iou, fit_enclosing_rectangles, fit_rectangles, measure_rectangles
from tests.support import create_rectangles


@pytest.mark.parametrize("seed", range(5))
def test_polygon_iou_matches_opencv(seed):
    first, second = create_rectangles(seed, 20), create_rectangles(seed + 100, 15)
    intersections = np.array([[cv2.intersectConvexConvex(a, b)[0] for b in second] for a in first])
    areas = [np.array([cv2.contourArea(corners) for corners in group]) for group in (first, second)]
    expected = intersections / (areas[0][:, None] + areas[1] - intersections)
    assert (expected > 0).mean() > 0.1
    np.testing.assert_allclose(compute_polygon_iou(first, second), expected, atol=1e-4)


def test_fit_rectangles_normalizes_the_corner_order():
    expected = fit_rectangles(corners := create_rectangles(0, 50))
    for permuted in (corners[:, ::-1], np.roll(corners, 1, axis=1), np.roll(corners[:, ::-1], 2, axis=1)):
        np.testing.assert_allclose(fit_rectangles(permuted), expected, atol=1e-3)
    length, beam, _ = measure_rectangles(expected)
    assert (length >= beam).all() and (expected[:, 1, 0] >= expected[:, 0, 0]).all()
    assert shapely.is_ccw(shapely.linearrings(expected)).all()  # which is clockwise where y points down
    assert compute_polygon_iou(expected, corners).diagonal() == pytest.approx(1, abs=1e-4)


def test_measure_rectangles_of_a_diagonal_box():
    corners = fit_rectangles(np.array([[[0, 30], [30, 0], [34, 4], [4, 34]]]))
    assert np.ravel(measure_rectangles(corners)) == pytest.approx([30 * 2**0.5, 4 * 2**0.5, 45], abs=1e-3)


def test_enclosing_rectangle_has_the_minimum_area():
    polygons = np.random.default_rng(0).normal(50, (20, 5), (30, 9, 2))
    corners = fit_enclosing_rectangles([[points.ravel().tolist()] for points in polygons])
    expected = shapely.area(shapely.oriented_envelope(shapely.multipoints(polygons)))
    np.testing.assert_allclose(shapely.area(shapely.polygons(corners)), expected, rtol=1e-3)
    assert np.isnan(fit_enclosing_rectangles([[], [[0, 0, 1, 1, 2, 2]]])).all()


def test_rectangle_with_rounded_corners_keeps_its_beam():
    rectangles = create_rectangles(1, 200)
    fitted = fit_enclosing_rectangles([[corners.round().ravel().tolist()] for corners in rectangles])
    beam_errors = measure_rectangles(fitted)[1] - measure_rectangles(fit_rectangles(rectangles))[1]
    assert beam_errors.mean() == pytest.approx(0, abs=0.1)
