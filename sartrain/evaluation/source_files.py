"""Detections in the pixels of the dataset's source files, and the COCO files that define the dataset's ids."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from sarprep import Cache, UserError
from sarprep.datasets.coco_ids import read_coco_ids
from sarprep.datasets.files import make_image_key
from sarprep.geometry.windows import Window
from sarprep.products.listing import filter_by_suffix, list_files
from sartrain.inference.tile_merge import merge_tiles
from sartrain.structures.instances import Instances


def merge_by_source_file(cache: Cache, split: str, detections: list[Instances]) -> dict[str, Instances]:
    """Return the detections of each source file of `split` in its pixels, with those of its tiles merged."""
    tiles_by_file: dict[str, dict[Window, Instances]] = defaultdict(dict)
    for index, tile_detections in zip(cache.get_split_indices(split).tolist(), detections, strict=True):
        window = Window(*(cache.get_column(name)[index] for name in Window._fields))
        tiles_by_file[cache.get_column("file")[index]][window] = tile_detections.transform((window.left, window.top))
    return {file: merge_tiles(list(tiles), list(tiles.values())) for file, tiles in tiles_by_file.items()}


def find_dataset_coco_files(cache: Cache, split: str) -> list[Path]:
    """Return the dataset's COCO files that list every image of `split`, in ascending order of image count.

    Ids may differ between a dataset's files, as they do in HRSID. The first file is the split's own.
    """
    directory = cache.manifest.source.folder
    if directory is None or not os.path.isdir(directory):
        return []
    required_keys = {make_image_key(cache.get_column("file")[index]) for index in cache.get_split_indices(split)}
    candidates = []
    for file in filter_by_suffix(list_files(directory), ".json"):
        with suppress(UserError):  # not a COCO file
            image_ids, _ = read_coco_ids(Path(directory, file))
            if required_keys <= image_ids.keys():
                candidates.append((len(image_ids), file))
    return [Path(directory, file) for _, file in sorted(candidates)]
