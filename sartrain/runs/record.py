"""`run.json`: a run's settings, fitted parameters, provenance and outcome."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sarprep import UserError
from sarprep.features.registry import FEATURES
from sarprep.utils.files import write_atomically
from sartrain.config.migrations import FORMAT_VERSION, upgrade_record
from sartrain.config.settings import Fitted, Settings, flatten_settings, nest_settings

RECORD_FILE = "run.json"


class Outcome(BaseModel, frozen=True):
    epoch: int  # of the best weights
    threshold: float | None  # the score threshold; None if validation had no true positive
    validation: dict[str, float | None]
    seconds: float
    parameters: int
    hardware: str


class Baseline(BaseModel, frozen=True):
    """The state of a fine-tuned run before its first step."""

    threshold: float | None  # of the run of --init
    ap: float | None = None  # of its weights, on the new validation split


class RunRecord(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    cache: str
    other_caches: list[str] = []  # of a run on several caches
    data_digest: str  # of the training and validation images and their boxes
    corners_digest: str | None = None  # of their oriented boxes, in an oriented run
    settings: Settings
    fitted: Fitted
    lineage: list[tuple[str, str]] = []  # the cache's name and the settings' digest of each earlier stage
    not_carried: list[str] = []  # what --init could not transfer
    baseline: Baseline | None = None  # only in a fine-tuned run
    revisions: list[tuple[int, int]] = []  # if `minutes` changed the duration: from each step on, the step count
    outcome: Outcome | None = None  # None until the run has finished

    def save(self, run_directory: Path) -> None:
        content = self.model_dump(mode="json")
        content["settings"] = nest_settings(content["settings"])
        with write_atomically(run_directory / RECORD_FILE) as path:
            path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def read_stored_record(run_directory: Path) -> tuple[RunRecord, dict[str, Any]]:
    """Return the record in the current format, and the JSON content as it is stored."""
    path = run_directory / RECORD_FILE
    if not path.is_file():
        raise UserError(
            f"{run_directory} is not a run: it has no {RECORD_FILE}. Pass a directory that `sartrain fit` wrote."
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"The run {run_directory} has format version {stored['format_version']}, newer than the "
                f"{FORMAT_VERSION} that this sartrain reads. Upgrade sartrain."
            )
        content = upgrade_record(stored)
        record = RunRecord.model_validate(content | {"settings": flatten_settings(content["settings"])})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged or not sartrain's. Restore it, or pass another run.") from None
    for name, definition in record.fitted.feature_definitions.items():
        if definition != FEATURES[name].definition:
            raise UserError(
                f"The run {run_directory} was trained on {name} with {definition}, but this release computes it "
                f"with {FEATURES[name].definition}. Train it again."
            )
    return record, stored


def read_record(run_directory: Path) -> RunRecord:
    return read_stored_record(run_directory)[0]
