"""A cache as a torch Dataset, for user-defined models and training loops."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import Dataset
from torchvision import tv_tensors

from sarprep import Cache, open_cache
from sarprep.datasets.records import SPLITS
from sarprep.features.compute import compute_feature
from sarprep.features.registry import parse_features
from sarprep.utils.errors import require_choice

_UNSTACKED_KEYS = ("name", "boxes", "labels")
Item = dict[str, Any]


class CacheDataset(Dataset[Item]):
    """One split, at the images' own size.

    An item has `image` and `prior` (1, H, W) in 0..1, `boxes`, `labels`, `name`, and each of `features` under its
    name. Features that the cache lacks are computed.

    Args:
        cache: Its path or URL, or the result of `sarprep.open_cache`.
        split: "train", "val" or "test".
        features: Their names, as a list or comma-separated.
        transforms: A torchvision v2 transform. It gets `image`, `prior` and `boxes` as an `Image`, a `Mask` and
            `BoundingBoxes`, with `labels`. Features are computed from the transformed image, which must then
            still have one channel in 0..1.
    """

    def __init__(
        self,
        cache: str | os.PathLike[str] | Cache,
        split: str = "train",
        features: str | Sequence[str] = (),
        transforms: Callable[[Item], Item] | None = None,
    ) -> None:
        require_choice("split", split, SPLITS)
        self.cache, self.features, self.transforms = open_cache(cache), parse_features(features), transforms
        self.indices = self.cache.get_split_indices(split)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Item:
        sample = self.cache[cache_index := int(self.indices[index])]
        item: Item = {
            "image": torch.from_numpy(sample.image)[None] / 255,
            "prior": torch.from_numpy(sample.prior)[None].float(),
            "boxes": torch.from_numpy(sample.boxes),
            "labels": torch.from_numpy(sample.labels),
        }
        if self.transforms:
            # The prior is (H, W) here: `SanitizeBoundingBoxes` would index a (1, H, W) mask as that of a single box.
            item["image"], item["prior"] = tv_tensors.Image(item["image"]), tv_tensors.Mask(item["prior"][0])
            item["boxes"] = tv_tensors.BoundingBoxes(item["boxes"], format="XYXY", canvas_size=sample.image.shape)
            item = self.transforms(item)
            item["prior"] = item["prior"][None]
        for name in self.features:
            if self.transforms:  # a flip or a resize changes a feature's values, not only their positions
                item[name] = compute_feature(name, (255 * item["image"][None]).round())[0].float()
            else:
                item[name] = torch.tensor(self.cache.load_feature(name, cache_index), dtype=torch.float32)
        return {"name": sample.name, **item}

    @staticmethod
    def collate(items: Sequence[Item]) -> Item:
        """Stack the maps, zero-padded at the right and bottom. Names, boxes and labels stay lists."""
        batch: Item = {key: [item[key] for item in items] for key in items[0]}
        for key in batch.keys() - _UNSTACKED_KEYS:
            height, width = (max(plane.shape[axis] for plane in batch[key]) for axis in (1, 2))
            padded = [functional.pad(p, (0, width - p.shape[2], 0, height - p.shape[1])) for p in batch[key]]
            batch[key] = torch.stack(padded)
        return batch
