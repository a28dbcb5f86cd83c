"""Listing the files below a directory."""

import os
import re
from collections.abc import Callable

from sarprep.utils.errors import UserError

# Hidden files, operating system metadata and Zarr caches.
IGNORED_NAME = re.compile(r"^(\.|~\$|__MACOSX$|@eaDir$|\$RECYCLE\.BIN$|System Volume Information$)|\.zarr$")
EXPORT_MARKER, EXPORT_LAYERS_DIRECTORY = ".sarprep-export", "layers"  # an export's prior maps are not dataset images
OVERLAY_DIRECTORY = re.compile(r"_GT(_|$)")  # SSDD's image copies with the labels drawn on the pixels


def list_files(root: str, on_error: Callable[[str, OSError], None] | None = None) -> list[str]:
    """Return the sorted files below `root`, relative to it. Symbolic links are followed unless they form a cycle.

    Args:
        root: The directory.
        on_error: Receives the path of each directory that cannot be listed, and the error, which is otherwise raised.
    """
    if not os.path.isdir(root):
        raise UserError(f"There is no directory {root}. Set --source to the directory of images and labels.")
    files: list[str] = []

    def visit_directory(prefix: str, ancestors: set[str]) -> None:
        directory = os.path.realpath(os.path.join(root, prefix))
        if directory in ancestors:
            return
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            if on_error is None:
                raise
            on_error(os.path.join(root, prefix), error)
            return
        is_export = any(entry.name == EXPORT_MARKER for entry in entries)
        for entry in entries:
            if IGNORED_NAME.search(entry.name) or (is_export and entry.name == EXPORT_LAYERS_DIRECTORY):
                continue
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # is_dir raises on a link loop
                files.append(prefix + entry.name)
            elif not OVERLAY_DIRECTORY.search(entry.name):
                visit_directory(f"{prefix}{entry.name}/", ancestors | {directory})

    visit_directory("", set())
    return sorted(files)


def filter_by_suffix(files: list[str], *suffixes: str) -> list[str]:
    return [file for file in files if file.lower().endswith(suffixes)]
