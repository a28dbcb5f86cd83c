"""Zarr 3 arrays of one shard each, with one chunk per image.

A *pack* is a group of images of similar size. A *layer* is one array per image: the grey pixels, the named bands, a
prior or a feature. The array `<layer group>/<pack>` is named by digests of all its inputs, so an existing shard is
complete and immutable.

This module encodes and decodes shards itself: zarr takes longer to fetch a chunk than a JPEG takes to decode, and
buffers a whole shard to write it. The tests read the shards with zarr.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import google_crc32c
import numpy as np
from pydantic import BaseModel

from sarprep.features.registry import FEATURES
from sarprep.priors.parameters import ContrastRule, PriorRule
from sarprep.store.location import Location
from sarprep.utils.errors import DamagedCacheError
from sarprep.utils.hashing import hash_values

BLOSC_BLOCK_BYTES = 1 << 20
CHECKSUM_BYTES, INDEX_ENTRY_BYTES = 4, 16
PRIOR_BYTES_PER_PIXEL = 0.02
Size = tuple[int, int]  # height, width


class Pack(BaseModel, frozen=True):
    key: str
    count: int
    height: int
    width: int

    @classmethod
    def from_sizes(cls, key: str, sizes: Sequence[Size]) -> "Pack":
        heights, widths = zip(*sizes, strict=True)
        return cls(key=key, count=len(sizes), height=max(heights), width=max(widths))

    @property
    def pixel_count(self) -> int:
        return self.count * self.height * self.width


class Layer(BaseModel, frozen=True):
    group: str
    dtype: str
    channels: int | None = None  # None if there is no channel axis
    stride: int = 1
    compressed: bool = True
    parameters: dict[str, Any] = {}

    def get_shape(self, height: int, width: int) -> tuple[int, ...]:
        plane = height // self.stride, width // self.stride
        return (self.channels, *plane) if self.channels else plane


IMAGE_LAYER = Layer(group="image", dtype="uint8", compressed=False)  # speckle is nearly incompressible
PIXEL_LAYER_NAMES = ("image", "bands")
PRIOR_LAYER_NAMES = ("prior", "contrast")


def _make_layer(name: str, parameters: dict[str, Any], **fields: Any) -> Layer:
    return Layer(group=f"{name}-{hash_values(parameters)[:8]}", parameters=parameters, **fields)


def make_pixel_layers(band_names: Sequence[str]) -> dict[str, Layer]:
    """Return the grey layer and, unless `band_names` is empty, the layer of the named bands."""
    if not band_names:
        return {"image": IMAGE_LAYER}
    bands = _make_layer("bands", {"names": list(band_names)}, dtype="uint8", channels=len(band_names), compressed=False)
    return {"image": IMAGE_LAYER, "bands": bands}


def make_prior_layer(name: str, rule: PriorRule | ContrastRule) -> Layer:
    return _make_layer(name, rule.model_dump(mode="json"), dtype="bool")


def make_feature_layer(name: str) -> Layer:
    feature, dtype = FEATURES[name], "bool" if name == "canny" else "float16"
    return _make_layer(name, feature.definition, dtype=dtype, channels=feature.channels, stride=feature.stride)


def estimate_bytes_per_pixel(name: str, layer: Layer) -> float:
    if name in FEATURES:
        return FEATURES[name].bytes_per_pixel
    return PRIOR_BYTES_PER_PIXEL if name in PRIOR_LAYER_NAMES else layer.channels or 1


def make_group_metadata(attributes: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def _make_extension(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration} if configuration else {"name": name}


def make_array_metadata(layer: Layer, pack: Pack) -> dict[str, Any]:
    item_size, chunk_shape = np.dtype(layer.dtype).itemsize, layer.get_shape(pack.height, pack.width)
    blosc = _make_extension(
        "blosc", cname="zstd", clevel=1, shuffle="bitshuffle", typesize=item_size, blocksize=BLOSC_BLOCK_BYTES
    )
    serializer, checksum = _make_extension("bytes", endian="little"), _make_extension("crc32c")
    sharding = _make_extension(
        "sharding_indexed",
        chunk_shape=[1, *chunk_shape],
        codecs=[serializer, blosc, checksum] if layer.compressed else [serializer, checksum],
        index_codecs=[serializer, checksum],
        index_location="end",
    )
    # xarray requires one length for each dimension name in a group, and the packs of a group differ in size.
    slot, y, x = (f"{axis}_{pack.key[:8]}" for axis in ("slot", "y", "x"))
    shape = [pack.count, *chunk_shape]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": layer.dtype,
        "fill_value": False if layer.dtype == "bool" else 0,
        "chunk_grid": _make_extension("regular", chunk_shape=shape),
        "chunk_key_encoding": _make_extension("default", separator="."),
        "codecs": [sharding],
        "dimension_names": [slot, "channel", y, x] if layer.channels else [slot, y, x],
    }


def _compute_checksum(data: Any) -> bytes:
    return google_crc32c.value(data).to_bytes(CHECKSUM_BYTES, "little")


class Shard:
    """One layer of one pack."""

    def __init__(self, location: Location, layer: Layer, pack: Pack) -> None:
        self.location, self.layer, self.pack = location, layer, pack
        self.chunk_shape = layer.get_shape(pack.height, pack.width)
        self.metadata_file = f"{layer.group}/{pack.key}/zarr.json"
        self.data_file = f"{layer.group}/{pack.key}/c" + ".0" * (1 + len(self.chunk_shape))

    @property
    def files(self) -> tuple[str, str]:
        return self.metadata_file, self.data_file

    def encode_metadata(self) -> bytes:
        return json.dumps(make_array_metadata(self.layer, self.pack)).encode()

    def _encode_chunk(self, array: np.ndarray) -> Any:
        if array.shape != self.chunk_shape:
            padded = np.zeros(self.chunk_shape, self.layer.dtype)
            padded[..., : array.shape[-2], : array.shape[-1]] = array
            array = padded
        array = np.ascontiguousarray(array, self.layer.dtype)
        if not self.layer.compressed:
            return array.reshape(-1).data
        from numcodecs import blosc

        return blosc.compress(array, b"zstd", 1, blosc.BITSHUFFLE, BLOSC_BLOCK_BYTES)

    def write_arrays(self, arrays: Iterable[np.ndarray]) -> None:
        """Store one of `arrays` in each slot, holding one in memory at a time."""

        def generate_buffers() -> Iterator[Any]:
            lengths = []
            for chunk in map(self._encode_chunk, arrays):
                yield chunk
                yield _compute_checksum(chunk)
                lengths.append(len(chunk) + CHECKSUM_BYTES)
            index = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1).astype("<u8").tobytes()
            yield index + _compute_checksum(index)

        self.location.write_file(self.data_file, generate_buffers())
        self.location.write_file(self.metadata_file, [self.encode_metadata()])

    def _read_checked_range(self, start: int, end: int | None) -> memoryview:
        data = memoryview(self.location.read_bytes(self.data_file, start, end))
        payload, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
        if not payload or _compute_checksum(payload) != checksum:
            raise self.location.make_damage_error(self.data_file, "fails its checksum")
        return payload

    @cached_property
    def _index(self) -> np.ndarray:
        index_size = INDEX_ENTRY_BYTES * self.pack.count + CHECKSUM_BYTES
        return np.frombuffer(self._read_checked_range(-index_size, None), "<u8").reshape(-1, 2)

    def _read_chunk(self, slot: int) -> memoryview:
        start, length = self._index[slot].tolist()
        return self._read_checked_range(start, start + length)

    def read_array(self, slot: int, height: int, width: int) -> np.ndarray:
        """Return the array of the `height` × `width` image in `slot`. It may be read-only."""
        if self.layer.compressed:
            from numcodecs import blosc

            chunk = np.empty(self.chunk_shape, self.layer.dtype)
            blosc.decompress(self._read_chunk(slot), chunk)
        else:
            chunk = np.frombuffer(self._read_chunk(slot), self.layer.dtype).reshape(self.chunk_shape)
        return chunk[..., : height // self.layer.stride, : width // self.layer.stride]

    def find_damage(self) -> DamagedCacheError | None:
        metadata = make_array_metadata(self.layer, self.pack)
        unnamed = {key: value for key, value in metadata.items() if key != "dimension_names"}  # before format 3
        try:
            if self.location.read_bytes(self.metadata_file) not in (
                self.encode_metadata(),
                json.dumps(unnamed).encode(),
            ):
                raise self.location.make_damage_error(self.metadata_file, "differs from what was written")
            for slot in range(self.pack.count):
                self._read_chunk(slot)
        except DamagedCacheError as error:
            return error
        return None
