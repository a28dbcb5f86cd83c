import torch
from torchvision import ops
from torchvision.models.detection import _utils

from sartrain.ops import boxes
from sartrain.ops.iou_losses import compute_ciou_loss, compute_giou_loss
from tests.sartrain.ops.support import create_random_boxes


def test_box_coding_and_iou_losses_match_torchvision():
    torch.manual_seed(0)
    first, second = create_random_boxes(50, spread=30), create_random_boxes(50, spread=30)
    deltas = _utils.BoxCoder((10, 10, 5, 5)).encode_single(first, second)
    torch.testing.assert_close(boxes.encode_boxes(first, second, (0.1, 0.2)), deltas, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(boxes.decode_boxes(deltas, second, (0.1, 0.2)), first, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(boxes.compute_iou(first[:, None], second), ops.box_iou(first, second))
    torch.testing.assert_close(compute_giou_loss(first, second), ops.generalized_box_iou_loss(first, second))
    torch.testing.assert_close(compute_ciou_loss(first, second), ops.complete_box_iou_loss(first, second))
