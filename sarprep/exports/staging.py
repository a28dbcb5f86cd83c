"""Atomic replacement of a directory."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sarprep.store.locks import lock_file

STAGING_SUFFIX = ".sarprep-partial"
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # from Linux's fcntl.h and fs.h


def _try_exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one system call. Return False if the platform or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0)


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, without the staging directory of an interrupted replacement."""
    return [entry for entry in directory.iterdir() if not entry.name.endswith(STAGING_SUFFIX)]


@contextmanager
def replace_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, which replaces the resolved path `directory` unless the block raises.

    A kill leaves `directory` complete, old or new; where paths cannot be swapped, it may also be absent. The staging
    directory that a kill leaves is visible, and the next call removes it. A mount point and the working directory
    cannot be replaced, so their entries are renamed one by one.
    """
    is_pinned = directory == Path.cwd() or os.path.ismount(directory)
    staging_directory = (directory if is_pinned else directory.parent) / f"{directory.name}{STAGING_SUFFIX}"
    new_directory, old_directory = staging_directory / "new", staging_directory / "old"
    staging_directory.mkdir(parents=True, exist_ok=True)
    with lock_file(staging_directory / "lock", str(directory)):
        try:
            for path in (new_directory, old_directory):
                shutil.rmtree(path, ignore_errors=True)
                path.mkdir()
            yield new_directory
            if is_pinned:
                for source, target in ((directory, old_directory), (new_directory, directory)):
                    for entry in list_entries(source):
                        entry.rename(target / entry.name)
            elif not directory.exists():
                new_directory.rename(directory)
            else:
                shutil.copymode(directory, new_directory)
                if not _try_exchange(new_directory, directory):
                    directory.rename(old_directory / directory.name)
                    new_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
