import pytest
import torch
from torchvision import ops

from sartrain.ops import nms
from tests.sartrain.ops.support import create_random_boxes


@pytest.mark.parametrize("seed", range(5))
def test_on_device_nms_equals_greedy_nms(seed):
    torch.manual_seed(seed)
    dense_boxes, valid = create_random_boxes(3, 1000, spread=40), torch.rand(3, 1000) < 0.9
    for threshold in (0.3, 0.7):
        assert torch.equal(
            nms.compute_nms_mask_on_device(dense_boxes, valid, threshold),
            nms.compute_nms_mask(dense_boxes, valid, threshold),
        )


def test_nms_resolves_long_suppression_chain():
    chain = (torch.arange(101.0)[:, None] * torch.tensor([2, 0, 2, 0]) + torch.tensor([0, 0, 10, 10]))[None]
    keep = nms.compute_nms_mask(chain, torch.ones(1, 101, dtype=torch.bool), 0.6)
    assert torch.equal(keep[0], torch.arange(101) % 2 == 0)


@pytest.mark.parametrize("max_boxes", [0, 150, 10_000])
def test_joint_nms_equals_nms_of_each_image(max_boxes, monkeypatch):
    torch.manual_seed(0)
    dense_boxes = create_random_boxes(6, 100, spread=40) - 20
    valid = torch.rand(6, 100) < torch.tensor([[0, 1, 0.5, 0, 0.2, 1]]).T
    expected = torch.cat([nms.compute_nms_mask(dense_boxes[[index]], valid[[index]], 0.3) for index in range(6)])
    monkeypatch.setitem(nms.MAX_JOINT_BOXES, "cpu", max_boxes)
    assert torch.equal(nms.compute_nms_mask(dense_boxes, valid, 0.3), expected) and 0 < expected.sum() < valid.sum()
    assert not nms.compute_nms_mask(dense_boxes, torch.zeros_like(valid), 0.3).any()


def test_selection_drops_non_finite_boxes_and_scores():
    candidates = torch.tensor([[[0, 0, torch.nan, 9], [0, 0, torch.inf, 9], [20, 0, 29, 9], [0, 0, 9, 9]]])
    selected = nms.select_detections(candidates, torch.tensor([[[0.9], [0.8], [torch.nan], [0.5]]]), 0.1, 0.5, 2)
    assert selected.scores.tolist() == [[0.5, 0]] and selected.boxes[0, 0].tolist() == [0, 0, 9, 9]


def test_selection_equals_torchvision_batched_nms():
    torch.manual_seed(0)
    actual, scores = create_random_boxes(1, 200, spread=40), torch.rand(1, 200, 3)
    rows, labels = (scores[0] >= 0.3).nonzero().T
    kept = ops.batched_nms(actual[0, rows], scores[0, rows, labels], labels, 0.5)[:100]
    selected = nms.select_detections(actual, scores, 0.3, 0.5, 100)
    assert torch.equal(selected.boxes[0], actual[0, rows[kept]]) and torch.equal(selected.labels[0], labels[kept])
