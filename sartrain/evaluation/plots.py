"""`sartrain plot`: publication figures of one or several runs."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from sarprep import Cache, UserError
from sarprep.report.drawing import DETECTION_COLOR, Panels, compute_line_width, create_thumbnail, draw_outlines
from sarprep.report.figures import PRINT_PANEL_SIZE, check_figure_path, save_panel_grid, write_charts
from sarprep.report.panels import draw_label_panel
from sarprep.report.plotting import resolve_image_indices
from sarprep.utils.errors import require_choice
from sartrain.evaluation.charts import draw_precision_recall, draw_training_curves, extract_series
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.experiment_names import (
    Experiment,
    SourceArguments,
    group_experiments,
    name_sources,
    open_named_sources,
)
from sartrain.evaluation.result import EvaluationResult
from sartrain.evaluation.sources import (
    CacheArgument,
    DetectionSource,
    PathLike,
    check_class_map,
    evaluate_source,
    list_input_paths,
    resolve_cache,
    resolve_split,
)
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run

PLOT_KINDS = ("detections", "attention", "pr", "training")
CAPTION_WIDTH = 32  # characters
Evaluator = Callable[[DetectionSource, Cache, str], EvaluationResult]


def _require_run(source: DetectionSource, kind: str) -> Run:
    if not isinstance(source, Run):
        raise UserError(f"--kind {kind} requires a run, but {source.name} has only detections.")
    return source


def _plot_training(path: Path, experiments: list[Experiment], overwrite: bool) -> None:
    logs = {name: [_require_run(source, "training").log() for source in sources] for name, sources in experiments}
    with write_charts(path, 2, overwrite) as charts:
        for axes, key, y_label in zip(charts, ("loss", "val/ap"), ("loss", "validation AP"), strict=True):
            curves = {name: [extract_series(log, key) for log in seed_logs] for name, seed_logs in logs.items()}
            draw_training_curves(axes, curves, y_label)


def _compute_mean_precisions(results: list[EvaluationResult]) -> np.ndarray:
    """Average over the seeds, and over the classes that have objects."""
    precisions = np.concatenate([result.matches.compute_precisions() for result in results])
    if np.isnan(precisions).all():
        raise UserError(
            f"The {results[0].split} split of {results[0].cache.url} has no objects. Choose another --split."
        )
    return np.nanmean(precisions, axis=0)


def _draw_detection_panels(
    source: DetectionSource, cache: Cache, indices: list[int], evaluate: Evaluator
) -> list[Panels]:
    splits = [cache.get_column("split")[index] for index in indices]
    results = {split: evaluate(source, cache, split) for split in dict.fromkeys(splits)}
    rows = []
    for index, split in zip(indices, splits, strict=True):
        detections = results[split].detections[np.searchsorted(results[split].image_indices, index)]
        outlines = detections.outlines[detections.scores >= results[split].threshold]
        thumbnail, scale = create_thumbnail(cache[index].image, PRINT_PANEL_SIZE)
        draw_outlines(thumbnail, outlines * scale, DETECTION_COLOR, width=compute_line_width(thumbnail))
        rows.append([("", thumbnail)])
    return rows


def _arrange_panels(cache: Cache, indices: list[int], columns: dict[str, list[Panels]]) -> dict[str, Panels]:
    """Return a row for each image: its ground truth, and then its panels from each of `columns`."""
    rows = {}
    for row_index, index in enumerate(indices):
        rows[cache.names[index]] = [draw_label_panel(cache[index], PRINT_PANEL_SIZE)] + [
            (textwrap.fill(f"{name}: {caption}" if caption else name, CAPTION_WIDTH), image)
            for name, column in columns.items()
            for caption, image in column[row_index]
        ]
    return rows


def plot(
    runs: SourceArguments,
    kind: str,
    out: PathLike,
    *,
    images: str | Sequence[str] = (),
    cache: CacheArgument = None,
    split: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    coco_ids: PathLike | None = None,
    class_map: ClassMap | None = None,
    plugin: PluginArgument = None,
) -> Path:
    """Draw a figure, and return its path.

    Args:
        runs: One run, or several as for `compare`. "detections" and "pr" also take other tools' results.
        kind: "detections" beside the ground truth, "attention" heat maps, "pr" curves or "training" curves.
        out: A .png, .svg or .pdf file.
        images: The image names for the first two kinds. The default is three images of the split.
        cache: By default the one that the first run was trained on.
        split: The default is test, or validation if there is no test split.
        device: Such as "cpu" or "cuda:1". The default is the fastest that works.
        overwrite: Replace `out` even if it was edited or written by another program.
        coco_ids, class_map: As for `evaluate`.
        plugin: The files or classes that the runs were trained with.
    """
    require_choice("kind", kind, PLOT_KINDS)
    user_names = open_named_sources(runs, plugin, coco_ids)
    sources = list(user_names)
    if kind == "training":
        path = check_figure_path(out, overwrite, list_input_paths(sources, None, coco_ids))
        _plot_training(path, group_experiments(user_names), overwrite)
        return path

    cache = resolve_cache(sources, cache)
    path = check_figure_path(out, overwrite, list_input_paths(sources, cache, coco_ids))
    split = resolve_split(cache, split)
    evaluate = partial(evaluate_source, device=device, reuse=True, class_map=check_class_map(class_map, sources))
    if kind == "pr":
        curves = {
            name: _compute_mean_precisions([evaluate(source, cache, split) for source in seeds])
            for name, seeds in group_experiments(user_names)
        }
        with write_charts(path, overwrite=overwrite) as (axes,):
            draw_precision_recall(axes, curves)
        return path

    indices = resolve_image_indices(cache, images, split)
    if kind == "attention":
        from sartrain.evaluation.heat_maps import draw_heat_maps

        columns = [draw_heat_maps(_require_run(source, kind), cache, indices, PRINT_PANEL_SIZE) for source in sources]
    else:
        columns = [_draw_detection_panels(source, cache, indices, evaluate) for source in sources]
    named_columns = dict(zip(name_sources(user_names), columns, strict=True))
    save_panel_grid(path, _arrange_panels(cache, indices, named_columns), overwrite)
    return path
