"""Choosing a run's directory, and initialising it without losing existing files."""

import itertools
import json
import re
import shutil
from pathlib import Path

from sarprep import UserError
from sartrain.runs import run as runs
from sartrain.runs.plugins import copy_plugin_files
from sartrain.runs.record import RECORD_FILE, RunRecord, read_record
from sartrain.runs.run import TrainingImage


def get_default_directory(cache_names: list[str], model: str, resume: bool) -> Path:
    """Return the next unused name or, with `resume`, the last one in use."""
    safe_model = re.sub(r"[^\w-]+", "-", model)  # a plug-in's name is arbitrary text
    stem = f"runs/{'-'.join(cache_names)}-{safe_model}"
    candidates = (Path(stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    existing = list(itertools.takewhile(Path.exists, candidates))
    return existing[-1] if resume and existing else Path(f"{stem}-{len(existing) + 1}" if existing else stem)


def check_run_directory(directory: Path, allow_existing_run: bool) -> None:
    if (directory / RECORD_FILE).exists():
        if not (directory / runs.LOCK_FILE).exists():
            read_record(directory)  # raises for another program's run.json
        if not allow_existing_run:
            raise UserError(f"{directory} already holds a run. Pass another --out, --resume or --overwrite.")
    elif directory.exists() and (directory.is_file() or any(path.name[0] != "." for path in directory.iterdir())):
        raise UserError(f"{directory} exists and is not a run. Pass another --out.")


def remove_temporary_files(directory: Path) -> None:
    """Remove the files of atomic writes that were interrupted."""
    for pattern in ("*.safetensors", RECORD_FILE, runs.GRAPH_PATTERN, runs.FILTER_PATTERN):
        for path in directory.glob(f".*.{pattern}"):
            path.unlink()


def initialize_run_directory(directory: Path, record: RunRecord, training_images: list[TrainingImage]) -> None:
    """Write the files of a new run, and remove those of a previous one.

    Args:
        directory: It exists, and this process holds its lock.
        record: The record, without an outcome.
        training_images: The rows of `trained-on.jsonl`.
    """
    if (directory / RECORD_FILE).exists():
        # These go first, so that the previous weights are never paired with the new record.
        weights = [directory / name for name in (runs.CHECKPOINT_FILE, runs.BEST_WEIGHTS_FILE, runs.LAST_WEIGHTS_FILE)]
        patterns = runs.GRAPH_PATTERN, runs.FILTER_PATTERN, runs.REPORT_PATTERN
        for path in itertools.chain(weights, *map(directory.glob, patterns)):
            path.unlink(missing_ok=True)
        for name in (runs.SCORES_DIRECTORY, runs.TENSORBOARD_DIRECTORY):
            shutil.rmtree(directory / name, ignore_errors=True)
    record.save(directory)
    copy_plugin_files(record.settings, directory)
    lines = "".join(f"{json.dumps(row)}\n" for row in training_images)
    (directory / runs.TRAINING_IMAGES_FILE).write_text(lines, encoding="utf-8")
