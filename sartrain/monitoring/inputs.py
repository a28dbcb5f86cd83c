"""The inputs of `predict`: local products, arrays, and groups of files in an object store."""

import os
import posixpath
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sarprep import UserError
from sarprep.products.base import Product
from sarprep.products.discovery import find_product, find_products, group_product_files
from sarprep.products.measurements import drop_ancillary_images, filter_image_files
from sarprep.products.mosaics import merge_abutting_products
from sarprep.utils.hashing import hash_values
from sartrain.monitoring.identifiers import compute_content_digest, compute_fingerprint, compute_scene_id

PathLike = str | os.PathLike[str]
DEMO_INPUT = "demo"
CONTAINER_PATTERN = re.compile(r"(?i)\.(zip|nc4?|dim)$|(^|/)IMG-[HV]{2}-ALOS")  # scenes that have no image suffix
VERSION_FIELDS = ("size", "ETag", "etag", "LastModified", "mtime")  # of an object's entry in a listing


@dataclass
class LocalInput:
    """One scene that the searching process can open directly."""

    file: str  # as the outputs name it
    source: Product | np.ndarray
    path: str | None = None  # the absolute path or URL that reopens it; None for an array and for the demo scene

    @cached_property
    def files(self) -> list[str]:
        """Every file that its pixels and georeference depend on."""
        if isinstance(self.source, np.ndarray):
            return []
        try:
            return self.source.list_files()
        except Exception:  # the search reports the error, for this input alone
            return list(self.source.measurement_paths)

    @cached_property
    def fingerprint(self) -> str | None:
        return compute_fingerprint(self.files) if self.path else None

    @cached_property
    def scene_id(self) -> str:
        return compute_scene_id(self.source)

    @cached_property
    def content_digest(self) -> str:
        return compute_content_digest(self.files)

    def make_absolute(self) -> "LocalInput":
        """Return a copy that a process with another working directory can open."""
        if isinstance(self.source, np.ndarray):
            return self
        paths = tuple(map(os.path.abspath, self.source.measurement_paths))
        return replace(self, source=replace(self.source, measurement_paths=paths))


@dataclass
class RemoteInput:
    """The objects that may belong to one acquisition. Only local files are opened, so they are downloaded first."""

    file: str  # the URL of its first image or archive
    protocol: str
    root_key: str  # the object or directory that the user named
    versions: dict[str, Any] = field(repr=False)  # each object's key, with its size and checksum

    @property
    def path(self) -> str:
        return self.file

    @property
    def fingerprint(self) -> str:
        return hash_values(self.protocol, self.versions)

    def download_scenes(self, directory: str, band: int | str | None) -> list[LocalInput]:
        """Copy each object to `directory`/KEY, and return the scenes among them."""
        filesystem, _ = _open_filesystem(self.file)
        for key in self.versions:
            if ".." in PurePosixPath(key).parts:
                raise UserError(f"The object key {key} contains '..'. Rename it.")
            (local_path := Path(directory, key.lstrip("/"))).parent.mkdir(parents=True, exist_ok=True)
            filesystem.get_file(key, str(local_path))
        root = os.path.join(directory, self.root_key.strip("/"))
        products = find_products(root, band)
        if os.path.isdir(root) and [each.path for each in products] == [root]:
            return []  # such as a zip of AIS data in the same directory
        urls = [f"{self.protocol}://{Path(each.path).relative_to(directory).as_posix()}" for each in products]
        return [LocalInput(url, product, url) for url, product in zip(urls, products, strict=True)]


SceneInput = LocalInput | RemoteInput


def _open_filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    return fsspec.url_to_fs(url, use_listings_cache=False)


def _list_remote_inputs(url: str) -> list[RemoteInput]:
    try:
        filesystem, root_key = _open_filesystem(re.sub(r"/(manifest\.safe|product\.xml)$", "", url))
        is_directory = filesystem.isdir(root_key)
        directory = root_key.rstrip("/") if is_directory else posixpath.dirname(root_key)
        max_depth = None if is_directory or root_key.endswith(".dim") else 1
        objects = filesystem.find(directory, max_depth, detail=True)
    except Exception as error:  # each storage library has its own classes for a wrong address or missing credentials
        raise UserError(f"Cannot list {url}: {error}") from None
    protocol, remote_inputs = url.partition("://")[0], []
    names = [key[len(directory) + 1 :] for key in objects if not key.endswith("/")]
    scene_names = {*drop_ancillary_images(f"/{directory}", filter_image_files(names))}
    scene_names |= {name for name in names if CONTAINER_PATTERN.search(name)}
    for group in group_product_files(names):
        keys = [f"{directory}/{name}" for name in group]
        scene_keys = [key for key, name in zip(keys, group, strict=True) if name in scene_names]
        if scene_keys if is_directory else root_key in keys:
            versions = {key: {name: str(objects[key].get(name)) for name in VERSION_FIELDS} for key in keys}
            file = f"{protocol}://{scene_keys[0] if is_directory else root_key}"
            remote_inputs.append(RemoteInput(file, protocol, root_key, versions))
    if not remote_inputs:
        raise UserError(f"There is no image or product at {url}.")
    return remote_inputs


def list_inputs(
    inputs: Sequence[PathLike | np.ndarray],
    band: int | str | None,
    exclude: Sequence[PathLike],
    merge_tiles: bool,
    stack: ExitStack,
) -> list[SceneInput]:
    """Expand the arguments of `predict`, in their order.

    Args:
        inputs: Paths, URLs, arrays and "demo".
        band: The polarisation to search, if not all.
        exclude: Files and directories that are not scenes, though an input directory may contain them.
        merge_tiles: Whether abutting files are one scene.
        stack: Removes the demo scene's directory.
    """
    scene_inputs: list[SceneInput] = []
    paths: list[PathLike] = []

    def flush_paths() -> None:
        """Consecutive paths are expanded together, since several may belong to one acquisition."""
        products = find_products(paths, band, exclude) if paths else []
        products = merge_abutting_products(products) if merge_tiles else products
        scene_inputs.extend(LocalInput(each.path, each, os.path.abspath(each.path)) for each in products)
        paths.clear()

    for item in inputs:
        if isinstance(item, np.ndarray):
            flush_paths()
            scene_inputs.append(LocalInput(f"array {len(scene_inputs)}", item))
        elif item == DEMO_INPUT and not os.path.exists(item):
            from sartrain.scenes.demo import write_demo_scene

            flush_paths()
            path = write_demo_scene(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            scene_inputs.append(LocalInput(f"{DEMO_INPUT} (simulated)", find_product(path)))
        elif "://" in os.fspath(item):
            flush_paths()
            scene_inputs.extend(_list_remote_inputs(os.fspath(item)))
        else:
            paths.append(item)
    flush_paths()
    return scene_inputs
