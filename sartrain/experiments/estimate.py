"""`sartrain run --dry-run`: a pipeline's fits, and their estimated durations on this machine."""

import tempfile
from pathlib import Path
from typing import Any

import torch

import sarprep
from sarprep import Cache, UserError
from sarprep.utils.terminal import format_aligned_rows, track_progress
from sartrain.config.settings import Fitted, Settings, parse_settings
from sartrain.data.training_data import TrainingData
from sartrain.experiments.pipeline import CacheSpec, Job, Pipeline
from sartrain.runs.record import RECORD_FILE, read_record
from sartrain.training.forecast import estimate_fit_seconds, format_duration, measure_step_seconds
from sartrain.training.recipes import resolve_settings
from sartrain.training.records import get_data_defaults
from sartrain.training.statistics import compute_training_statistics, fit_parameters
from sartrain.training.transfer import get_inherited_settings
from sartrain.utils.devices import use_training_device

# Fits that differ only in these settings have about the same step time, which is measured once.
UNTIMED_SETTINGS = {"seed", "init", "attention", "attention_plugin", "attention_at", "prior", "epochs", "steps"}


def _open_or_build_cache(name: str, spec: CacheSpec, temporary_directory: Path) -> Cache | str:
    """Return the pipeline's cache if it exists, or a minimal temporary one, or the error if that cannot be built."""
    try:
        return sarprep.open_cache(spec.get_path(name))
    except UserError:
        options: dict[str, Any] = spec.model_dump(exclude={"cache"}) | {"features": "none", "eps": 3, "min_pts": 8}
    try:
        return sarprep.build(cache=temporary_directory / f"{name}.zarr", **options)
    except UserError as error:
        return str(error)


class _DurationEstimator:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._settings: dict[str, Settings] = {}
        self._measurements: dict[tuple[tuple[str, ...], str], tuple[Fitted, float]] = {}

    def estimate_seconds(self, job: Job, data: TrainingData) -> float:
        previous = self._settings.get(job.after or "")
        inherited = get_inherited_settings(previous, job.settings) if previous else {}
        values = get_data_defaults(data) | inherited | job.settings
        statistics = compute_training_statistics(data, parse_settings(values).train_share)
        self._settings[job.name] = settings = resolve_settings(values, statistics, self.device.type == "cuda")
        if settings.minutes:
            return 60 * settings.minutes
        key = job.caches, settings.model_dump_json(exclude=UNTIMED_SETTINGS)
        if key not in self._measurements:
            fitted = fit_parameters(data, settings, statistics, self.device)
            self._measurements[key] = fitted, measure_step_seconds(data, settings, fitted, self.device)
        return estimate_fit_seconds(data, settings, *self._measurements[key])


def _is_finished(run_directory: Path) -> bool:
    return (run_directory / RECORD_FILE).exists() and read_record(run_directory).outcome is not None


def estimate_pipeline(pipeline: Pipeline, jobs: list[Job], root: Path, device: str | None) -> dict[str, Any]:
    """Return the `fits`, each with its `seconds`, and their total. A missing dataset gives None, and a note."""
    fits = []
    caches: dict[str, Cache | str] = {}
    with (
        use_training_device(device) as local_device,
        tempfile.TemporaryDirectory() as temporary_directory,
        track_progress("timing", len(jobs)) as advance,
    ):
        estimator = _DurationEstimator(local_device)
        for job in jobs:
            is_finished = _is_finished(root / job.name)
            seconds: float | None = 0
            if not is_finished:
                for name in job.caches:
                    if name not in caches:
                        caches[name] = _open_or_build_cache(name, pipeline.caches[name], Path(temporary_directory))
                opened = [cache for name in job.caches if isinstance(cache := caches[name], Cache)]
                is_available = len(opened) == len(job.caches)
                seconds = round(estimator.estimate_seconds(job, TrainingData(opened)), 1) if is_available else None
            settings = {name: value for name, value in job.settings.items() if not name.endswith("_plugin")}
            fits.append(job._asdict() | {"settings": settings, "finished": is_finished, "seconds": seconds})
            advance(1)
    durations = [fit["seconds"] for fit in fits if fit["seconds"] is not None]
    notes = [error for error in caches.values() if isinstance(error, str)]
    return {"fits": fits, "seconds": sum(durations) if durations else None, "notes": notes}


def _format_fit_duration(fit: dict[str, Any]) -> str:
    if fit["finished"]:
        return "finished"
    return "unknown" if fit["seconds"] is None else format_duration(fit["seconds"])


def format_estimate(result: dict[str, Any]) -> str:
    lines = [format_aligned_rows({fit["name"]: _format_fit_duration(fit) for fit in result["fits"]})]
    if result["seconds"] is not None:
        lines.append(f"About {format_duration(result['seconds'])} of training on this machine.")
    return "\n".join(lines + [f"Some durations are unknown. {note}" for note in result["notes"]])
