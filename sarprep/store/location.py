"""File access in a cache's directory, which is local or behind an fsspec URL."""

import glob
import logging
import os
import posixpath
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import fsspec

from sarprep.utils.errors import DamagedCacheError, UserError
from sarprep.utils.outputs import CACHE_MARKER_FILE

logger = logging.getLogger(__name__)

T = TypeVar("T")
DEFAULT_DIRECTORY = "cache"
ROOT_METADATA_FILE = "zarr.json"
TABLES_DIRECTORY = "tables"
PENDING_DIRECTORY = f"{TABLES_DIRECTORY}/pending"
VERSIONS_DIRECTORY = f"{TABLES_DIRECTORY}/versions"
BACKUP_FILE = f"{TABLES_DIRECTORY}/manifest.json"  # a copy of the root metadata
OUTAGE_TIMEOUT_S, RETRY_INTERVAL_S = 90, 2
# Each storage library has its own types for connection errors, so the permanent errors are listed instead.
PERMANENT_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, TypeError, ValueError)
_DATA_FILE_PATTERN = re.compile(
    rf"({PENDING_DIRECTORY}|{VERSIONS_DIRECTORY})/.*|{TABLES_DIRECTORY}/\w+-[0-9a-f]{{20}}\.parquet"
    r"|(image|[a-z-]+-[0-9a-f]{8})/(zarr\.json|[0-9a-f]{20}/(zarr\.json|c(\.0)+))"
)


def is_data_file(name: str) -> bool:
    """Return True if a writer may delete the file `name`. Users' other files in the directory never match."""
    return bool(_DATA_FILE_PATTERN.fullmatch(name))


class Location:
    """A cache's directory. The `name` of a file is its path relative to that."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        try:
            self.fs, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False)
            self.fs.exists(self.root)
        except Exception as error:  # each storage library has its own types for a wrong address or missing credentials
            raise UserError(f"Cannot use {self.url}: {error}") from None
        self.is_local = "file" in self.fs.protocol

    @property
    def address(self) -> str:
        """The absolute path or the URL."""
        return self.root if self.is_local else self.url

    def get_path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def make_damage_error(self, name: str, reason: str) -> DamagedCacheError:
        return DamagedCacheError(self.url, name, reason)

    def call_with_retries(self, request: Callable[[], T]) -> T:
        """Return the result of the idempotent `request`, which is repeated while a remote store is unreachable."""
        deadline = None
        while True:
            try:
                return request()
            except Exception as error:
                if self.is_local or isinstance(error, PERMANENT_ERRORS):
                    raise
                if deadline is None:
                    deadline = time.monotonic() + OUTAGE_TIMEOUT_S
                    logger.warning("%s is unreachable (%s). Retrying for %d s.", self.url, error, OUTAGE_TIMEOUT_S)
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"{self.url} was unreachable for {OUTAGE_TIMEOUT_S} s ({error}). Run the command again when "
                        "it is back: finished work is kept."
                    ) from None
            time.sleep(RETRY_INTERVAL_S)

    def exists(self, name: str) -> bool:
        return self.call_with_retries(lambda: self.fs.exists(self.get_path(name)))

    def read_bytes(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        try:
            if self.is_local and start is not None and end is not None:
                # fsspec takes several times longer to open a file than a small image takes to read.
                with open(self.get_path(name), "rb") as file:
                    file.seek(start)
                    return file.read(end - start)
            return self.call_with_retries(lambda: self.fs.cat_file(self.get_path(name), start=start, end=end))
        except FileNotFoundError:
            raise self.make_damage_error(name, "is missing") from None

    def write_file(self, name: str, buffers: Iterable[Any]) -> None:
        """Atomically create or replace the file `name` with the concatenation of `buffers`."""
        path, temporary_path = self.get_path(name), self.get_path(f"{PENDING_DIRECTORY}/{uuid.uuid4().hex}.part")
        if not self.is_local:
            self._upload_file(buffers, temporary_path, path)
            return
        for file_path in (temporary_path, path):
            os.makedirs(posixpath.dirname(file_path), exist_ok=True)
        try:
            with open(temporary_path, "wb") as file:
                file.writelines(buffers)
            os.replace(temporary_path, path)
        finally:
            if os.path.exists(temporary_path):
                os.remove(temporary_path)

    def _upload_file(self, buffers: Iterable[Any], temporary_path: str, path: str) -> None:
        # `buffers` can be consumed only once, so a retry uploads from a local copy.
        with tempfile.NamedTemporaryFile(delete_on_close=False) as local_copy:
            local_copy.writelines(buffers)
            local_copy.close()

            def upload_and_rename() -> None:
                self.fs.put_file(local_copy.name, temporary_path)
                self.fs.mv(temporary_path, path)

            self.call_with_retries(upload_and_rename)

    def list_files(self) -> dict[str, float]:
        """Return the modification time of every file, by name."""
        details_by_path = self.call_with_retries(lambda: self.fs.find(self.root, detail=True))
        return {path[len(self.root) + 1 :]: _get_mtime(details) for path, details in details_by_path.items()}

    def remove_files(self, names: Iterable[str]) -> None:
        paths = [self.get_path(name) for name in names]
        for path in paths:
            self.call_with_retries(partial(self.fs.rm_file, path))
        if not self.is_local:  # an object store has no empty directories
            return
        for directory in set(map(posixpath.dirname, paths)):
            while directory != self.root and os.path.isdir(directory) and not os.listdir(directory):
                os.rmdir(directory)
                directory = posixpath.dirname(directory)


def _get_mtime(details: dict[str, Any]) -> float:
    mtime = details.get("mtime") or details.get("LastModified") or 0
    return mtime.timestamp() if hasattr(mtime, "timestamp") else mtime


def get_default_location(name: str) -> Location:
    return Location(os.path.join(DEFAULT_DIRECTORY, f"{name}.zarr"))


def list_finished_caches() -> list[str]:
    """Return the paths of the finished caches in the default directory."""
    directories = map(os.path.dirname, sorted(glob.glob(f"{DEFAULT_DIRECTORY}/*/{ROOT_METADATA_FILE}")))
    if caches := [directory for directory in directories if os.path.exists(f"{directory}/{CACHE_MARKER_FILE}")]:
        return caches
    raise UserError(f"There is no finished cache in {DEFAULT_DIRECTORY}/. Run `sarprep build`, or pass --cache.")
