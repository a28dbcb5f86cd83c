"""Rendering a batch of canvases as torch operations of fixed shape, on any device and inside a CUDA graph."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sartrain.data.copy_paste import PATCH_SIDE

MIN_PASTED_CONTRAST = 3  # of a pasted object's peak over the background, so that it stays visible
MAX_BORDER_LEVEL = 200
BLUR_RADIUS_SIGMAS = 2.5
NOISE_SIDE = 1024


def _compute_taps(layout: Tensor, geometry: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the buffer indices and weights of linear interpolation along one axis, each (2, ..., S).

    Args:
        layout, geometry: (..., 3) as in `Addresses`.
        coordinates: (..., S) or (S,) canvas pixel indices.
    """
    start, count, stride = layout[..., None].unbind(-2)
    source = geometry[..., :1] + geometry[..., 1:2] * coordinates
    lower = source.floor()
    taps, weights = torch.stack([lower, lower + 1]).long(), torch.stack([lower + 1 - source, source - lower])
    is_inside = (taps >= 0) & (taps < count)
    return start + taps * is_inside * stride, weights * is_inside


def _interpolate(pixels: Tensor, x_taps: tuple[Tensor, Tensor], y_taps: tuple[Tensor, Tensor]) -> Tensor:
    """Return (planes, N, H, W) bilinear samples. The taps' indices and weights broadcast to (2, N, H, W)."""
    (x_indices, x_weights), (y_indices, y_weights) = x_taps, y_taps

    def sample_row(row_indices: Tensor) -> Tensor:
        indices = row_indices + x_indices
        values = torch.stack([plane.index_select(0, indices.flatten()).view_as(indices) for plane in pixels]).float()
        return (values[:, 0] * x_weights[0]).addcmul_(values[:, 1], x_weights[1])

    return (sample_row(y_indices[0]) * y_weights[0]).addcmul_(sample_row(y_indices[1]), y_weights[1])


def render_mosaics(
    pixels: Tensor, layout: Tensor, geometry: Tensor, centres: Tensor, side: int, band_count: int
) -> Tensor:
    """Return (planes, N, side, side) mosaics.

    Args:
        pixels: (planes, pixels) uint8.
        layout, geometry: (N, Q, 2, 3) the addresses of 1 or 4 quadrants.
        centres: (N, 2) the x and y where the quadrants meet.
        side: The side of a canvas.
        band_count: The number of leading planes that are multiplied by the crops' gain.
    """
    coordinates = torch.arange(side, device=pixels.device)
    is_left, is_top = coordinates < centres[:, 0, None, None], coordinates[:, None] < centres[:, 1, None, None]

    def merge_quadrants(values: Tensor, axis: int) -> Tensor:
        """Merge (..., N, Q, H, W) values that vary only along `axis`, which is merged first because it is cheap."""
        if values.shape[-3] == 1:
            return values[..., 0, :, :]
        top_left, top_right, bottom_left, bottom_right = values.unbind(-3)
        if axis == 0:
            return top_left.where(is_left, top_right).where(is_top, bottom_left.where(is_left, bottom_right))
        return top_left.where(is_top, bottom_left).where(is_left, top_right.where(is_top, bottom_right))

    x_indices, x_weights = _compute_taps(layout[:, :, 0], geometry[:, :, 0], coordinates)
    y_indices, y_weights = _compute_taps(layout[:, :, 1], geometry[:, :, 1], coordinates)
    x_taps = merge_quadrants(x_indices[..., None, :], 0), merge_quadrants(x_weights[..., None, :], 0)
    y_taps = merge_quadrants(y_indices[..., None], 1), merge_quadrants(y_weights[..., None], 1)
    mosaics = _interpolate(pixels, x_taps, y_taps)
    mosaics[:band_count].mul_(merge_quadrants(geometry[:, :, 0, 2, None, None], 0)).clamp_(max=255)
    return mosaics


def paste_copies(
    canvases: Tensor, pixels: Tensor, layout: Tensor, geometry: Tensor, regions: Tensor, band_count: int
) -> None:
    """Add the power of small objects to (planes, B, S, S) `canvases`.

    Args:
        canvases: Changed in place.
        pixels: (planes, pixels) uint8.
        layout, geometry: (n, 2, 3) the copies' addresses.
        regions: (n, 5) each copy's canvas index and x0 y0 x1 y1. An empty region pastes nothing.
        band_count: The number of leading planes that are amplitudes. A further plane is the prior.
    """
    side = canvases.shape[-1]
    coordinates = regions[:, 1:3, None] + torch.arange(PATCH_SIDE, device=pixels.device)
    indices, weights = _compute_taps(layout, geometry, coordinates)
    x_taps, y_taps = (
        (indices[:, :, 0, None], weights[:, :, 0, None]),
        (indices[:, :, 1, :, None], weights[:, :, 1, :, None]),
    )
    patches = _interpolate(pixels, x_taps, y_taps)
    first, last = regions[:, 1:3, None], regions[:, 3:, None] - 1
    is_within, is_edge = coordinates <= last, (coordinates == first) | (coordinates == last)
    mask = is_within[:, 0, None] & is_within[:, 1, :, None]
    border = mask & (is_edge[:, 0, None] | is_edge[:, 1, :, None])
    x, y = coordinates.clamp(max=side - 1).unbind(1)
    targets = ((regions[:, 0, None, None] * side + y[..., None]) * side + x[:, None]).flatten()

    def compute_mean(values: Tensor, where: Tensor) -> Tensor:
        return (values * where).sum(dim=(1, 2), keepdim=True) / where.sum(dim=(1, 2), keepdim=True).clamp(min=1)

    def scatter_patches(values: Tensor) -> Tensor:
        flat = torch.zeros_like(canvases[0]).flatten()
        return flat.scatter_reduce_(0, targets, (values * mask).flatten(), "amax").view_as(canvases[0])

    for canvas, patch in zip(canvases[:band_count], patches, strict=False):
        # The level of a patch's border becomes black, so that its rectangle is invisible after pasting.
        border_mean = compute_mean(patch, border)
        level = (border_mean + compute_mean((patch - border_mean).square(), border).sqrt()).clamp(max=MAX_BORDER_LEVEL)
        background = compute_mean(canvas.flatten().index_select(0, targets).view_as(mask), mask)
        gain = torch.maximum(geometry[:, 0, 2, None, None], MIN_PASTED_CONTRAST * background / 255)
        echo = scatter_patches((patch - level).clamp(min=0) * (gain * 255 / (255 - level)))
        canvas.square_().addcmul_(echo, echo).sqrt_().clamp_(max=255)
    if len(canvases) > band_count:
        canvases[-1].clamp_(min=scatter_patches(patches[-1]))


def blur_images(images: Tensor, sigmas: Tensor, max_sigma: float) -> Tensor:
    """Return (B, H, W) `images`, each under a Gaussian of its own sigma. A sigma of 0 changes nothing."""
    radius = math.ceil(BLUR_RADIUS_SIGMAS * max_sigma)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas[:, None].clamp(min=1e-3)).square()).softmax(dim=1)
    padded = functional.pad(images[None], [radius] * 4, mode="reflect")
    rows = functional.conv2d(padded, kernels[:, None, None], groups=len(images))
    return functional.conv2d(rows, kernels[:, None, :, None], groups=len(images))[0]


def create_noise(seed: int, device: torch.device) -> Tensor:
    """Return a periodic field of single-look speckle, as power of mean 1."""
    power = np.random.default_rng([seed, 3]).standard_exponential((NOISE_SIDE, NOISE_SIDE), np.float32)
    return torch.from_numpy(power).to(device)


def add_speckle(images: Tensor, strengths: Tensor, noise: Tensor, offsets: Tensor, zoom: float) -> Tensor:
    """Return (B, S, S) amplitudes whose power is multiplied by speckle.

    Args:
        images: Amplitudes.
        strengths: (B,) the deviation of the factor on the power: 1 is single-look.
        noise: From `create_noise`.
        offsets: (B, 2) in 0..1: where each image lies in `noise`.
        zoom: The side of a sensor pixel, in the pixels of `images`.
    """
    side = images.shape[-1]
    cells = (offsets[..., None] * NOISE_SIDE).long() + torch.arange(max(round(side / zoom), 1), device=images.device)
    x, y = (cells % NOISE_SIDE).unbind(1)
    power = noise[y].gather(2, x[:, None].expand(-1, y.shape[1], -1))
    factor = power.sub_(1).mul_(strengths[:, None, None]).add_(1).sqrt_()
    if factor.shape[-1] != side:
        factor = functional.interpolate(factor[None], (side, side), mode="bilinear")[0]
    return images * factor


class CanvasRenderer:
    """Converts the arrays of `TrainLoader` into (B, planes, side, side) canvases: the bands, then the prior in 0..1."""

    def __init__(self, side: int, band_count: int, zoom: float, max_blur: float, noise: Tensor | None) -> None:
        """Without `noise`, nothing is degraded. `zoom` and `max_blur` are in canvas pixels."""
        self.side, self.band_count, self.zoom, self.max_blur, self.noise = side, band_count, zoom, max_blur, noise

    def render_canvases(self, arrays: Mapping[str, Tensor], pixels: Tensor) -> Tensor:
        weights, layout, geometry = arrays["layer_weights"], arrays["layout"], arrays["geometry"]
        centres = arrays["centres"]
        crop_count = len(layout) - len(arrays["copy_regions"])
        crop_layout, crop_geometry = (rows[:crop_count].unflatten(0, (len(centres), -1)) for rows in (layout, geometry))
        canvases = render_mosaics(pixels, crop_layout, crop_geometry, centres, self.side, self.band_count)
        if weights.shape[1] > 1:
            canvases = (canvases.unflatten(1, weights.shape) * weights[..., None, None]).sum(dim=2)
        if crop_count < len(layout):
            regions = arrays["copy_regions"]
            paste_copies(canvases, pixels, layout[crop_count:], geometry[crop_count:], regions, self.band_count)
        if self.noise is not None:
            for band in range(self.band_count):
                blurred = blur_images(canvases[band], arrays["blur"], self.max_blur)
                offsets = arrays["noise_offsets"] + band / self.band_count  # speckle is independent between bands
                degraded = add_speckle(blurred, arrays["speckle"], self.noise, offsets, self.zoom)
                canvases[band] = degraded.clamp_(max=255)
        canvases[self.band_count :] /= 255
        return canvases.transpose(0, 1)
