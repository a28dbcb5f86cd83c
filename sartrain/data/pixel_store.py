"""The source pixels of training crops as one flat buffer: resident on the device, or streamed with each batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sarprep.geometry.boxes import clip_boxes, compute_areas
from sartrain.data.crops import EXPAND, CropTransforms
from sartrain.data.training_data import READER_THREADS, TrainingData
from sartrain.inference.stored_layers import Rule, compute_prior
from sartrain.utils.shapes import round_up_to_power_of_two

RESIDENT_MEMORY_FRACTION = 0.25  # of a GPU's free memory
UPLOAD_PIXELS = 2**26  # read from the cache at once


class Addresses(NamedTuple):
    """Where each crop's pixels are in the buffer. Axis 1 is the canvas's x, then its y."""

    layout: np.ndarray  # (n, 2, 3) int64: the index of the first source pixel, their count, and their stride
    geometry: np.ndarray  # (n, 2, 3) float32: the source coordinate of canvas pixel 0, its step per pixel, and the gain


def _compute_addresses(crops: CropTransforms, starts: np.ndarray, windows: np.ndarray) -> Addresses:
    """`windows` are the (n, 4) parts of the crops' images that lie row by row at `starts` in the buffer."""
    source_axes = np.abs(crops.linear).argmax(axis=2)
    sizes = windows[:, 2:] - windows[:, :2]
    strides = np.stack([np.ones_like(starts), sizes[:, 0]], axis=1)
    origin, size, stride = (np.take_along_axis(values, source_axes, 1) for values in (windows[:, :2], sizes, strides))
    step = 1 / crops.linear.sum(axis=2)
    first = (0.5 - crops.offset) * step - 0.5 - origin  # a pixel's centre is at its index plus a half
    layout = np.stack([starts[:, None] * np.array([1, 0]), size, stride], axis=2).astype(np.int64)
    return Addresses(layout, np.stack([first, step, np.tile(crops.gain[:, None], 2)], axis=2).astype(np.float32))


class PixelStore:
    """The grey levels of `bands` and, if `prior_rule` is given, the prior from 0 to 255: (planes, pixels) uint8.

    `resident` holds all of `images` if they fit on a GPU, and is otherwise None.
    """

    def __init__(
        self,
        data: TrainingData,
        images: np.ndarray,
        bands: Sequence[str],
        prior_rule: Rule | None,
        device: torch.device,
    ) -> None:
        self.data, self.bands, self.prior_rule, self._frames = data, bands, prior_rule, data.frames
        self.band_count = max(len(bands), 1)
        self.plane_count = self.band_count + bool(prior_rule)
        self._starts = np.zeros(len(data), np.int64)
        self.resident: Tensor | None = None
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            available = min(free, total * torch.cuda.get_per_process_memory_fraction(device))
            if self.plane_count * compute_areas(self._frames[images]).sum() < RESIDENT_MEMORY_FRACTION * available:
                self.upload_images(images, device)

    def _read_windows(self, images: np.ndarray, windows: np.ndarray) -> np.ndarray:
        parts = [np.zeros((self.plane_count, 0), np.uint8)]
        for image, (x0, y0, x1, y1) in zip(images.tolist(), windows.tolist(), strict=True):
            bands, rule = self.data.read_bands(image, self.bands), self.prior_rule
            planes = [*bands[:, y0:y1, x0:x1]]
            if rule:  # the stored prior is that of the grey image, and a run on bands reads its first band's
                prior = compute_prior(bands[0], rule) if self.bands else self.data.read_prior(image, rule)
                planes.append(prior[y0:y1, x0:x1] * np.uint8(255))
            parts.append(np.stack(planes).reshape(self.plane_count, -1))
        return np.concatenate(parts, axis=1)

    def upload_images(self, images: np.ndarray, device: torch.device) -> None:
        counts = compute_areas(self._frames[images])
        self._starts[images] = counts.cumsum() - counts
        resident = torch.empty(self.plane_count, int(counts.sum()), dtype=torch.uint8, device=device)

        def upload_group(group: np.ndarray) -> None:
            pixels = torch.from_numpy(self._read_windows(group, self._frames[group]))
            resident.narrow(1, int(self._starts[group[0]]), pixels.shape[1]).copy_(pixels)

        boundaries = np.flatnonzero(np.diff(self._starts[images] // UPLOAD_PIXELS)) + 1
        with ThreadPoolExecutor(READER_THREADS) as pool:
            list(pool.map(upload_group, np.split(images, boundaries)))
        self.resident = resident

    def locate_crops(self, crops: CropTransforms) -> tuple[Addresses, np.ndarray | None]:
        """Return the crops' addresses and, unless the images are resident, the buffer that they refer to."""
        frames = self._frames[crops.images]
        if self.resident is not None:
            return _compute_addresses(crops, self._starts[crops.images], frames), None
        # The margin covers rounding and the second tap of bilinear interpolation.
        windows = clip_boxes(np.round(crops.map_to_images(crops.regions)).astype(np.int64) + 2 * EXPAND, frames)
        is_read = (compute_areas(crops.regions) > 0) & (compute_areas(windows) > 0)
        windows *= is_read[:, None]
        counts = compute_areas(windows)
        pixels = self._read_windows(crops.images[is_read], windows[is_read])
        padding = round_up_to_power_of_two(pixels.shape[1]) - pixels.shape[1]
        addresses = _compute_addresses(crops, (counts.cumsum() - counts) * is_read, windows)
        return addresses, np.pad(pixels, ((0, 0), (0, padding)))
