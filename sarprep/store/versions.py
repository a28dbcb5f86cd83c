"""Retention of a replaced cache version's files while a process still reads them.

Each version has an empty file, its *pin*, on which every open `Cache` holds a shared lock. That needs no write
access, and ends with the process. A writer records the files of the version that it replaces, and keeps them until
the pin is unlocked. Object stores and Windows have no shared locks, so there the files are kept for a fixed time.
"""

import os
import sys
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from sarprep.store.location import ROOT_METADATA_FILE, VERSIONS_DIRECTORY, Location
from sarprep.store.manifest import Manifest, decode_manifest, read_root_metadata
from sarprep.utils.hashing import hash_bytes, hash_values
from sarprep.utils.outputs import CACHE_MARKER_FILE

if sys.platform != "win32":
    import fcntl

RETENTION_S = 7 * 24 * 3600


class _ReplacedVersion(BaseModel):
    time: float
    pin: str
    files: list[str]


def _supports_pins(location: Location) -> bool:
    return location.is_local and sys.platform != "win32"


def get_pin_name(root_metadata: bytes) -> str:
    return f"{VERSIONS_DIRECTORY}/{hash_bytes(root_metadata)}.lock"


def _find_pin(location: Location, root_metadata: bytes) -> str:
    """Return the file that readers lock: the version's pin or, if it has none, the cache's marker."""
    name = get_pin_name(root_metadata)
    return name if location.exists(name) else CACHE_MARKER_FILE


def create_pin(location: Location, root_metadata: bytes) -> None:
    if _supports_pins(location) and not location.exists(name := get_pin_name(root_metadata)):
        location.write_file(name, [])


def read_pinned_manifest(location: Location, reader: object) -> Manifest:
    """Return the current manifest. Its files are retained for the lifetime of `reader`."""
    while True:
        root_metadata = read_root_metadata(location)
        manifest = decode_manifest(location, root_metadata)
        if not _supports_pins(location):
            return manifest
        with suppress(OSError):  # a file system without locks has no writers either
            descriptor = os.open(location.get_path(_find_pin(location, root_metadata)), os.O_RDONLY)
            weakref.finalize(reader, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if location.read_bytes(ROOT_METADATA_FILE) == root_metadata:  # else it was replaced before the lock
            return manifest


def record_replaced_version(location: Location, root_metadata: bytes, files: Iterable[str]) -> None:
    version = _ReplacedVersion(time=time.time(), pin=_find_pin(location, root_metadata), files=sorted(files))
    name = f"{VERSIONS_DIRECTORY}/{hash_values(get_pin_name(root_metadata), version.pin)}.json"
    location.write_file(name, [version.model_dump_json().encode()])


def _may_have_readers(location: Location, version: _ReplacedVersion) -> bool:
    if not _supports_pins(location):
        return time.time() - version.time < RETENTION_S
    try:
        with open(location.get_path(version.pin), "r+b") as pin:
            fcntl.flock(pin, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def find_retained_files(location: Location, names: Iterable[str]) -> set[str]:
    """Return the files, records and pins of the replaced versions among `names` that may have readers."""
    retained = set()
    for name in names:
        if name.startswith(VERSIONS_DIRECTORY) and name.endswith(".json"):
            with suppress(ValidationError):  # a damaged record retains nothing
                version = _ReplacedVersion.model_validate_json(location.read_bytes(name))
                if _may_have_readers(location, version):
                    retained |= {name, version.pin, *version.files}
    return retained
