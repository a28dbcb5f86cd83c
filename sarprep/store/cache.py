"""The reader of a finished cache."""

import operator
import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from sarprep.priors.parameters import ContrastFit, ContrastRule
from sarprep.store.location import Location
from sarprep.store.migrations import fit_missing_contrast_prior, read_missing_pixel_sizes
from sarprep.store.shards import Shard
from sarprep.store.tables import BoxTable, ObjectTable, stack_columns
from sarprep.store.versions import read_pinned_manifest
from sarprep.utils.errors import UserError


class Sample:
    """One image of a cache. Its arrays are read on first access."""

    def __init__(self, cache: "Cache", index: int) -> None:
        self._cache, self.index = cache, index
        self.name: str = cache.names[index]

    def __repr__(self) -> str:
        return f"Sample({self.name!r}, {self.split})"

    def _get_value(self, column: str) -> Any:
        return self._cache.get_column(column)[self.index]

    @property
    def split(self) -> str:
        return self._get_value("split")

    @property
    def tag(self) -> str | None:
        """Either "inshore" or "offshore", if the dataset states it."""
        return self._get_value("tag")

    @property
    def crs(self) -> str | None:
        """The coordinate reference system of `transform`."""
        return self._get_value("crs")

    @property
    def transform(self) -> list[float] | None:
        """The six coefficients of the affine map from this image's column and row to `crs`, in rasterio's order."""
        return self._get_value("transform")

    @property
    def pixel_size_m(self) -> tuple[float, float] | None:
        """The width and height of a pixel on the ground."""
        width, height = self._get_value("pixel_width_m"), self._get_value("pixel_height_m")
        return None if width is None else (width, height)

    @property
    def time(self) -> datetime | None:
        """The start of the acquisition, in UTC."""
        return self._get_value("time")

    @cached_property
    def image(self) -> np.ndarray:
        """(H, W) uint8 grey levels."""
        return np.require(self._cache.read_layer("image", self.index), requirements=("C", "W"))

    @cached_property
    def bands(self) -> np.ndarray:
        """(C, H, W) uint8: one channel for each of `cache.band_names`, or `image` alone if there are none."""
        return np.require(self._cache.read_bands(self.index), requirements=("C", "W"))

    @cached_property
    def prior(self) -> np.ndarray:
        """(H, W) bool: the BDAM paper's prior."""
        return np.ascontiguousarray(self._cache.read_layer("prior", self.index))

    @cached_property
    def contrast_prior(self) -> np.ndarray:
        """(H, W) bool: the clusters of pixels with high local contrast."""
        return np.ascontiguousarray(self._cache.read_layer("contrast", self.index))

    @property
    def boxes(self) -> np.ndarray:
        """(n, 4) float32 x0, y0, x1, y1, without the ignored objects."""
        return self._cache.objects.boxes[self._cache.objects.get_counted_rows(self.index)]

    @property
    def oriented_boxes(self) -> np.ndarray:
        """(n, 4, 2) float32 corners for each of `boxes`, with NaN where an object has no oriented box."""
        return self._cache.objects.corners[self._cache.objects.get_counted_rows(self.index)]

    @property
    def labels(self) -> np.ndarray:
        """(n,) indices into `cache.classes`."""
        return self._cache.objects.labels[self._cache.objects.get_counted_rows(self.index)]

    @property
    def ignored_boxes(self) -> np.ndarray:
        """(m, 4) crowd and difficult objects, unreviewed detections, and slivers at a tile's edge."""
        objects = self._cache.objects
        rows = objects.get_rows(self.index)
        return objects.boxes[rows[objects.ignored[rows]]]

    @property
    def negative_boxes(self) -> np.ndarray:
        """(k, 4) hard negatives: detections that a reviewer rejected."""
        return self._cache.negatives.boxes[self._cache.negatives.get_rows(self.index)]

    def feature(self, name: str) -> np.ndarray:
        """Return the stored feature `name` as (C, h, w) float32."""
        if name not in self._cache.features:
            raise UserError(f"{self._cache.url} has no feature {name!r}. Add it with `sarprep build --features`.")
        return self._cache.read_layer(name, self.index).astype(np.float32)


class Cache:
    """A snapshot of a cache: a later `build` or `tune_dbscan` does not change it.

    It is a sequence of `Sample`, which can also be indexed by name. `names`, `classes`, `band_names` and `features`
    list its contents. `brightness`, `dbscan`, `grid`, `contrast_rule` and `adjacency` were fitted on its training
    split.
    """

    def __init__(self, url: str | os.PathLike[str] | Location) -> None:
        self.location = url if isinstance(url, Location) else Location(url)
        self.manifest = manifest = read_pinned_manifest(self.location, self)
        self.url, self.classes, self.features = self.location.url, manifest.classes, manifest.features
        self.band_names = tuple(manifest.band_names)
        self.brightness, self.dbscan, self.grid = manifest.fit.brightness, manifest.fit.dbscan, manifest.fit.grid
        self.adjacency = np.array(manifest.adjacency, np.float32)
        self._tables: dict[str, pa.Table] = {}
        self._columns: dict[str, list[Any]] = {}
        self._shards: dict[tuple[str, str], Shard] = {}
        self.names: list[str] = self.get_column("name")

    def read_table(self, name: str) -> pa.Table:
        """Return the table "images", "boxes", "negatives", "overlaps", "problems", "files" or "slots"."""
        if name not in self._tables:
            self._tables[name] = self.manifest.read_table(self.location, name)
        return self._tables[name]

    def get_column(self, name: str) -> list[Any]:
        """Return the column `name` of the image table."""
        if name not in self._columns:
            self._columns[name] = self.read_table("images")[name].to_pylist()
        return self._columns[name]

    @property
    def source_paths(self) -> list[str]:
        """The inputs of the build, which no output may replace."""
        return [path for path in (self.manifest.source.folder, self.manifest.source.verdicts) if path]

    @cached_property
    def objects(self) -> ObjectTable:
        return ObjectTable(self.read_table("boxes"), len(self))

    @cached_property
    def negatives(self) -> BoxTable:
        """The hard negatives. They are background, and are not among `objects`."""
        return BoxTable(self.read_table("negatives"), len(self))

    @cached_property
    def overlapping_pairs(self) -> np.ndarray:
        """(n, 2) indices of the images that show the same pixels."""
        return stack_columns(self.read_table("overlaps"), "first", "second")

    @cached_property
    def sizes(self) -> np.ndarray:
        """(N, 2) height and width."""
        return stack_columns(self.read_table("images"), "height", "width")

    @cached_property
    def pixel_size_m(self) -> float | None:
        """The training images' median pixel size, if all have square pixels of about that size."""
        from sarprep.raster.resampling import compute_pixel_zoom

        indices, source = self.get_split_indices("train"), self.manifest.source
        if self.manifest.is_current_format:
            sizes = stack_columns(self.read_table("images"), "pixel_width_m", "pixel_height_m")[indices]
        else:
            files = [self.get_column("file")[index] for index in indices]
            sizes = read_missing_pixel_sizes(source.folder, files, self.manifest.grey, source.units)
        if np.isnan(sizes).any():
            return None
        median = round(float(np.median(sizes)), 2)
        is_uniform = median and all((compute_pixel_zoom(median, size) == 1).all() for size in np.unique(sizes, axis=0))
        return median if is_uniform else None

    def get_split_indices(self, split: str) -> np.ndarray:
        return np.flatnonzero(np.array(self.get_column("split")) == split)

    def get_box_rows(self, split: str) -> np.ndarray:
        """Return the rows of `objects` in `split` that are not ignored."""
        return np.flatnonzero(np.isin(self.objects.images, self.get_split_indices(split)) & ~self.objects.ignored)

    def get_nonempty_indices(self, split: str) -> np.ndarray:
        """Return the indices of the images in `split` that have an object that is not ignored."""
        return np.unique(self.objects.images[self.get_box_rows(split)]).astype(np.int64)

    @cached_property
    def contrast_fit(self) -> ContrastFit:
        """The contrast prior's rule and scores."""
        return self.manifest.fit.contrast or fit_missing_contrast_prior(
            self.location, self.read_table("images"), self.read_table("boxes"), self.manifest.packs
        )

    @property
    def contrast_rule(self) -> ContrastRule:
        return self.contrast_fit.rule

    def get_shard(self, layer: str, index: int) -> Shard:
        """Return the shard that stores `layer` for the image `index`."""
        pack = self.get_column("pack")[index]
        if (layer, pack) not in self._shards:
            self._shards[layer, pack] = Shard(self.location, self.manifest.layers[layer], self.manifest.packs[pack])
        return self._shards[layer, pack]

    def get_address(self, index: int) -> tuple[int, int, int]:
        """Return the slot, height and width of the image `index`, for `Shard.read_array`."""
        return self.get_column("slot")[index], self.get_column("height")[index], self.get_column("width")[index]

    def read_layer(self, layer: str, index: int) -> np.ndarray:
        """Return `layer` of the image `index` in its stored type. It is not copied, and may be read-only."""
        if layer == "contrast" and layer not in self.manifest.layers:
            from sarprep.priors.contrast import compute_contrast_prior

            return compute_contrast_prior(self.read_layer("image", index), self.contrast_rule)
        return self.get_shard(layer, index).read_array(*self.get_address(index))

    def read_bands(self, index: int, names: Sequence[str] | None = None) -> np.ndarray:
        """Return the (C, H, W) uint8 bands `names` of the image `index`. It may be read-only.

        By default these are all of `band_names` or, if the cache has none, the grey image.
        """
        if missing := [name for name in names or () if name not in self.band_names]:
            stored = f"the bands {', '.join(self.band_names)}" if self.band_names else "one grey band"
            raise UserError(
                f"{self.url} has {stored}, and no {missing[0]}. Build a cache from files that all have "
                f"{' and '.join(names or ())}, without --band."
            )
        if not self.band_names:
            return self.read_layer("image", index)[None]
        bands = self.read_layer("bands", index)
        return bands[[self.band_names.index(name) for name in names]] if names else bands

    def load_feature(self, name: str, index: int) -> np.ndarray:
        """Return the (C, h, w) float16 feature `name` of the image `index`: read if it is stored, else computed."""
        if name in self.features:
            return self.read_layer(name, index)
        import torch

        from sarprep.features.compute import compute_feature

        return compute_feature(name, torch.tensor(self.read_layer("image", index))[None, None])[0].numpy()

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def __getitem__(self, key: str | SupportsIndex) -> Sample:
        if isinstance(key, str):
            return Sample(self, self._indices_by_name[key])
        return Sample(self, range(len(self))[operator.index(key)])  # normalizes a negative index

    def __contains__(self, name: object) -> bool:
        return name in self._indices_by_name

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(self, index) for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Cache({self.url!r}, {len(self)} images)"


def open_cache(url: "str | os.PathLike[str] | Cache") -> Cache:
    """Open a cache for reading.

    Args:
        url: Its path or fsspec URL. A `Cache` is returned unchanged.

    Raises:
        UserError: If the cache is missing, unfinished, damaged or of a newer format.
    """
    return url if isinstance(url, Cache) else Cache(url)
