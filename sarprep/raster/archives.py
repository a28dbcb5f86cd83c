"""File access by paths that may lead into a zip archive, such as `product.zip/measurement/vv.tiff`."""

import os
import re
import stat
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import IO

from sarprep.utils.errors import ImageError

ARCHIVE_PATTERN = re.compile(r"(?i)\.zip/")
CHUNK_BYTES = 1 << 20

FileVersion = tuple[str, int, int, int]


def split_archive_path(path: str) -> tuple[str, str]:
    """Return the file on disk, and the member's name if `path` leads into a zip archive or else ""."""
    for match in ARCHIVE_PATTERN.finditer(path):
        if os.path.isfile(archive_path := path[: match.end() - 1]):
            return archive_path, path[match.end() :]
    return path, ""


def require_regular_file(path: str) -> None:
    """Raise `ImageError` unless `path` is a regular file. Opening a FIFO or a device could block for ever."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        raise ImageError(f"There is no file or directory {path}.") from None
    except OSError as error:
        raise ImageError(f"Cannot read {path}: {error.strerror}.") from None
    if not stat.S_ISREG(mode):
        kind = "a directory" if stat.S_ISDIR(mode) else "a FIFO, socket or device"
        raise ImageError(f"{path} is {kind}, not a regular file. Replace or remove it.")


def _get_file_version(path: str) -> FileVersion:
    """Return a cache key that changes whenever the file at `path` may have."""
    status = os.stat(path)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(64)
def _read_member_sizes(version: FileVersion) -> dict[str, int]:
    with zipfile.ZipFile(version[0]) as archive:
        return {member.filename: member.file_size for member in archive.infolist() if not member.is_dir()}


def list_members(archive_path: str) -> dict[str, int]:
    """Map the name of each file in a zip archive to its uncompressed size in bytes."""
    require_regular_file(archive_path)
    try:
        return _read_member_sizes(_get_file_version(archive_path))
    except OSError as error:
        raise ImageError(f"Cannot read {archive_path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise ImageError(f"{archive_path} is not a complete zip file. Download it again.") from None


def get_file_size(path: str) -> int | None:
    """Return the size in bytes, or None if `path` is neither a regular file nor a member of an archive."""
    archive_path, member = split_archive_path(path)
    if member:
        return list_members(archive_path).get(member)
    return os.path.getsize(path) if os.path.isfile(path) else None


def is_file(path: str) -> bool:
    return get_file_size(path) is not None


def open_file(path: str) -> IO[bytes]:
    archive_path, member = split_archive_path(path)
    require_regular_file(archive_path)
    if not member:
        return open(path, "rb")
    with zipfile.ZipFile(archive_path) as archive:
        return archive.open(member)  # it keeps the archive's file open


def read_file(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


@lru_cache(1024)
def _verify_member(version: FileVersion, member: str) -> None:
    with zipfile.ZipFile(version[0]) as archive, archive.open(member) as stream:
        while stream.read(CHUNK_BYTES):  # zipfile compares the CRC at the end of the stream
            pass


def verify_checksums(archive_path: str, members: Sequence[str]) -> None:
    """Raise `ImageError` if one of `members` fails its CRC check, which GDAL omits. Each is checked once a process."""
    try:
        with ThreadPoolExecutor() as executor:
            list(executor.map(partial(_verify_member, _get_file_version(archive_path)), members))
    except Exception as error:  # each decompressor has its own exception type
        raise ImageError(f"Cannot read {archive_path}: {error}. Download it again.") from None
