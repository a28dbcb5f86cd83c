"""The root metadata of a cache: its format version, every option, and everything fitted."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from sarprep.priors.parameters import Brightness, ContrastFit, Grid, PriorRule, Selection
from sarprep.raster.radiometry import GreyRule
from sarprep.store.location import BACKUP_FILE, ROOT_METADATA_FILE, Location
from sarprep.store.migrations import FORMAT_VERSION, read_upgraded_table, upgrade_manifest
from sarprep.store.shards import (
    PIXEL_LAYER_NAMES,
    PRIOR_LAYER_NAMES,
    Layer,
    Pack,
    make_array_metadata,
    make_group_metadata,
    make_prior_layer,
)
from sarprep.utils.errors import DamagedCacheError, UserError
from sarprep.utils.hashing import hash_bytes, hash_values
from sarprep.utils.outputs import CACHE_MARKER_FILE

if TYPE_CHECKING:
    import pyarrow as pa

# The consolidated metadata is for zarr and xarray. It comes last, so that `decode_manifest` need not parse it.
_CONSOLIDATED_PREFIX = b', "consolidated_metadata": {"kind": "inline", "must_understand": false, "metadata": '


class Source(BaseModel, frozen=True):
    """The options with which the dataset was read."""

    dataset: str | None = None
    folder: str | None = None  # the absolute path of --source, which may be a file of reviewed detections
    verdicts: str | None = None
    split: str = "official"
    seed: int = 0
    units: str | None = None
    band: int | str | None = None
    tile_size: int | None = None
    keep_unlabelled: bool = False
    skip_unlabelled: bool = False
    rename: dict[str, str] = {}


class Fit(BaseModel, frozen=True):
    """The priors' parameters, as fitted on the training split."""

    training_digest: str
    brightness: Brightness
    dbscan: Selection
    tuned: bool  # `dbscan` is the grid's best cell, and was not given by the user
    grid: Grid | None
    contrast: ContrastFit | None  # None if the contrast prior is not stored

    @property
    def rule(self) -> PriorRule:
        return PriorRule.from_fit(self.brightness, self.dbscan)

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers that store the priors."""
        layers = {"prior": make_prior_layer("prior", self.rule)}
        if self.contrast:
            layers["contrast"] = make_prior_layer("contrast", self.contrast.rule)
        return layers


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    source: Source
    label_format: str
    classes: list[str]
    band_names: list[str]
    counts: dict[str, Any]
    grey: GreyRule
    fit: Fit
    adjacency: list[list[float]]
    layers: dict[str, Layer]
    packs: dict[str, Pack]
    tables: dict[str, str]

    @property
    def features(self) -> list[str]:
        return [name for name in self.layers if name not in (*PIXEL_LAYER_NAMES, *PRIOR_LAYER_NAMES)]

    @property
    def is_current_format(self) -> bool:
        return self.format_version == FORMAT_VERSION

    def read_table(self, location: Location, name: str) -> "pa.Table":
        return read_upgraded_table(location, name, self.tables, self.classes)


def encode_manifest(manifest: Manifest) -> bytes:
    nodes = {}
    for layer in manifest.layers.values():
        nodes[layer.group] = make_group_metadata()
        nodes |= {f"{layer.group}/{key}": make_array_metadata(layer, pack) for key, pack in manifest.packs.items()}
    consolidated = json.dumps(nodes).encode() + b"}}"
    content = manifest.model_dump(mode="json") | {"consolidated_digest": hash_bytes(consolidated)}
    group = json.dumps(make_group_metadata({"sarprep": content | {"checksum": hash_values(content)}})).encode()
    return group.removesuffix(b"}") + _CONSOLIDATED_PREFIX + consolidated


def read_root_metadata(location: Location) -> bytes:
    """Return the root metadata, or raise `UserError` if there is no finished cache at `location`."""
    if location.exists(ROOT_METADATA_FILE):
        return location.read_bytes(ROOT_METADATA_FILE)
    if location.exists(CACHE_MARKER_FILE):
        raise UserError(f"The cache {location.url} is unfinished. Run `sarprep build` as before to finish it.")
    if location.exists(""):
        raise make_foreign_path_error(location)
    raise UserError(f"There is no cache at {location.url}. Create one with `sarprep build`.")


def decode_manifest(location: Location, root_metadata: bytes) -> Manifest:
    group, prefix, consolidated = root_metadata.partition(_CONSOLIDATED_PREFIX)
    try:
        content = json.loads(group + b"}" if prefix else group)["attributes"]["sarprep"]
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        if location.exists(CACHE_MARKER_FILE):
            raise _make_root_damage_error(location, "is unreadable") from None
        raise make_foreign_path_error(location) from None
    if is_newer:
        raise UserError(
            f"The cache {location.url} has format version {content['format_version']}, newer than the "
            f"{FORMAT_VERSION} that this sarprep reads. Upgrade sarprep, or build another cache."
        )
    is_consolidated_damaged = prefix and content.get("consolidated_digest") != hash_bytes(consolidated)
    if content.pop("checksum", None) != hash_values(content) or is_consolidated_damaged:
        raise _make_root_damage_error(location, "fails its checksum")
    return Manifest.model_validate(upgrade_manifest(content))


def read_manifest(location: Location) -> Manifest:
    return decode_manifest(location, read_root_metadata(location))


def recover_manifest(location: Location) -> tuple[Manifest, bytes] | None:
    """Return the manifest and its bytes from the root metadata or, if that is damaged or missing, from its backup."""
    for name in (ROOT_METADATA_FILE, BACKUP_FILE):
        with suppress(DamagedCacheError):
            root_metadata = location.read_bytes(name)
            return decode_manifest(location, root_metadata), root_metadata
    return None


def find_backup_damage(location: Location) -> list[DamagedCacheError]:
    try:
        if location.exists(BACKUP_FILE):
            decode_manifest(location, location.read_bytes(BACKUP_FILE))
    except DamagedCacheError as error:
        return [location.make_damage_error(BACKUP_FILE, error.reason)]
    return []


def _make_root_damage_error(location: Location, reason: str) -> DamagedCacheError:
    remedy = f"Repair it with `sarprep build --cache {location.url}`."
    return DamagedCacheError(location.url, ROOT_METADATA_FILE, reason, remedy)


def make_foreign_path_error(location: Location) -> UserError:
    return UserError(f"{location.url} exists and is not a sarprep cache. Choose another path.")
