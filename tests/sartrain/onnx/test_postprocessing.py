import numpy as np
import torch

from sarprep.geometry.oriented import compute_polygon_iou, fit_rectangles
from sartrain.onnx.postprocessing import compute_rectangle_iou
from tests.support import create_rectangles


def test_rectangle_iou_matches_shapely():
    corners = fit_rectangles(create_rectangles(0, 40))
    is_off_diagonal = ~np.eye(40, dtype=bool)
    np.testing.assert_allclose(
        compute_rectangle_iou(torch.tensor(corners))[is_off_diagonal],
        compute_polygon_iou(corners, corners)[is_off_diagonal],
        atol=1e-4,
    )
