"""Training batches: threads sample and pack them a few steps ahead, and the device renders them."""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sarprep.geometry.boxes import compute_areas
from sarprep.geometry.oriented import convert_boxes_to_corners
from sartrain.config.settings import compute_zoom, get_prior_rule
from sartrain.data.crops import CropTransforms, RowGroups
from sartrain.data.pixel_store import PixelStore
from sartrain.data.rendering import CanvasRenderer, create_noise
from sartrain.data.sampler import BLUR_SIGMAS, Augmentation, AugmentationSampler
from sartrain.inference.stored_layers import StoredFeatures, read_stored_features
from sartrain.models.inputs import build_inputs
from sartrain.structures.batch import IGNORE_STRIDE, Batch, Targets
from sartrain.structures.instances import Instances
from sartrain.utils.prefetch import prefetch_results
from sartrain.utils.shapes import round_up_to_power_of_two

MIN_BOX_CAPACITY = 8
ALIGNMENT = 16  # bytes
STREAMING_THREADS = 4
TARGET_PREFIX = "targets."  # of the packed arrays that are fields of `Targets`
# Each array's name, dtype, shape, byte offset and byte size.
Layout = tuple[tuple[str, torch.dtype, tuple[int, ...], int, int], ...]


class PackedBatch(NamedTuple):
    """A batch that is not yet rendered. Its arrays share one buffer, so it reaches a CUDA graph in one copy."""

    buffer: Tensor
    layout: Layout
    render: Callable[[Tensor, Layout], Batch]


def render_batch(batch: Batch | PackedBatch) -> Batch:
    return batch.render(batch.buffer, batch.layout) if isinstance(batch, PackedBatch) else batch


@cache
def _get_torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _pack_arrays(arrays: Mapping[str, np.ndarray], pin_memory: bool) -> tuple[Tensor, Layout]:
    layout, end = [], 0
    for name, array in arrays.items():
        layout.append((name, _get_torch_dtype(array.dtype), array.shape, end, array.nbytes))
        end += math.ceil(array.nbytes / ALIGNMENT) * ALIGNMENT
    buffer = torch.empty(end, dtype=torch.uint8, pin_memory=pin_memory)
    memory = buffer.numpy()
    for name, _, _, start, size in layout:
        memory[start : start + size] = arrays[name].ravel().view(np.uint8)
    return buffer, tuple(layout)


def _unpack_arrays(buffer: Tensor, layout: Layout) -> dict[str, Tensor]:
    return {name: buffer[start : start + size].view(dtype).view(shape) for name, dtype, shape, start, size in layout}


def _pad_targets(
    instances: Instances, canvas_count: int, side: int, cache_fields: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the fields of `Targets` except `random_values`. `cache_fields` have one value per cache."""
    ignored = np.zeros((canvas_count, side // IGNORE_STRIDE, side // IGNORE_STRIDE), bool)
    masked = instances[instances.ignored]
    for canvas, (x0, y0, x1, y1) in zip(masked.canvases.tolist(), (masked.boxes / IGNORE_STRIDE).tolist(), strict=True):
        ignored[canvas, int(y0) : math.ceil(y1), int(x0) : math.ceil(x1)] = True

    objects = instances[~instances.ignored]
    objects = objects[np.argsort(objects.canvases, kind="stable")]
    groups = RowGroups(objects.canvases, canvas_count)
    shape = canvas_count, round_up_to_power_of_two(max(int(groups.counts.max()), MIN_BOX_CAPACITY))
    slots = objects.canvases, np.arange(len(objects)) - groups.starts[objects.canvases]
    boxes, labels = np.tile(np.array([0, 0, 1, 1], np.float32), (*shape, 1)), np.full(shape, -1)
    cache_indices, has_corners = np.zeros(shape, np.int64), np.zeros(shape, bool)
    boxes[slots], labels[slots], cache_indices[slots] = objects.boxes, objects.labels, objects.cache_indices
    corners = convert_boxes_to_corners(boxes.reshape(-1, 4)).astype(np.float32).reshape(*shape, 4, 2)
    has_corners[slots] = ~np.isnan(objects.corners[:, 0, 0])
    corners[has_corners] = objects.corners[has_corners[slots]]
    fields = {"boxes": boxes, "labels": labels, "ignored": ignored, "corners": corners, "has_corners": has_corners}
    return fields | {name: values[cache_indices] for name, values in cache_fields.items()}


class TrainLoader:
    """Loads the canvases `rows` of each batch of `sampler`: those of this process."""

    def __init__(self, sampler: AugmentationSampler, device: torch.device, rows: range) -> None:
        self.sampler, self.device, self.rows = sampler, device, np.array(rows)
        self.data, self.settings = data, settings = sampler.data, sampler.settings
        fitted = sampler.fitted
        self.store = PixelStore(data, sampler.images, fitted.bands, get_prior_rule(settings, fitted), device)
        zoom = compute_zoom(settings, fitted)
        noise = create_noise(settings.seed, device) if settings.degrade else None
        self._renderer = CanvasRenderer(settings.crop, self.store.band_count, zoom, BLUR_SIGMAS[1] * zoom, noise)
        self._local_rows = np.full(settings.batch_size, -1)
        self._local_rows[self.rows] = np.arange(len(rows))
        self._copy_capacity = sampler.copy_paste.get_capacity(math.prod(sampler.shape)) if sampler.copy_paste else 0
        # Canny's hysteresis runs on the host, so a batch with it is rendered before the captured step.
        self._defers_rendering = device.type == "cuda" and "canny" not in settings.features
        # An oriented-only cache has no box convention, and trains the oriented head in that of prediction.
        has_box = np.array([name not in settings.oriented_only for name in data.names])
        conventions = (has_box.cumsum() - 1) * has_box
        self._cache_fields = {"datasets": conventions, "has_box": has_box} if len(data.caches) > 1 else {}

    def _select_local_crops(self, crops: CropTransforms) -> CropTransforms:
        canvases = self._local_rows[crops.canvases]
        return crops._replace(canvases=canvases).select_rows(canvases >= 0)

    def _read_stored_features(self, batch: Augmentation) -> list[StoredFeatures]:
        """Return the cached features of each local canvas that is exactly a stored image."""
        crops = batch.crops.select_rows(np.searchsorted(batch.crops.canvases, self.rows))
        is_exact = (compute_areas(crops.regions) == self.settings.crop**2) & (crops.gain == 1)
        is_exact &= (crops.linear == np.eye(2)).all(axis=(1, 2)) & ~np.isin(self.rows, batch.copies.canvases)
        is_exact &= (self.data.sizes[crops.images] == self.settings.crop).all(axis=1)
        is_exact &= ((batch.layer_weights[:, 0] == 1) & (batch.blur == 0) & (batch.speckle == 0))[self.rows]
        is_exact &= not self.store.bands  # stored features are those of the grey image
        names, on_cpu = self.settings.features, self.device.type == "cpu"
        return [
            read_stored_features(*self.data.locate_image(image), names, on_cpu) if exact else {}
            for image, exact in zip(crops.images.tolist(), is_exact.tolist(), strict=True)
        ]

    def pack_batch(self, step: int, progress: float) -> tuple[Tensor, Layout, list[StoredFeatures]]:
        """Do all of the host's work for one batch."""
        batch = self.sampler.sample_batch(step, progress)
        crops, copies = self._select_local_crops(batch.crops), self._select_local_crops(batch.copies)
        unused = crops.select_rows(np.zeros(self._copy_capacity - len(copies.images), int))
        unused.regions[:] = 0
        all_crops = CropTransforms(*map(np.concatenate, zip(crops, copies, unused, strict=True)))
        addresses, pixels = self.store.locate_crops(all_crops)
        canvases = self._local_rows[batch.instances.canvases]
        instances = batch.instances.replace(canvases=canvases)[canvases >= 0]
        targets = _pad_targets(instances, len(self.rows), self.settings.crop, self._cache_fields)
        targets["random_values"] = batch.random_values[self.rows]
        per_canvas = ("layer_weights", "blur", "speckle", "noise_offsets")
        arrays = {
            **addresses._asdict(),
            "centres": crops.regions[:: self.sampler.shape[2], 2:],
            "copy_regions": np.column_stack([all_crops.canvases, all_crops.regions])[len(crops.images) :],
            **{name: getattr(batch, name)[self.rows].astype(np.float32) for name in per_canvas},
            **{TARGET_PREFIX + name: values for name, values in targets.items()},
            **({} if pixels is None else {"pixels": pixels}),
        }
        stored = self._read_stored_features(batch) if self.settings.features and not self._defers_rendering else []
        return *_pack_arrays(arrays, self.device.type == "cuda"), stored

    def _render(self, buffer: Tensor, layout: Layout, stored: Sequence[StoredFeatures] = ()) -> Batch:
        arrays = _unpack_arrays(buffer, layout)
        pixels = arrays["pixels"] if self.store.resident is None else self.store.resident
        canvases = self._renderer.render_canvases(arrays, pixels)
        targets = {name.removeprefix(TARGET_PREFIX): arrays[name] for name in arrays if name.startswith(TARGET_PREFIX)}
        return build_inputs(canvases, self.settings.features, stored, self.store.band_count), Targets(**targets)

    def _transfer(self, buffer: Tensor, layout: Layout, stored: list[StoredFeatures]) -> Batch | PackedBatch:
        buffer = buffer.to(self.device, non_blocking=self.device.type == "cuda")
        if self._defers_rendering:
            return PackedBatch(buffer, layout, self._render)
        return self._render(buffer, layout, stored)

    def load_batch(self, step: int, progress: float = 0) -> Batch | PackedBatch:
        return self._transfer(*self.pack_batch(step, progress))

    def iterate_batches(self, steps: Iterable[tuple[int, float]]) -> Generator[Batch | PackedBatch, None, None]:
        """Yield the batch of each step and progress in `steps`."""
        is_local = all(source.location.is_local for source in self.data.caches)
        is_io_bound = self.store.resident is None and (self.device.type != "cpu" or not is_local)
        workers = STREAMING_THREADS if is_io_bound else 1
        tasks = (partial(self.pack_batch, *arguments) for arguments in steps)
        initializer = partial(torch.cuda.set_device, self.device) if self.device.type == "cuda" else None
        with (
            ThreadPoolExecutor(workers, initializer=initializer) as pool,
            closing(prefetch_results(tasks, pool, 2 * workers)) as packed,
        ):
            for arguments in packed:
                yield self._transfer(*arguments)
