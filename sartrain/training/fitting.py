"""`sartrain fit`: resolving a run's directory, record and initial weights, and starting the trainer."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from sarprep import UserError
from sarprep.store.locks import lock_file
from sartrain.config.sections import Plugin
from sartrain.config.settings import DURATION_SETTINGS, Settings, parse_settings
from sartrain.data.loader import TrainLoader
from sartrain.data.sampler import AugmentationSampler
from sartrain.data.training_data import CacheSource, open_training_data
from sartrain.models.detector import Detector
from sartrain.models.registry import create_detector
from sartrain.runs.onnx_export import EXPORT_SECONDS, add_graph_after_training, find_reusable_graph, needs_graph
from sartrain.runs.plugins import PluginArgument, get_plugin_defaults, load_plugins, resolve_plugin_settings
from sartrain.runs.provenance import list_training_images
from sartrain.runs.record import RECORD_FILE, RunRecord, read_record
from sartrain.runs.run import CHECKPOINT_FILE, LOCK_FILE, Run
from sartrain.training.auto_tuner import AutoTuner
from sartrain.training.false_positive_filter import create_filter_graphs, save_filter_graphs
from sartrain.training.forecast import count_steps, format_duration
from sartrain.training.records import create_record, resume_record
from sartrain.training.run_directory import (
    check_run_directory,
    get_default_directory,
    initialize_run_directory,
    remove_temporary_files,
)
from sartrain.training.step import TrainStep
from sartrain.training.trainer import Trainer
from sartrain.training.transfer import describe_changed_settings, load_matching_weights
from sartrain.training.validation import Validator
from sartrain.utils.devices import describe_hardware, translate_memory_error, use_training_device
from sartrain.utils.distributed import gather_values, get_local_rows, get_rank, get_world_size

MEMORY_REMEDY = "Train with a smaller --batch-size, --image-size or --backbone."
logger = logging.getLogger(__name__)


def _collect_overrides(settings: dict[str, Any], plugins: list[Plugin], is_stored: bool) -> dict[str, Any]:
    """Return the settings that the user passed, and those that `plugins` imply for a run that is not yet stored."""
    overrides = {name: value for name, value in settings.items() if value is not None}
    overrides |= {name: os.fspath(overrides[name]) for name in ("init", "weights") if name in overrides}
    if len(durations := [name for name in DURATION_SETTINGS if name in overrides]) > 1:
        raise UserError(f"{' and '.join(durations)} each set the duration of training. Pass only one of them.")
    if "init" not in overrides and not is_stored:
        overrides = get_plugin_defaults(plugins, overrides) | overrides
    return resolve_plugin_settings(overrides, plugins)


def _check_batch_size(settings: Settings) -> None:
    row_count, remainder = divmod(settings.batch_size, get_world_size())
    if remainder:
        raise UserError(f"--batch-size {settings.batch_size} must be a multiple of the {get_world_size()} processes.")
    if row_count % settings.micro_batches:
        raise UserError(f"micro_batches {settings.micro_batches} must divide the {row_count} canvases of a process.")


def _create_model(record: RunRecord, has_checkpoint: bool, previous_run: Run | None) -> tuple[Detector, list[str]]:
    """Return the initial model, and what could not be transferred to it from `previous_run`."""
    settings = record.settings
    torch.manual_seed(settings.seed)
    untrained = settings.model_copy(update={"weights": "none"})
    model = create_detector(untrained if has_checkpoint or previous_run else settings, record.fitted)
    if has_checkpoint or not previous_run:
        return model, record.not_carried
    weights, previous_classes = previous_run.load_weights(), previous_run.fitted.classes
    notes = load_matching_weights(model, record.fitted.classes, weights, previous_classes)
    return model, notes + describe_changed_settings(settings, previous_run.settings)


def _compute_deadline(settings: Settings, start_time: float, has_graph: bool) -> float | None:
    """Return the monotonic time at which training must end for the whole fit to take `settings.minutes`."""
    if not settings.minutes:
        return None
    return start_time + 60 * settings.minutes - (EXPORT_SECONDS if needs_graph(settings, 0) and not has_graph else 0)


def _tune_settings(
    loader: TrainLoader, train_step: TrainStep, overrides: dict[str, Any], has_checkpoint: bool, deadline: float | None
) -> Settings:
    """Return the settings with the machine-dependent ones. A run with a checkpoint keeps those that it recorded."""
    tuner = AutoTuner(loader, train_step)
    if train_step.device.type == "cuda" and not has_checkpoint and "micro_batches" not in overrides:
        tuner.fit_batch_to_memory()
    tuner.choose_speedup(count_steps(loader.settings, loader.sampler.steps_per_epoch))
    if deadline is not None:
        tuner.fit_steps_to_time(deadline, keep_validations="validations" in overrides)
    settings = tuner.settings
    if settings.steps:
        settings = settings.model_copy(update={"epochs": math.ceil(settings.steps / loader.sampler.steps_per_epoch)})
    return settings


def _log_start(directory: Path, record: RunRecord, device: torch.device, has_checkpoint: bool) -> None:
    settings = record.settings
    extras = [name for name in (settings.attention, *settings.features) if name != "none"]
    bands = f", bands {settings.bands}" if record.fitted.bands else ""
    logger.info(
        f"{directory}: {' + '.join([settings.model, *extras])} on {settings.backbone}{bands}, {settings.epochs} "
        f"epoch(s) of {settings.crop} px canvases in batches of {settings.batch_size}, on {describe_hardware(device)}"
    )
    if record.baseline:
        pixel_size = f", for pixels of {settings.pixel_size:g} m (--set pixel_size=)" if settings.pixel_size else ""
        logger.info(f"Fine-tuning {settings.init} at a learning rate of {settings.learning_rate:.2g}{pixel_size}.")
    if not settings.maritime:
        logger.info("The run is not maritime, so `predict` will not mask land. For objects at sea, pass --maritime.")
    if settings.minutes and not has_checkpoint:
        duration = format_duration(60 * settings.minutes)
        logger.info(f"This will take about {duration} in all, for about {settings.steps:,} steps.")
    for note in record.not_carried:
        logger.warning(f"Not transferred from {settings.init}: {note}")


def fit(
    cache: CacheSource | Sequence[CacheSource] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    plugin: PluginArgument = None,
    **settings: Any,
) -> Run:
    """Train a detector.

    Args:
        cache: The cache to train on, or a list of caches with the same classes. It is optional with `resume`.
        out: The run's directory; by default a new one in `runs`.
        device: Such as "cpu" or "cuda:1"; by default the best available one.
        resume: Continue the run in `out` from its last checkpoint. A finished run is returned unchanged.
        overwrite: Replace the run in `out`.
        plugin: A Python file or a class, or a list of them, that defines a detector or an attention module.
        settings: Any of docs/training.md, such as `model="fcos"` or `minutes=10`. The recipe chooses the rest.
            `model` and `attention` may also be classes.

    Returns:
        The finished run.

    Raises:
        UserError: For an invalid setting, an `out` that holds other files, or a non-finite loss.
    """
    start_time = time.monotonic()
    plugins = load_plugins(plugin)
    overrides = _collect_overrides(settings, plugins, bool(resume and out and Path(out, RECORD_FILE).exists()))
    requested = parse_settings(overrides)
    plugins += requested.plugins
    if resume and overwrite:
        raise UserError("Pass either --resume or --overwrite.")
    if not cache:
        if not (resume and out):
            raise UserError("Pass the cache to train on with --cache, for example cache/ssdd.zarr.")
        stored = read_record(Path(out))
        cache = [stored.cache, *stored.other_caches]
    previous_run = Run(requested.init, plugins) if requested.init else None
    model_name = previous_run.settings.model if previous_run and "model" not in overrides else requested.model
    data = open_training_data(cache)

    with use_training_device(device) as local_device, translate_memory_error(MEMORY_REMEDY), ExitStack() as stack:
        directory = gather_values(Path(out) if out else get_default_directory(data.names, model_name, resume))[0]
        check_run_directory(directory, resume or overwrite)
        if previous_run and previous_run.folder.resolve() == directory.resolve():
            raise UserError(f"--init and --out are both {directory}. Pass another --out.")
        if resume and (directory / RECORD_FILE).exists():
            record = resume_record(directory, data, overrides, plugins)
            if record.outcome:
                return Run(directory, plugins)
        else:
            record = gather_values(create_record(data, overrides, local_device, previous_run))[0]
        _check_batch_size(record.settings)

        has_checkpoint = resume and (directory / CHECKPOINT_FILE).exists()
        if record.settings.init and not previous_run and not has_checkpoint:  # stopped before its first checkpoint
            previous_run = Run(record.settings.init, plugins)
        model, not_carried = _create_model(record, has_checkpoint, previous_run)
        gather_values(None)  # every process has checked the directory before the main one writes to it
        if get_rank() == 0:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_file(directory / LOCK_FILE, str(directory)))
            check_run_directory(directory, resume or overwrite)
            remove_temporary_files(directory)
        train_step = TrainStep(model.move_to_device(local_device), record.settings)
        reusable_graph = find_reusable_graph(record, previous_run)
        if record.baseline and not has_checkpoint and len(data.get_objects("val")):
            validator = Validator(train_step.averaged, data, record.settings, record.fitted, reusable_graph)
            ap = validator.validate().selection_ap
            record = record.model_copy(update={"baseline": record.baseline.model_copy(update={"ap": ap})})
        filter_graphs = {}
        if get_rank() == 0 and not has_checkpoint:
            filter_graphs = create_filter_graphs(data, record, previous_run)
            fitted = record.fitted.model_copy(update={"filter_digests": list(filter_graphs)})
            record = record.model_copy(update={"fitted": fitted})
        sampler = AugmentationSampler(data, record.settings, record.fitted)
        loader = TrainLoader(sampler, local_device, get_local_rows(record.settings.batch_size))
        deadline = None if has_checkpoint else _compute_deadline(record.settings, start_time, bool(reusable_graph))
        tuned_settings = _tune_settings(loader, train_step, overrides, has_checkpoint, deadline)
        record = record.model_copy(update={"settings": tuned_settings, "not_carried": not_carried})
        if get_rank() == 0:
            if not has_checkpoint:
                images = list_training_images(data.caches, record.settings.training_splits, previous_run)
                initialize_run_directory(directory, record, images)
                save_filter_graphs(directory, filter_graphs)
            _log_start(directory, record, local_device, has_checkpoint)
        gather_values(None)
        Trainer(directory, record, loader, train_step, deadline, reusable_graph).run()
        if get_rank() == 0:
            add_graph_after_training(directory, reusable_graph)
        gather_values(None)
    return Run(directory, plugins)
