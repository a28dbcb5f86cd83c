"""A run as ONNX: the graph that it keeps for prediction on a CPU, and the standalone file of `sartrain export`."""

import json
import logging
import os
from pathlib import Path

from sarprep import UserError
from sarprep.utils.outputs import check_output_paths, write_output
from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.record import RunRecord
from sartrain.runs.run import Run, open_run

logger = logging.getLogger(__name__)

PRODUCER_NAME = "sartrain export"
GRAPH_SETTINGS = (
    *("model", "backbone", "attention", "attention_at", "mish", "boxes"),
    *("width", "finest_stride", "refiner_width", "chip_size"),
)
GRAPH_FITTED = ("normalisation", "label_shift", "max_score_gain", "score_calibration", "most_objects")
EXPORT_SECONDS = 24  # the typical duration of an export
MIN_TRAINING_SECONDS = 10 * EXPORT_SECONDS  # `fit` adds no graph to a shorter run


def _get_export_error(settings: Settings) -> str | None:
    """Return why a model with these settings cannot be an ONNX graph, or None if it can."""
    if settings.model != "sarnet":
        return f"its model is {settings.model}, not sarnet"
    if settings.uses_prior:
        return f"{settings.attention} reads a prior map, and DBSCAN is no ONNX operation"
    return "its filter features are computed outside the network" if settings.features else None


def _trace_run(run: Run) -> bytes:
    from sartrain.models.sarnet import SarNet
    from sartrain.onnx.graph import CanvasGraph
    from sartrain.onnx.tracing import build_run_graph

    model = run.load_model()
    assert isinstance(model, SarNet)
    return build_run_graph(CanvasGraph(model, run.settings, run.fitted).eval().requires_grad_(False))


def add_graph(run: Run) -> None:
    """Store the graph with which ONNX Runtime predicts for a sarnet run. A failure raises `ExportError`."""
    run.save_graph(_trace_run(run))


def _can_store_graph(settings: Settings) -> bool:
    """A run with a plug-in gets no graph, so that it always predicts with the code that the user names."""
    return settings.can_use_graph and not settings.plugins and not _get_export_error(settings)


def _list_graph_constants(settings: Settings, fitted: Fitted) -> list[object]:
    """Return all that a run's graph depends on. The weights are external to it."""
    constants = [getattr(settings, name) for name in GRAPH_SETTINGS] + [getattr(fitted, name) for name in GRAPH_FITTED]
    return [*constants, compute_zoom(settings, fitted), len(fitted.classes), max(len(fitted.box_conventions), 1)]


def find_reusable_graph(record: RunRecord, previous_run: Run | None) -> bytes | None:
    """Return the graph of the run of --init, if the run of `record` differs from it only in its weights."""
    if not (previous_run and _can_store_graph(record.settings)):
        return None
    constants, previous = (_list_graph_constants(each.settings, each.fitted) for each in (record, previous_run.record))
    return previous_run.onnx_backend.graph if constants == previous and previous_run.onnx_backend else None


def needs_graph(settings: Settings, training_seconds: float) -> bool:
    """Return whether `fit` ends with an export, if it can reuse no graph."""
    seconds = 60 * settings.minutes if settings.minutes else training_seconds
    return _can_store_graph(settings) and seconds >= MIN_TRAINING_SECONDS


def add_graph_after_training(run_directory: Path, reusable_graph: bytes | None) -> None:
    """Give a finished run `reusable_graph`, or else a new one if it `needs_graph`. A failure is only reported."""
    run = Run(run_directory)
    if reusable_graph:
        run.save_graph(reusable_graph)
    if reusable_graph or not needs_graph(run.settings, run.outcome.seconds):
        return
    logger.info("Exporting the ONNX graph for prediction on a CPU.")
    try:
        add_graph(run)
    except UserError as error:
        logger.warning(
            "%s is complete, but will predict with torch, which is slower on a CPU. %s", run_directory, error
        )


def export(
    run: str | os.PathLike[str] | Run,
    out: str | os.PathLike[str],
    *,
    plugin: PluginArgument = None,
    overwrite: bool = False,
) -> Path:
    """Write a sarnet run as an ONNX file, and return its path.

    The file takes `image`, uint8 grey levels of any size: (height, width), or (bands, height, width) for a model with
    several bands. It outputs `boxes`, `scores` and `labels`, and for an oriented run `corners`: those of
    `predict(dense=True)` on an image that fits in one window.

    Args:
        run: A run directory, "ships", or the result of `open_run`.
        out: The .onnx file.
        plugin: The file or class of the run's attention module, if that is a plug-in.
        overwrite: Replace `out` even if it is not an unchanged output of sartrain.

    Raises:
        UserError: If the run is not sarnet, or reads a prior or features, or if the ONNX exporter fails.
    """
    from sartrain.onnx.postprocessing import Postprocessing
    from sartrain.onnx.tracing import build_standalone_graph

    run, path = open_run(run, plugin), Path(out)
    if path.suffix.lower() != ".onnx":
        raise UserError(f"The output path {path} must end in .onnx.")
    check_output_paths([path], overwrite, protected=[run.folder])
    if reason := _get_export_error(run.settings):
        raise UserError(f"{run.name} cannot be exported: {reason}.")
    run_graph = run.onnx_backend.graph if run.onnx_backend else _trace_run(run)
    postprocessing = Postprocessing(run.settings, run.fitted, run.threshold).eval()
    graph = build_standalone_graph(run_graph, run.load_arrays(), postprocessing)
    graph.producer_name = PRODUCER_NAME
    graph.metadata_props.add(key="classes", value=json.dumps(run.fitted.classes))
    graph.metadata_props.add(key="threshold", value=str(run.threshold))
    with write_output(path, overwrite) as temporary:
        temporary.write_bytes(graph.SerializeToString())
    return path
