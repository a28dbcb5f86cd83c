import numpy as np
import pytest
import torch
from torchvision import ops

from sarprep.geometry.boxes import clip_boxes, compute_areas, compute_iou, find_intersecting_pairs
from sarprep.geometry.nms import compute_nms_mask
from sarprep.geometry.oriented import convert_boxes_to_corners


def create_boxes(seed, count):
    rng = np.random.default_rng(seed)
    origins = rng.integers(0, 100, (count, 2))  # integers, so that many boxes touch
    return np.hstack([origins, origins + rng.integers(1, 30, (count, 2))]).astype(np.float32)


def test_iou_and_clipping_match_torchvision():
    first, second = create_boxes(0, 40), create_boxes(1, 40)
    expected = ops.box_iou(torch.tensor(first), torch.tensor(second)).numpy()
    np.testing.assert_allclose(compute_iou(first[:, None], second), expected, atol=1e-6)
    np.testing.assert_allclose(compute_iou(first, second), expected.diagonal(), atol=1e-6)
    clipped = ops.clip_boxes_to_image(torch.tensor(first), (50, 70))
    assert np.array_equal(clip_boxes(first, np.array([0, 0, 70, 50])), clipped)
    assert np.array_equal(compute_areas(clipped.numpy()), ops.box_area(clipped))


@pytest.mark.parametrize("count", [0, 30, 700], ids=["empty", "dense", "indexed"])
def test_find_intersecting_pairs_matches_the_iou_matrix(count):
    first, second = create_boxes(0, count), create_boxes(1, 600)
    second[5] = np.nan
    expected = (ops.box_iou(torch.tensor(first), torch.tensor(second)) > 0).numpy().nonzero()
    assert np.array_equal(find_intersecting_pairs(first, second), expected)


@pytest.mark.parametrize("count", [0, 100, 600])
def test_nms_matches_torchvision(count):
    boxes, labels = create_boxes(2, count), np.arange(count) % 2
    expected = ops.batched_nms(torch.tensor(boxes), -torch.arange(float(count)), torch.tensor(labels), 0.3001).tolist()
    for shapes in (boxes, convert_boxes_to_corners(boxes)):
        assert np.flatnonzero(compute_nms_mask(shapes, labels, 0.3001)).tolist() == expected
