"""Oriented boxes as Gaussians, a representation without an angular discontinuity.

A rectangle's Gaussian has its centre, and its half sides as the deviations along its axes. A square's is
isotropic, so its direction is regressed separately, as four times the angle, which a 90° rotation leaves unchanged.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sartrain.ops.boxes import compute_centres, compute_sizes

OUTPUT_COUNT = 7  # the centre's x and y, the deviations in x and y, their correlation, and a square's direction
MIRROR_SIGNS = (-1, 1, 1, 1, -1, 1, -1)  # the effect of a horizontal flip on each output
MIN_ELONGATION = 0.2  # below it, which is sides of 1.22 to 1, the Gaussian's direction is not used
MAX_CORRELATION = 0.999
ALIGNMENT_EXTENT, ALIGNMENT_THRESHOLD = 1.1, 0.7  # multiples of a box's sides and of its mean grey level
ALIGNMENT_FRACTION = 0.6  # of the measured rotation, which is applied
# Beyond these limits, the bright pixels do not indicate the object's axis.
MAX_ALIGNMENT_ANGLE, MIN_ALIGNMENT_ASPECT = math.radians(12), 1.5


class Gaussians(NamedTuple):
    centre: Tensor  # (N, 2)
    xx: Tensor  # (N,) the covariance
    yy: Tensor
    xy: Tensor
    square_direction: Tensor  # (N, 2) the cosine and sine of four times the angle of a side

    @classmethod
    def from_corners(cls, corners: Tensor) -> "Gaussians":
        """Convert the (N, 4, 2) corners of rectangles, in any cyclic order."""
        centre, side = corners.mean(dim=1), corners[:, 1] - corners[:, 0]
        x, y = (corners - centre[:, None]).unbind(2)
        angle = 4 * torch.atan2(side[:, 1], side[:, 0])
        square_direction = torch.stack([angle.cos(), angle.sin()], dim=1)
        return cls(centre, (x * x).mean(dim=1), (y * y).mean(dim=1), (x * y).mean(dim=1), square_direction)

    @classmethod
    def decode(cls, outputs: Tensor, boxes: Tensor) -> "Gaussians":
        """Convert a network's (N, OUTPUT_COUNT) outputs, which are relative to the (N, 4) upright `boxes`."""
        half_sizes = compute_sizes(boxes).clamp(min=1) / 2
        x, y = (half_sizes * (outputs[:, 2:4] / 2).clamp(-3, 3).exp()).unbind(1)
        correlation = MAX_CORRELATION * outputs[:, 4].tanh()
        return cls(
            compute_centres(boxes) + half_sizes * outputs[:, :2] / 4, x * x, y * y, correlation * x * y, outputs[:, 5:]
        )

    @property
    def determinant(self) -> Tensor:
        return (self.xx * self.yy - self.xy.square()).clamp(min=1e-4)

    @property
    def axis(self) -> Tensor:
        """(N, 2) vectors at twice the major axis's angle, of length `elongation`."""
        return torch.stack([self.xx - self.yy, 2 * self.xy], dim=1) / (self.xx + self.yy)[:, None]

    @property
    def elongation(self) -> Tensor:
        """(length² - beam²) / (length² + beam²)."""
        return self.axis.square().sum(dim=1).sqrt()

    def compute_corners(self) -> Tensor:
        """Return (N, 4, 2) corners, in the order of `sarprep.geometry.oriented`."""
        axis_angle = torch.atan2(2 * self.xy, self.xx - self.yy) / 2
        square_angle = torch.atan2(self.square_direction[:, 1], self.square_direction[:, 0]) / 4
        # Of a near square's two sides, the longer comes first, as in any other box.
        is_shorter = (self.xx - self.yy) * (2 * square_angle).cos() + 2 * self.xy * (2 * square_angle).sin() < 0
        square_angle = torch.where(is_shorter, square_angle - square_angle.sign() * math.pi / 2, square_angle)
        angle = torch.where(self.elongation < MIN_ELONGATION, square_angle, axis_angle)
        cos, sin = angle.cos(), angle.sin()
        variance = self.xx * cos * cos + self.yy * sin * sin + 2 * self.xy * cos * sin
        along = torch.stack([cos, sin], dim=1) * variance.sqrt()[:, None]
        across = torch.stack([-sin, cos], dim=1) * (self.xx + self.yy - variance).clamp(min=1e-2).sqrt()[:, None]
        return _compute_corners(self.centre, along, across)


def _compute_corners(centre: Tensor, along: Tensor, across: Tensor) -> Tensor:
    """Return (N, 4, 2) corners from (N, 2) centres and half sides."""
    return centre[:, None] + torch.stack([-along - across, along - across, along + across, across - along], dim=1)


def align_to_bright_pixels(corners: Tensor, chips: Tensor, windows: Tensor) -> Tensor:
    """Rotate elongated boxes towards the principal axis of their bright pixels, whose error is independent.

    Args:
        corners: (N, 4, 2).
        chips: (N, bands, side, side) grey levels, of which the first band is used.
        windows: (N, 4) the extent of each chip in the image.
    """
    centre = corners.mean(dim=1)
    along, across = (corners[:, 1] - corners[:, 0]) / 2, (corners[:, 3] - corners[:, 0]) / 2
    half_length, half_beam = (side.square().sum(dim=1).sqrt()[:, None, None] for side in (along, across))
    steps = (torch.arange(chips.shape[2], device=chips.device) + 0.5) / chips.shape[2]
    x, y = ((windows[:, :2] - centre)[..., None] + compute_sizes(windows)[..., None] * steps).unbind(1)

    def project_pixels(side: Tensor) -> Tensor:
        return x[:, None] * side[:, :1, None] + y[..., None] * side[:, 1:, None]

    def compute_mean(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum(dim=(1, 2), keepdim=True) / (weights.sum(dim=(1, 2), keepdim=True) + 1e-6)

    longitudinal, lateral = project_pixels(along) / half_length, project_pixels(across) / half_beam
    inside = (
        (longitudinal.abs() < ALIGNMENT_EXTENT * half_length) & (lateral.abs() < ALIGNMENT_EXTENT * half_beam)
    ).float()
    brightness = (chips[:, 0] - ALIGNMENT_THRESHOLD * compute_mean(chips[:, 0], inside)).clamp(min=0) * inside
    longitudinal = longitudinal - compute_mean(longitudinal, brightness)
    lateral = lateral - compute_mean(lateral, brightness)
    rotation = (
        torch.atan2(
            compute_mean(2 * longitudinal * lateral, brightness),
            compute_mean(longitudinal.square() - lateral.square(), brightness) + 1e-6,
        )
        / 2
    )
    rotation = (
        ALIGNMENT_FRACTION
        * rotation
        * ((rotation.abs() < MAX_ALIGNMENT_ANGLE) & (half_length > MIN_ALIGNMENT_ASPECT * half_beam))
    )[:, 0]

    def rotate_vector(side: Tensor) -> Tensor:
        return side * rotation.cos() + torch.stack([-side[:, 1], side[:, 0]], dim=1) * rotation.sin()

    sign = 1 - 2 * (rotate_vector(along)[:, :1] < 0).float()
    return _compute_corners(centre, sign * rotate_vector(along), sign * rotate_vector(across))


def compute_oriented_loss(predicted: Gaussians, target: Gaussians) -> Tensor:
    """Return (N,) losses: the Hellinger distance, which is scale-invariant like IoU, plus the direction error."""
    mean = predicted._replace(
        xx=(predicted.xx + target.xx) / 2, yy=(predicted.yy + target.yy) / 2, xy=(predicted.xy + target.xy) / 2
    )
    x, y = (predicted.centre - target.centre).unbind(1)
    # A filled rectangle's variance is a third of its half side's square, hence 3/8 for Bhattacharyya's 1/8.
    centre_term = 3 / 8 * (mean.yy * x * x + mean.xx * y * y - 2 * mean.xy * x * y) / mean.determinant
    shape_term = (2 * mean.determinant.log() - predicted.determinant.log() - target.determinant.log()) / 4
    hellinger = (1 - torch.exp(-(centre_term + shape_term).clamp(min=0)) + 1e-4).sqrt()
    axis_error = (predicted.axis[:, 0] * target.axis[:, 1] - predicted.axis[:, 1] * target.axis[:, 0]).abs()
    squareness = (1 - target.elongation / (2 * MIN_ELONGATION)).clamp(min=0)
    return (
        hellinger
        + 0.5 * axis_error
        + 0.1 * squareness * (predicted.square_direction - target.square_direction).abs().sum(dim=1)
    )
