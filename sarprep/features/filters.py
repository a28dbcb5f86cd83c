"""GRE, HOG, Canny and Haar. Each maps (N, 1, H, W) images in 0..1 to (N, C, H // stride, W // stride)."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sarprep.features.registry import FEATURES


def pad_by_reflection(images: Tensor, margin: int) -> Tensor:
    """Pad `images` by `margin`, reflecting repeatedly if they are smaller than that."""
    while margin:
        step = min(margin, min(images.shape[-2:]) - 1)
        images, margin = functional.pad(images, [step] * 4, mode="reflect"), margin - step
    return images


def compute_gre(images: Tensor) -> Tensor:
    """Return the gradient by ratio: log ratios of the weighted means on opposite sides of each pixel."""
    parameters = FEATURES["gre"].parameters
    radius = int(parameters["radius"])
    weight = {step: math.exp(-abs(step) / parameters["decay"]) for step in range(-radius, radius + 1)}
    half = range(1, radius + 1)
    # Normalization cancels in the ratio, so sums replace means and the floor is added to each pixel.
    padded = pad_by_reflection(images, radius).add_(parameters["floor"])

    def compute_weighted_sum(values: Tensor, axis: int, steps: list[int]) -> Tensor:
        shifted = [values.narrow(axis, radius + step, values.shape[axis] - 2 * radius) for step in steps]
        relative = [weight[step] / weight[steps[0]] for step in steps]
        total = torch.add(shifted[0], shifted[1], alpha=relative[1])
        for term, factor in zip(shifted[2:], relative[2:], strict=True):
            total.add_(term, alpha=factor)
        return total

    def compute_log_ratio(ratio_axis: int, smoothing_axis: int) -> Tensor:
        smoothed = compute_weighted_sum(padded, smoothing_axis, list(weight))
        preceding = compute_weighted_sum(smoothed, ratio_axis, [-step for step in half])
        return compute_weighted_sum(smoothed, ratio_axis, list(half)).div_(preceding).log_()

    horizontal, vertical = compute_log_ratio(3, 2), compute_log_ratio(2, 3)
    return horizontal.square_().addcmul_(vertical, vertical).sqrt_()


def compute_hog(images: Tensor) -> Tensor:
    """Return histograms of unsigned gradient orientation, each cell scaled to unit length."""
    bins, cell = (int(FEATURES["hog"].parameters[name]) for name in ("orientations", "cell"))
    count, rows, columns = len(images), images.shape[2] // cell, images.shape[3] // cell
    padded = pad_by_reflection(images, 1)[:, 0, : rows * cell + 2, : columns * cell + 2]
    down = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    right = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    magnitude = down.square().addcmul_(right, right).sqrt_()
    # The arctangent of the slope lies within 90 degrees of zero; negative bins wrap around.
    slope = down.div_(right).nan_to_num_()
    orientation = slope.atan_().mul_(bins / math.pi).floor_()
    orientation.add_(orientation.clamp(-1, 0), alpha=-bins)
    histograms = images.new_zeros(count, rows, columns, cell, bins)
    index, values = (
        tensor.view(count, rows, cell, columns, cell).transpose(2, 3) for tensor in (orientation.long(), magnitude)
    )
    cells = histograms.scatter_add_(4, index, values).sum(3) / cell**2
    return (cells * (cells.square().sum(3, keepdim=True) + 1e-10).rsqrt()).permute(0, 3, 1, 2)


def compute_canny(images: Tensor) -> Tensor:
    """Return OpenCV's edges as 0 or 1. Hysteresis is sequential, so this one runs on the CPU."""
    import cv2

    parameters = FEATURES["canny"].parameters
    grey = images[:, 0].mul(255).round_().byte().cpu().numpy()
    blurred = (cv2.GaussianBlur(image, (0, 0), parameters["sigma"]) for image in grey)
    edges = np.stack([cv2.Canny(image, parameters["low"], parameters["high"]) for image in blurred])
    return torch.from_numpy(edges > 0).to(images)[:, None]


@cache
def _make_haar_templates(window: int, device: torch.device) -> Tensor:
    flat = torch.ones(window)
    edge, line = (
        torch.tensor(quarters).repeat_interleave(window // 4) for quarters in ([-1.0, -1, 1, 1], [-1.0, 1, 1, -1])
    )
    pairs = [(flat, edge), (edge, flat), (flat, line), (line, flat), (edge, edge)]
    return (torch.stack([torch.outer(rows, columns) for rows, columns in pairs])[:, None] / (window**2 / 2)).to(device)


def compute_haar(images: Tensor) -> Tensor:
    """Return differences of box means in the window around each cell."""
    window, stride = int(FEATURES["haar"].parameters["window"]), FEATURES["haar"].stride
    templates = _make_haar_templates(window, images.device)
    return functional.conv2d(pad_by_reflection(images, (window - stride) // 2), templates, stride=stride)
