import cv2
import torch
from torchvision import ops
from torchvision.models.detection import _utils

from sarprep.geometry.oriented import fit_rectangles


def create_random_boxes(*shape, spread=100):
    corners = torch.rand(*shape, 2) * spread
    return torch.cat([corners, corners + 4 + 30 * torch.rand(*shape, 2)], dim=-1)


def match_with_torchvision(anchors, ground_truth, high, low, allow_low_quality_matches=True):
    if not len(ground_truth):
        return torch.full((len(anchors),), -1)
    return _utils.Matcher(high, low, allow_low_quality_matches)(ops.box_iou(ground_truth, anchors))


def create_oriented_box(x, y, length, beam, degrees):
    return fit_rectangles(cv2.boxPoints(((x, y), (length, beam), degrees))[None])[0]
