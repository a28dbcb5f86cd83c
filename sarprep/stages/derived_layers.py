"""Storage of the layers that are computed from the grey images: prior maps and filter features."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

from sarprep.features.registry import FEATURES
from sarprep.priors.parameters import ContrastRule, PriorRule
from sarprep.store.shards import IMAGE_LAYER, PRIOR_LAYER_NAMES, Layer, Pack, Shard, Size, estimate_bytes_per_pixel
from sarprep.store.writer import Writer
from sarprep.utils.executor import Executor, iterate_until_cancelled

ComputeLayer = Callable[[np.ndarray], np.ndarray]


def _compute_prior(name: str, layer: Layer, image: np.ndarray) -> np.ndarray:
    if name == "contrast":
        from sarprep.priors.contrast import compute_contrast_prior

        return compute_contrast_prior(image, ContrastRule(**layer.parameters))
    from sarprep.priors.dbscan import compute_prior_map

    return compute_prior_map(image, PriorRule(**layer.parameters))


def _compute_feature(name: str, device: str | None, image: np.ndarray) -> np.ndarray:
    import torch

    from sarprep.features.compute import compute_feature
    from sarprep.features.devices import select_device

    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # Dask already runs one task on each core
    grey = torch.from_numpy(image.copy()).to(select_device(device))
    return compute_feature(name, grey[None, None])[0].contiguous().cpu().numpy()


@contextmanager
def _restore_torch_threads() -> Iterator[None]:
    import torch

    thread_count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _write_shard(shard: Shard, sizes: list[Size], compute: ComputeLayer) -> None:
    image_shard = Shard(shard.location, IMAGE_LAYER, shard.pack)
    images = (image_shard.read_array(slot, *size) for slot, size in iterate_until_cancelled(enumerate(sizes)))
    shard.write_arrays(map(compute, images))


def write_derived_layers(
    writer: Writer, executor: Executor, layers: dict[str, Layer], sizes: Mapping[str, list[Size]], device: str | None
) -> None:
    """Store the missing shards of the priors and features in `layers`. `sizes` has each pack's image sizes."""
    packs = [Pack.from_sizes(key, pack_sizes) for key, pack_sizes in sizes.items()]

    def make_tasks(name: str, compute: ComputeLayer) -> list[tuple[float, Callable[[], None]]]:
        cost = estimate_bytes_per_pixel(name, layers[name])  # a layer's size is roughly proportional to its time
        return [
            (shard.pack.pixel_count * cost, partial(_write_shard, shard, sizes[shard.pack.key], compute))
            for shard in writer.find_missing_shards(layers[name], packs)
        ]

    prior_tasks, feature_tasks = [], []
    for name, layer in layers.items():
        if name in PRIOR_LAYER_NAMES:
            prior_tasks += make_tasks(name, partial(_compute_prior, name, layer))
        elif name in FEATURES:
            feature_tasks += make_tasks(name, partial(_compute_feature, name, device))
    executor.run_tasks("priors", prior_tasks)
    with _restore_torch_threads() if feature_tasks and executor.is_local else nullcontext():
        executor.run_tasks("features", feature_tasks)
