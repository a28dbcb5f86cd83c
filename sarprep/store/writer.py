"""Transactional updates of a cache. New files go beside the old ones, and replacing the root metadata commits them."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import pyarrow as pa
from pydantic import BaseModel

from sarprep.store.location import (
    BACKUP_FILE,
    PENDING_DIRECTORY,
    ROOT_METADATA_FILE,
    TABLES_DIRECTORY,
    Location,
    is_data_file,
)
from sarprep.store.locks import lock_cache
from sarprep.store.manifest import Manifest, encode_manifest, make_foreign_path_error, read_manifest, recover_manifest
from sarprep.store.shards import Layer, Pack, Shard, make_group_metadata
from sarprep.store.tables import encode_table
from sarprep.store.versions import create_pin, find_retained_files, get_pin_name, record_replaced_version
from sarprep.utils.errors import DamagedCacheError, UserError
from sarprep.utils.outputs import CACHE_MARKER_FILE

DAMAGE_LIST_FILE = f"{PENDING_DIRECTORY}/damaged.json"
GROUP_METADATA = json.dumps(make_group_metadata()).encode()
Model = TypeVar("Model", bound=BaseModel)


def check_writable(location: Location) -> None:
    """Raise `UserError` if `location` holds anything but a cache, or a cache of a newer format."""
    if location.exists(ROOT_METADATA_FILE):
        with suppress(DamagedCacheError):
            read_manifest(location)
    elif not location.exists(CACHE_MARKER_FILE) and location.exists(""):
        names = [path.rpartition("/")[2] for path in location.fs.ls(location.root, detail=False)]
        was_killed_before_marker = names == [TABLES_DIRECTORY] and not location.list_files()
        if not was_killed_before_marker and not all(name.startswith(".") for name in names):
            raise make_foreign_path_error(location)


def _list_group_files(manifest: Manifest) -> list[str]:
    return [f"{group}/zarr.json" for group in (TABLES_DIRECTORY, *(layer.group for layer in manifest.layers.values()))]


def _list_shards(location: Location, manifest: Manifest) -> list[Shard]:
    return [Shard(location, layer, pack) for layer in manifest.layers.values() for pack in manifest.packs.values()]


def _list_data_files(location: Location, manifest: Manifest) -> set[str]:
    """Return every file of the version that `manifest` describes, except its root metadata."""
    shard_files = (name for shard in _list_shards(location, manifest) for name in shard.files)
    return {*_list_group_files(manifest), *manifest.tables.values(), *shard_files}


def find_group_damage(location: Location, manifest: Manifest) -> list[DamagedCacheError]:
    return [
        location.make_damage_error(name, "is missing or changed")
        for name in _list_group_files(manifest)
        if not location.exists(name) or location.read_bytes(name) != GROUP_METADATA
    ]


def record_damage(location: Location, files: list[str]) -> None:
    """Mark `files` for the next build to write again."""
    with suppress(OSError):  # a read-only cache can still be verified
        location.write_file(DAMAGE_LIST_FILE, [json.dumps(files).encode()])


class Writer:
    """One transaction. `previous` is the manifest that it will replace, if there is one."""

    def __init__(self, location: Location, require_lock: Callable[[], None]) -> None:
        self.location, self._require_lock = location, require_lock
        self._mtimes = location.list_files()  # of the files that existed at the start
        if DAMAGE_LIST_FILE in self._mtimes:
            for name in json.loads(location.read_bytes(DAMAGE_LIST_FILE)):
                self._mtimes.pop(name, None)
        self._shard_validity: dict[str, bool] = {}
        self.previous: Manifest | None
        self.previous, self._previous_root = recover_manifest(location) or (None, b"")
        self._previous_files = _list_data_files(location, self.previous) if self.previous else set()
        self._is_root_intact = self._has_content(ROOT_METADATA_FILE, self._previous_root)
        location.remove_files(
            name for name in self._mtimes if name.startswith(PENDING_DIRECTORY) and name.endswith(".part")
        )

    def read_previous_table(self, name: str) -> pa.Table | None:
        """Return the table `name` of the previous version, or None if there is none or it is damaged."""
        with suppress(DamagedCacheError):
            if self.previous:
                return self.previous.read_table(self.location, name)
        return None

    def _get_age_at_commit(self, name: str) -> float:
        """Return the seconds from a file's last change to the last commit; negative if that did not include it."""
        if self._is_root_intact and name in self._previous_files and name in self._mtimes:
            return self._mtimes[ROOT_METADATA_FILE] - self._mtimes[name]
        return -1

    def has_shard(self, shard: Shard) -> bool:
        """Return True if `shard` was intact at the start. One that is unchanged since the last commit is not read."""
        if shard.data_file not in self._shard_validity:
            is_present = all(name in self._mtimes for name in shard.files)
            is_committed = min(map(self._get_age_at_commit, shard.files)) > 0
            self._shard_validity[shard.data_file] = is_present and (is_committed or shard.find_damage() is None)
        return self._shard_validity[shard.data_file]

    def find_missing_shards(self, layer: Layer, packs: Iterable[Pack]) -> list[Shard]:
        return [shard for pack in packs if not self.has_shard(shard := Shard(self.location, layer, pack))]

    def require_space(self, byte_count: float) -> None:
        if self.location.is_local and byte_count > (free_bytes := shutil.disk_usage(self.location.root).free):
            raise UserError(
                f"{self.location.url} needs about {byte_count / 1e6:,.0f} MB more, and its disk has "
                f"{free_bytes / 1e6:,.0f} MB free. Free some space, choose another --cache, or select fewer --features."
            )

    def load_or_compute(self, key: str, model_type: type[Model], compute: Callable[[], Model]) -> Model:
        """Return the result of `compute`, stored under `key` until the commit so that a resumed command reuses it."""
        name = f"{PENDING_DIRECTORY}/{key}.json"
        if name in self._mtimes:
            return model_type.model_validate_json(self.location.read_bytes(name))
        result = compute()
        self.location.write_file(name, [result.model_dump_json().encode()])
        return result

    def discard_shards(self, shards: Iterable[Shard]) -> None:
        """Remove those of `shards` that this transaction added."""
        self._require_lock()
        added_files = (name for shard in shards for name in shard.files if name not in self._mtimes)
        self.location.remove_files(filter(self.location.exists, added_files))

    def _has_content(self, name: str, data: bytes) -> bool:
        return name in self._mtimes and self.location.read_bytes(name) == data

    def _write_if_changed(self, name: str, data: bytes) -> None:
        if not self._has_content(name, data):
            self.location.write_file(name, [data])

    def write_tables(self, tables: dict[str, pa.Table]) -> dict[str, str]:
        """Store `tables`, and return their file names."""
        files = {}
        for name, table in tables.items():
            files[name], data = encode_table(name, table)
            self._write_if_changed(files[name], data)
        return files

    def commit(self, manifest: Manifest) -> None:
        """Make `manifest` current, then remove the files that neither it nor an open reader needs."""
        self._require_lock()
        for name in _list_group_files(manifest):
            self._write_if_changed(name, GROUP_METADATA)
        if not (self.previous and self.previous.is_current_format):  # reused shards may lack dimension names
            for shard in filter(self.has_shard, _list_shards(self.location, manifest)):
                self._write_if_changed(shard.metadata_file, shard.encode_metadata())
        root_metadata = self._previous_root if manifest == self.previous else encode_manifest(manifest)
        live_files = _list_data_files(self.location, manifest)
        if root_metadata != self._previous_root:
            create_pin(self.location, root_metadata)
            if self.previous:
                record_replaced_version(self.location, self._previous_root, self._previous_files)
        self._write_if_changed(BACKUP_FILE, root_metadata)
        # Later transactions trust every file that is older than the root, so callers must have checked each shard.
        if root_metadata != self._previous_root or min(map(self._get_age_at_commit, live_files)) < 0:
            self.location.write_file(ROOT_METADATA_FILE, [root_metadata])
        names = self.location.list_files()
        kept_files = {*live_files, get_pin_name(root_metadata), *find_retained_files(self.location, names)}
        self.location.remove_files(name for name in names if is_data_file(name) and name not in kept_files)


@contextmanager
def open_writer(location: Location) -> Iterator[Writer]:
    check_writable(location)
    if not location.exists(CACHE_MARKER_FILE):  # written first, so that an unfinished cache is recognized
        if location.is_local:
            location.fs.makedirs(location.get_path(TABLES_DIRECTORY), exist_ok=True)
        text = b"A sarprep cache. It is finished once ../zarr.json exists.\n"
        location.call_with_retries(lambda: location.fs.pipe_file(location.get_path(CACHE_MARKER_FILE), text))
    with lock_cache(location) as require_lock:
        yield Writer(location, require_lock)
