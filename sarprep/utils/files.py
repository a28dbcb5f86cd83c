"""Atomic replacement of a local file."""

import os
import platform
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

# A process id identifies a process only on its own host, and the directory may be shared.
TEMPORARY_PREFIX = f".sarprep-{zlib.crc32(platform.node().encode()):08x}-"


@lru_cache(16)
def _remove_orphaned_files(directory: Path, current_second: int) -> None:
    """Remove the temporary files of killed processes. `current_second` limits this to one scan a second."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        import psutil

        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(path.name.removeprefix(TEMPORARY_PREFIX).partition(".")[0])):
                path.unlink()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which is renamed to `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_orphaned_files(path.parent, int(time.monotonic()))
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
