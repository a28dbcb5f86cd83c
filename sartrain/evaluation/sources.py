"""Detection sources, which are runs or other tools' results, and their evaluation on a split of a cache."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from sarprep import Cache, UserError, open_cache
from sarprep.datasets.files import fold_case
from sarprep.datasets.records import SPLITS
from sarprep.utils.errors import require_choice
from sartrain.evaluation.cache_detections import detect_split
from sartrain.evaluation.classes import UNMAPPED, ClassMap, map_run_classes
from sartrain.evaluation.external.reader import is_results_path, read_results
from sartrain.evaluation.external.records import STEM_IDS, ExternalResults
from sartrain.evaluation.result import EvaluationResult
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run, open_run

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
DetectionSource = Run | ExternalResults
SourceArgument = PathLike | Run
CacheArgument = PathLike | Cache | None


def open_source(source: SourceArgument, plugin: PluginArgument, coco_ids: PathLike | None) -> DetectionSource:
    if not isinstance(source, Run) and is_results_path(source):
        return ExternalResults(Path(source), Path(coco_ids) if coco_ids else None)
    return open_run(source, plugin)


def list_input_paths(sources: Sequence[DetectionSource], cache: Cache | None, coco_ids: PathLike | None) -> list[Path]:
    """Return the files and directories that an output must not replace."""
    paths = [source.folder if isinstance(source, Run) else source.path for source in sources]
    other_paths = [coco_ids, *(cache.source_paths if cache else ())]
    return paths + [Path(path) for path in other_paths if path and Path(path) != STEM_IDS]


def check_class_map(class_map: ClassMap | None, sources: Sequence[DetectionSource]) -> ClassMap:
    """Return `class_map` with string keys. If all sources are runs, each key must be a class of one of them."""
    class_map = {str(name): str(target) for name, target in (class_map or {}).items()}
    runs = [source for source in sources if isinstance(source, Run)]
    classes = list(dict.fromkeys(name for run in runs for name in run.fitted.classes))
    for name in class_map:
        if len(runs) == len(sources) and fold_case(name) not in map(fold_case, classes):
            raise UserError(f"--class-map names the class {name!r}, but the run's classes are {', '.join(classes)}.")
    return class_map


def has_training_cache(source: DetectionSource) -> bool:
    return isinstance(source, Run) and not source.is_pretrained


def resolve_cache(sources: Sequence[DetectionSource], cache: CacheArgument) -> Cache:
    """Open `cache`, or by default the one that the first run was trained on."""
    if cache is not None:
        return open_cache(cache)
    run = next(filter(has_training_cache, sources), None)
    if not isinstance(run, Run):
        raise UserError(f"{sources[0].name} has no cache of its own. Pass the one to evaluate on with --cache.")
    try:
        return open_cache(run.record.cache)
    except UserError as error:
        raise UserError(f"{error} {run.name} was trained on it; if it has moved, pass it with --cache.") from None


def resolve_split(cache: Cache, split: str | None) -> str:
    """Return `split`, which must have images. The default is test, or validation if there is no test split."""
    if split is None:
        split = "test" if len(cache.get_split_indices("test")) else "val"
        if split == "val":
            logger.warning("%s has no test split. The metrics are on validation, which chose the weights.", cache.url)
    require_choice("split", split, SPLITS)
    if not len(cache.get_split_indices(split)):
        raise UserError(f"{cache.url} has no {split} images. Choose another --split.")
    return split


def evaluate_source(
    source: DetectionSource,
    cache: Cache,
    split: str | None,
    device: str | None,
    *,
    dense: bool = False,
    reuse: bool = False,
    threshold: float | None = None,
    class_map: ClassMap | None = None,
) -> EvaluationResult:
    """Detect or read the objects of `split`. `reuse` loads a run's stored detections if they are current."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"--threshold takes a score from 0 to 1, not {threshold}.")
    split, class_map = resolve_split(cache, split), class_map or {}
    if isinstance(source, ExternalResults):
        detections, image_ranks = read_results(source, cache, split, class_map)
        return EvaluationResult(source.name, None, cache, split, detections, image_ranks, threshold)
    labels = map_run_classes(source, cache, class_map)
    detections = detect_split(source, cache, split, device, dense, reuse, threshold)
    detections = [part.replace(labels=labels[part.labels]) for part in detections]
    detections = [part[part.labels != UNMAPPED] for part in detections]
    mapped_labels = labels[labels != UNMAPPED].tolist()
    if len(set(mapped_labels)) < len(mapped_labels):  # merged classes were suppressed separately
        detections = [part.apply_nms() for part in detections]
    return EvaluationResult(source.name, source, cache, split, detections, threshold_override=threshold)
