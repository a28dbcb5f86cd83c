"""`sarprep export`: a cache's images, splits and repaired labels in another tool's format."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sarprep.datasets.records import SPLITS
from sarprep.exports.labels import LABEL_FORMATTERS, compute_dota_class_names, compute_export_stems
from sarprep.exports.staging import list_entries, replace_directory
from sarprep.features.registry import FEATURES
from sarprep.geometry.oriented import has_corners
from sarprep.products.listing import EXPORT_LAYERS_DIRECTORY, EXPORT_MARKER
from sarprep.store.cache import Cache, open_cache
from sarprep.store.shards import PRIOR_LAYER_NAMES
from sarprep.utils.errors import UserError, require_choice
from sarprep.utils.executor import iterate_until_cancelled, open_executor

IMAGES_PER_TASK = 32


def _parse_layers(layers: str | Sequence[str]) -> list[str]:
    names = [name.strip().lower() for name in (layers.split(",") if isinstance(layers, str) else layers)]
    for name in filter(None, names):
        require_choice("layer", name, ["bands", *PRIOR_LAYER_NAMES, *FEATURES])
    return list(dict.fromkeys(filter(None, names)))


def _list_files(directory: Path) -> list[str]:
    paths = (path for entry in list_entries(directory) for path in (entry, *entry.rglob("*")))
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_symlink() or not path.is_dir())


def _check_output_directory(directory: Path, cache: Cache, overwrite: bool) -> None:
    """Raise `UserError` unless `directory` is absent, is empty or, with `overwrite`, holds only an earlier export."""
    cache_directory = cache.location.root if cache.location.is_local else None
    for owner, path in (("dataset", cache.manifest.source.folder), ("cache", cache_directory)):
        if path and directory.is_relative_to(Path(path).resolve()):
            raise UserError(f"{directory} is inside the {owner}'s directory. Choose another --out.")
    if not directory.exists() or (directory.is_dir() and not list_entries(directory)):
        return
    if not (directory / EXPORT_MARKER).is_file():
        raise UserError(f"{directory} exists and is not an earlier export. Choose another --out.")
    if not overwrite:
        raise UserError(f"{directory} already holds an export. Choose another --out, or pass --overwrite.")
    exported_files = {EXPORT_MARKER, *(directory / EXPORT_MARKER).read_text("utf-8").split("\n")}
    for file in _list_files(directory):
        if file not in exported_files and not file.endswith(".cache"):  # Ultralytics writes an index beside the labels
            raise UserError(
                f"{directory} holds {file}, which is not part of the export. Move it, or choose another --out."
            )


def _write_png(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Compressing speckle saves a third of the size, but makes encoding and decoding six to eight times as slow.
    options = [cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
    if pixels.dtype == bool:
        pixels, options = pixels * np.uint8(255), [cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_RLE]
    path.write_bytes(cv2.imencode(".png", pixels, options)[1].data)


def _write_images(cache: Cache, directory: Path, files: Sequence[tuple[int, str]], layer_names: list[str]) -> None:
    for index, file in iterate_until_cancelled(files):
        _write_png(directory / "images" / f"{file}.png", cache.read_layer("image", index))
        for name in layer_names:
            layer_directory = directory / EXPORT_LAYERS_DIRECTORY / name
            if name in PRIOR_LAYER_NAMES:
                _write_png(layer_directory / f"{file}.png", cache.read_layer(name, index))
            else:
                (path := layer_directory / f"{file}.npy").parent.mkdir(parents=True, exist_ok=True)
                np.save(path, cache.read_bands(index) if name == "bands" else cache.load_feature(name, index))


def _write_export(cache: Cache, directory: Path, label_format: str, layer_names: list[str]) -> None:
    stems, tags = compute_export_stems(cache.names), cache.get_column("tag")
    files = [f"{split}/{stem}" for split, stem in zip(cache.get_column("split"), stems, strict=True)]
    batches = list(itertools.batched(enumerate(files), IMAGES_PER_TASK))
    with open_executor() as executor:
        tasks = [(len(batch), partial(_write_images, cache, directory, batch, layer_names)) for batch in batches]
        executor.run_tasks("exporting", tasks)
    contents = LABEL_FORMATTERS[label_format](cache, files)
    for tag in set(tags) - {None}:
        tagged_stems = (stem for stem, image_tag in zip(stems, tags, strict=True) if image_tag == tag)
        contents[f"{tag}.txt"] = "".join(f"{stem}.png\n" for stem in tagged_stems)
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8")
    (directory / EXPORT_MARKER).write_text("".join(f"{file}\n" for file in _list_files(directory)), "utf-8")


def _describe_conversions(cache: Cache, label_format: str) -> list[str]:
    """Return a note on each part of the labels that `label_format` cannot represent."""
    objects, notes = cache.objects, []
    if label_format.startswith("yolo") and objects.ignored.any():
        notes.append(f"YOLO has no ignored objects, so {objects.ignored.sum():,} of them are left out.")
    if label_format in ("yolo-obb", "dota") and (count := np.sum(~has_corners(objects.corners) & ~objects.ignored)):
        notes.append(f"{count:,} objects have no oriented box, and are written with their axis-aligned one.")
    if label_format == "dota":
        for name, dota_name in zip(cache.classes, compute_dota_class_names(cache.classes), strict=True):
            if dota_name != name:
                notes.append(f"DOTA class names have no spaces, so {name!r} is written as {dota_name!r}.")
    return notes


def export(
    cache: str | os.PathLike[str] | Cache,
    format: str,
    out: str | os.PathLike[str],
    *,
    layers: str | Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a cache as a dataset directory, atomically.

    Args:
        cache: Its path or URL, or the result of `open_cache`.
        format: "coco", "yolo", "yolo-obb" or "dota".
        out: A new or empty directory.
        layers: Any of "bands", "prior", "contrast" and the features' names, as a list or comma-separated.
        overwrite: Replace an earlier export in `out`.

    Returns:
        `out`, `format`, `layers`, the counts of `splits` and `boxes`, and `notes` on what the format cannot represent.
    """
    require_choice("format", format, LABEL_FORMATTERS)
    cache, directory, layer_names = open_cache(cache), Path(out).resolve(), _parse_layers(layers)
    _check_output_directory(directory, cache, overwrite)
    with replace_directory(directory) as new_directory:
        _write_export(cache, new_directory, format, layer_names)
        _check_output_directory(directory, cache, overwrite)  # a file may have been added meanwhile
    split_counts = Counter(cache.get_column("split"))
    return {
        "out": os.fspath(out),
        "format": format,
        "layers": layer_names,
        "splits": {split: split_counts[split] for split in SPLITS},
        "boxes": int(np.sum(~cache.objects.ignored)),
        "notes": _describe_conversions(cache, format),
    }
