"""Overwrite protection for every command's output files.

An existing file is replaced only if it is unchanged since one of our commands wrote it and no process has it open, or
with `overwrite`. Each write records the file's name and content digest as an empty file in the user's state
directory. So output directories hold only outputs and may be moved, and a lost record only causes a refusal.
"""

import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import platformdirs

from sarprep.utils.errors import UserError
from sarprep.utils.files import write_atomically
from sarprep.utils.hashing import hash_files, hash_values

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
CACHE_MARKER_FILE = "tables/sarprep.txt"
SQLITE_JOURNAL_SUFFIXES = ("-wal", "-journal")
# LibreOffice, Microsoft Office and Vim close a document after reading it, and mark it with one of these.
EDITOR_LOCK_FORMATS = (".~lock.{}#", "~${}", ".{}.swp")


def _get_record_path(name: str, content_path: Path) -> Path:
    digest = hash_values(name, hash_files(content_path))
    return platformdirs.user_state_path("sarprep") / "outputs" / digest[:2] / digest


def _record_digest(name: str, content_path: Path) -> None:
    record_path = _get_record_path(name, content_path)
    try:
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.touch()
    except OSError as error:
        logger.warning("Cannot record the digest of %s (%s). Replacing it will need --overwrite.", name, error)


def record_output(path: PathLike) -> None:
    """Record the current content of `path` as ours."""
    real_path = Path(path).resolve()
    _record_digest(real_path.name, real_path)


def is_unchanged_output(path: PathLike) -> bool:
    """Return True if one of our commands wrote a file with the name and the current content of `path`."""
    real_path = Path(path).resolve()
    return real_path.is_file() and os.path.exists(_get_record_path(real_path.name, real_path))


def _find_open_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Map each of the resolved `paths` that is open to a description of the program that has it open."""
    programs, paths_by_name = {}, {str(path): path for path in paths}
    if not paths_by_name:
        return {}
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # it has exited, or belongs to another user
            for file in process.open_files():
                if file.path in paths_by_name:
                    programs[paths_by_name[file.path]] = f"{process.name()} (process {process.pid})"
    for path in paths_by_name.values():
        for lock_format in EDITOR_LOCK_FORMATS:
            if os.path.exists(lock_path := path.with_name(lock_format.format(path.name))):
                programs[path] = f"an editor (its lock file is {lock_path.name})"
    return programs


def _is_database_locked(path: Path) -> bool:
    """Ask SQLite, which also sees other users' connections. It recovers the journal of a crashed program."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=0, uri=True)) as connection:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
    except sqlite3.Error as error:
        return error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
    return False


def _is_geopackage(path: Path) -> bool:
    return path.suffix.lower() == ".gpkg"


def require_closed(path: PathLike) -> None:
    """Raise `UserError` if a program has the GeoPackage at `path` open. Replacing it would corrupt it."""
    real_path = Path(path).resolve()
    program = _find_open_files([real_path]).get(real_path) if real_path.exists() else None
    if program or _is_database_locked(real_path):
        raise UserError(f"{path} is open in {program or 'another program'}. Close it, or choose another output path.")
    for suffix in SQLITE_JOURNAL_SUFFIXES:
        # SQLite would apply a journal that is left here to the new database.
        if os.path.isfile(journal_path := f"{real_path}{suffix}") and os.path.getsize(journal_path):
            raise UserError(
                f"{path} has uncommitted changes in {journal_path}. Close the program that has it open, or choose "
                "another output path."
            )


def _is_in_cache(path: Path) -> bool:
    """Return True for the root metadata of any cache, and for every path in its subdirectories."""
    for directory in path.parents:
        if os.path.exists(directory / CACHE_MARKER_FILE):
            return path.parent != directory or path.name == "zarr.json"
    return False


def _check_replaceable(path: PathLike, overwrite: bool) -> None:
    real_path = Path(path).resolve()
    if real_path.is_dir():
        raise UserError(f"{path} is a directory. The output path must name a file.")
    if real_path.exists() and not real_path.is_file():
        raise UserError(f"{path} is not a regular file. Choose another output path.")
    if _is_in_cache(real_path):
        raise UserError(f"{path} belongs to a cache. Choose another output path.")
    if _is_geopackage(real_path):
        require_closed(path)
    if not overwrite and real_path.exists() and real_path.stat().st_size and not is_unchanged_output(real_path):
        raise UserError(
            f"{path} exists and was edited, or written by another program. Choose another output path, or pass "
            "--overwrite to replace it."
        )


def check_output_paths(paths: Iterable[PathLike], overwrite: bool = False, protected: Iterable[PathLike] = ()) -> None:
    """Raise `UserError` unless every one of `paths` may be written. Call this before a command's computation.

    Args:
        paths: The files that the command will write.
        overwrite: Allow replacing a file that is not an unchanged output, or that is open and is not a GeoPackage.
        protected: What is never replaced, even with `overwrite`: files, which need not exist yet, and directories,
            in which every existing file but an unchanged output is protected.
    """
    protected_paths = {Path(path).resolve() for path in protected}
    paths_by_real_path: dict[Path, PathLike] = {}
    for path in paths:
        real_path = Path(path).resolve()
        if real_path in paths_by_real_path:
            raise UserError(f"{path} is named for two outputs. Give each its own path.")
        paths_by_real_path[real_path] = path
        # A symbolic link may lead into a protected directory, or out of one.
        parents = {*real_path.parents, *(parent.resolve() for parent in Path(path).absolute().parents)}
        is_input = real_path.is_file() and parents & protected_paths and not is_unchanged_output(real_path)
        if is_input or (real_path in protected_paths and not real_path.is_dir()):
            raise UserError(f"{path} is an input, and is never replaced. Choose another output path.")
        _check_replaceable(path, overwrite)
    if not overwrite:
        existing_paths = (path for path in paths_by_real_path if path.exists() and not _is_geopackage(path))
        for real_path, program in _find_open_files(existing_paths).items():
            raise UserError(f"{paths_by_real_path[real_path]} is open in {program}. Close it, or pass --overwrite.")


@contextmanager
def write_output(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, then atomically rename it to `path` and record its digest.

    Raises:
        UserError: If `path` was edited, or opened as a GeoPackage, since `check_output_paths`. It is then unchanged.
    """
    real_path = Path(path).resolve()
    with write_atomically(real_path) as temporary_path:
        yield temporary_path
        _check_replaceable(path, overwrite)
        _record_digest(real_path.name, temporary_path)  # before the rename, so that a kill leaves no unrecorded output
