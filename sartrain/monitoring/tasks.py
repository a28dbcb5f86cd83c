"""The work on each input, which is the same in this process and on a Dask worker."""

import os
import pickle
import tempfile
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from sarprep import UserError
from sarprep.utils.terminal import describe_error
from sartrain.monitoring.identifiers import create_id
from sartrain.monitoring.inputs import LocalInput, RemoteInput, SceneInput
from sartrain.monitoring.output_checks import create_georeference_error
from sartrain.monitoring.prediction import Prediction
from sartrain.monitoring.records import SceneRecord
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.detection import detect_scenes
from sartrain.scenes.header import SceneHeader, read_header
from sartrain.scenes.result import SceneResult

UNMASKED_LAND_NOTE = "land is not masked: the run is not maritime (pass --land FILE, or fit --set maritime=true)"

Advance = Callable[[float], None]  # is called with each finished fraction of an input
IndexedRecords = Generator[
    tuple[int, list[SceneRecord]], None, None
]  # an input's index, and a record for each of its scenes


@dataclass(frozen=True)
class SearchOptions:
    """What determines an input's records, besides the input."""

    config: SceneConfig
    georeference_requirement: str | None = None  # the option or output suffix that needs a georeference
    picture_suffix: str | None = None  # of the picture to encode, if any
    keep_report_overview: bool = False
    keep_content_digest: bool = False


def create_failure_record(scene_input: SceneInput, error: Exception) -> SceneRecord:
    if not isinstance(error, UserError):
        error = UserError(f"Cannot search {scene_input.file}: {describe_error(error) or repr(error)}")
    if scene_input.path and scene_input.path != scene_input.file and scene_input.path in str(error):
        error = UserError(str(error).replace(scene_input.path, scene_input.file))  # a worker opens the absolute path
    scene_id = create_id("s", scene_input.path or scene_input.file)
    return SceneRecord(scene_input.file, scene_input.path, scene_id, error=error)


def _create_record(options: SearchOptions, scene_input: LocalInput, result: SceneResult) -> SceneRecord:
    prediction = Prediction(
        scene_input.file,
        Path(scene_input.file).stem,
        result.instances,
        result.classes,
        result.columns,
        result.search,
        result.georeference,
        result.outlines_lonlat,
        result.footprint,
    )
    record = SceneRecord(scene_input.file, scene_input.path, scene_input.scene_id, prediction)
    if result.georeference and options.config.land == "auto" and not options.config.is_maritime:
        prediction.search["land_note"] = UNMASKED_LAND_NOTE
    record.viewing_geometry = result.viewing_geometry
    if options.keep_content_digest:
        record.content_digest = scene_input.content_digest
    if options.picture_suffix or options.config.keep_chips:
        from sartrain.monitoring.previews import create_preview, encode_picture

        if options.picture_suffix:
            record.picture = encode_picture(result, options.picture_suffix)
        if options.config.keep_chips:
            record.preview = create_preview(result, options.keep_report_overview)
    return record


def _read_checked_header(options: SearchOptions, scene_input: LocalInput) -> SceneHeader:
    header = read_header(options.config, scene_input.source, scene_input.file)
    if options.georeference_requirement and not header.georeference:
        raise create_georeference_error(scene_input.file, options.georeference_requirement)
    return header


def _detect_with_retries(
    config: SceneConfig, headers: dict[int, SceneHeader], advance: Advance
) -> Generator[tuple[int, SceneResult | Exception], None, None]:
    """As `detect_scenes`. If the shared inference engine raises, the unfinished scenes are searched in two halves."""
    indices, pending = list(headers), dict(headers)
    try:
        with closing(detect_scenes(config, list(headers.values()), advance)) as results:
            for header_index, result in results:
                del pending[indices[header_index]]
                yield indices[header_index], result
    except UserError:  # of the run or the device, so no scene can be searched
        raise
    except Exception as error:
        items = list(pending.items())
        if len(items) == 1:
            yield items[0][0], error
        elif items:
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                yield from _detect_with_retries(config, dict(half), advance)


def _search_local_inputs(options: SearchOptions, inputs: dict[int, LocalInput], advance: Advance) -> IndexedRecords:
    """All headers are read first, so that a bad input is reported before the search."""
    headers = {}
    for index, scene_input in inputs.items():
        try:
            headers[index] = _read_checked_header(options, scene_input)
        except Exception as error:
            advance(1)
            yield index, [create_failure_record(scene_input, error)]
    with closing(_detect_with_retries(options.config, headers, advance)) as results:
        for index, result in results:
            try:
                if isinstance(result, Exception):
                    raise result
                record = _create_record(options, inputs[index], result)
            except Exception as error:
                record = create_failure_record(inputs[index], error)
            yield index, [record]


def _search_remote_input(options: SearchOptions, remote_input: RemoteInput) -> list[SceneRecord]:
    with tempfile.TemporaryDirectory(prefix="sartrain-") as directory:
        try:
            local_inputs = dict(enumerate(remote_input.download_scenes(directory, options.config.band)))
            records_by_index = dict(_search_local_inputs(options, local_inputs, lambda _: None))
            records = [record for index in local_inputs for record in records_by_index[index]]
        except Exception as error:
            records = [create_failure_record(remote_input, error)]
    for record in records:
        if record.error:  # name the object, not its temporary copy
            record.error = UserError(str(record.error).replace(directory + os.sep, f"{remote_input.protocol}://"))
    return records


def search_inputs(options: SearchOptions, inputs: Sequence[SceneInput], advance: Advance) -> IndexedRecords:
    """Search `inputs` in this process, and yield each one's records as it finishes."""
    local_inputs = {index: each for index, each in enumerate(inputs) if isinstance(each, LocalInput)}
    yield from _search_local_inputs(options, local_inputs, advance)
    for index, scene_input in enumerate(inputs):
        if isinstance(scene_input, RemoteInput):
            yield index, _search_remote_input(options, scene_input)
            advance(1)


@lru_cache(1)
def _load_worker_options(call_id: str, pickled_options: bytes) -> SearchOptions:
    """Load the run and the masks once for all tasks of one call. A later call may find other files at their paths."""
    return pickle.loads(pickled_options)


def _search_on_worker(call_id: str, pickled_options: bytes, scene_input: SceneInput) -> list[SceneRecord]:
    ((_, records),) = search_inputs(_load_worker_options(call_id, pickled_options), [scene_input], lambda _: None)
    return records


def _make_paths_absolute(options: SearchOptions) -> SearchOptions:
    config = options.config
    paths = {name: os.path.abspath(path) for name, path in list_mask_files(config).items()}
    return replace(options, config=replace(config, **paths))  # type: ignore[arg-type]


def list_mask_files(config: SceneConfig) -> dict[str, str]:
    """Return those of the options `land` and `area` that name files."""
    options = {"land": None if config.land in ("auto", "none") else config.land, "area": config.area}
    paths = {name: os.fspath(value) for name, value in options.items() if isinstance(value, str | os.PathLike)}
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def search_inputs_on_cluster(
    options: SearchOptions, inputs: Sequence[SceneInput], advance: Advance, scheduler: str
) -> IndexedRecords:
    """As `search_inputs`, with one Dask task for each input. The scheduler reruns the task of a lost worker."""
    from distributed import KilledWorker, as_completed
    from distributed.protocol.pickle import dumps

    from sarprep.utils.executor import connect_client

    task = partial(_search_on_worker, uuid.uuid4().hex, dumps(_make_paths_absolute(options)))
    land_file = list_mask_files(options.config).get("land")
    worker_inputs = [each.make_absolute() if isinstance(each, LocalInput) else each for each in inputs]
    with connect_client(scheduler) as client:
        futures = client.map(task, worker_inputs, pure=False)
        indices = {future.key: index for index, future in enumerate(futures)}
        for future in as_completed(futures, loop=client.loop):
            scene_input = inputs[indices[future.key]]
            try:
                records = future.result()
            except KilledWorker:
                message = f"Every worker that searched {scene_input.file} died. Give the workers more memory."
                records = [create_failure_record(scene_input, UserError(message))]
            except CancelledError:
                raise UserError(
                    f"The connection to the scheduler {scheduler} was lost. Run the command again to resume."
                ) from None
            future.release()
            for record in records:  # restore the user's spelling of the path
                if land_file and record.search.get("land"):
                    record.search["land"] = land_file
            advance(1)
            yield indices[future.key], records
