"""Recognising and reading another tool's results, in any supported format."""

import os
from pathlib import Path

import numpy as np

from sarprep import Cache, UserError
from sarprep.exports.labels import compute_export_ids
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.external.coco import read_coco_results
from sartrain.evaluation.external.coco_ids import Id
from sartrain.evaluation.external.images import ImageResolver
from sartrain.evaluation.external.records import ExternalResults
from sartrain.evaluation.external.text import list_dota_files, read_dota_results, read_yolo_results
from sartrain.runs.record import RECORD_FILE
from sartrain.structures.instances import Instances


def is_results_path(path: str | os.PathLike[str]) -> bool:
    """Return True if `path` names a results file, or a directory of text results, and not a run."""
    path = Path(path)
    if path.is_dir():
        return not (path / RECORD_FILE).exists() and any((*path.glob("*.txt"), *path.glob("labels/*.txt")))
    return path.suffix.lower() in (".json", ".txt") and path.name != RECORD_FILE


def read_results(
    results: ExternalResults, cache: Cache, split: str, class_map: ClassMap
) -> tuple[list[Instances], np.ndarray]:
    """Return the detections of each image of `split`, and each image's rank by id, which breaks ties in pycocotools."""
    if not (results.path.is_file() or results.path.is_dir()):
        raise UserError(f"{results.path} does not exist, or is not a regular file or a directory.")
    resolver = ImageResolver(results, cache, split)
    image_ids: list[Id] = [*compute_export_ids(cache.names)]
    if results.path.is_file() and results.path.suffix.lower() == ".json":
        detections, ids_by_name = read_coco_results(resolver, class_map)
        for name, image_id in ids_by_name.items():
            for index in resolver.find_indices(name):
                image_ids[index] = image_id
    else:
        read_text_results = read_dota_results if list_dota_files(results.path) else read_yolo_results
        detections = read_text_results(resolver, class_map)
    sort_keys = [(isinstance(image_ids[index], str), image_ids[index]) for index in cache.get_split_indices(split)]
    return resolver.group_by_image(detections), np.argsort(sorted(range(len(sort_keys)), key=sort_keys.__getitem__))
