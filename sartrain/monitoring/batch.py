"""Searching a batch of inputs: resuming from a checkpoint, writing pictures, and logging each scene."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

from sarprep.raster.sidecars import list_dependencies
from sarprep.utils.hashing import hash_values
from sarprep.utils.outputs import write_output
from sarprep.utils.terminal import track_progress
from sartrain.monitoring.checkpoint import Checkpoint
from sartrain.monitoring.identifiers import compute_fingerprint
from sartrain.monitoring.inputs import LocalInput, SceneInput
from sartrain.monitoring.records import SceneRecord
from sartrain.monitoring.summary import describe_prediction
from sartrain.monitoring.tasks import SearchOptions, list_mask_files, search_inputs, search_inputs_on_cluster
from sartrain.scenes.header import read_header

logger = logging.getLogger(__name__)

MAX_LOGGED_PLAIN_IMAGES = 20


def compute_options_digest(options: SearchOptions) -> str:
    """Return a digest of the release, the run, every option, and the mask files."""
    config, run = options.config, options.config.run
    values = [
        {field.name: repr(getattr(owner, field.name)) for field in fields(owner) if field.name not in ("config", "run")}
        for owner in (options, config)
    ]
    masks = [compute_fingerprint(list_dependencies(path)) for path in list_mask_files(config).values()]
    model = run.weights_digest, run.settings.model_dump_json(), run.fitted.model_dump_json(), config.min_score
    return hash_values(version("sarprep"), model, values, masks)


def _write_pictures(records: list[SceneRecord], path: Path, overwrite: bool) -> list[Path]:
    """Write the pictures of one input's records. Those after the first get a numeric suffix."""
    paths = []
    for index, record in enumerate(records):
        if record.picture:
            paths.append(path.with_stem(f"{path.stem}-{index}") if index else path)
            with write_output(paths[-1], overwrite) as temporary_path:
                temporary_path.write_bytes(record.picture)
            record.picture = None
    return paths


def _restore_records(
    options: SearchOptions, checkpoint: Checkpoint, scene_input: SceneInput, picture_path: Path | None
) -> list[SceneRecord] | None:
    records = checkpoint.load_records(scene_input, picture_path)
    for prediction in (record.prediction for record in records or []):
        assert prediction is not None
        if isinstance(scene_input, LocalInput):
            prediction.georeference = read_header(options.config, scene_input.source).georeference
        logger.info("%s (resumed)", describe_prediction(prediction))
    return records


def search_batch(
    options: SearchOptions,
    inputs: Sequence[SceneInput],
    picture_paths: Sequence[Path | None],
    checkpoint: Checkpoint | None,
    scheduler: str | None,
    overwrite: bool,
) -> list[SceneRecord]:
    """Return a record for each scene, in the order of `inputs`. A failure is a record, and is not raised.

    Args:
        options: The same for every input.
        inputs: The scenes to search.
        picture_paths: For each input, the path of its picture or None.
        checkpoint: Supplies the inputs that an earlier call finished, and stores the others.
        scheduler: The address of a Dask scheduler, or None to search in this process.
        overwrite: Replace a picture even if it is not an unchanged output.
    """
    # Taken before the search, so that a file that changes during it is searched again by the next call.
    fingerprints = [each.fingerprint if checkpoint or options.keep_content_digest else None for each in inputs]
    records_by_index: dict[int, list[SceneRecord]] = {}
    for index, scene_input in enumerate(inputs):
        if checkpoint and (restored := _restore_records(options, checkpoint, scene_input, picture_paths[index])):
            records_by_index[index] = restored

    indices = [index for index in range(len(inputs)) if index not in records_by_index]
    pending = [inputs[index] for index in indices]
    with track_progress("predicting", len(pending)) as advance:
        if scheduler:
            results = search_inputs_on_cluster(options, pending, advance, scheduler)
        else:
            results = search_inputs(options, pending, advance)
        with closing(results):
            for pending_index, records in results:
                index = indices[pending_index]
                records_by_index[index], picture_path = records, picture_paths[index]
                pictures = _write_pictures(records, picture_path, overwrite) if picture_path else []
                is_resumable = all(record.path and not record.error and not record.is_plain_image for record in records)
                if checkpoint and is_resumable:
                    checkpoint.add_records(inputs[index], picture_path, records, pictures)
                for record in records:
                    is_logged = not record.is_plain_image or (record.path and len(inputs) <= MAX_LOGGED_PLAIN_IMAGES)
                    if record.prediction is not None and is_logged:
                        logger.info("%s", describe_prediction(record.prediction))

    for index, records in records_by_index.items():
        for record in records:
            record.fingerprint = fingerprints[index]
    return [record for index in range(len(inputs)) for record in records_by_index[index]]
