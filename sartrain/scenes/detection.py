"""`detect_scene`: from a configuration and an input to a table of detections and a footprint."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Literal

import numpy as np

from sarprep import UserError
from sartrain.inference.engine import Engine
from sartrain.inference.tiling import ArraySource, ImageSource, SourceOpener
from sartrain.runs.backends import create_backend
from sartrain.scenes.columns import compute_ground_columns
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.coverage import compute_searched_footprint, summarise_search
from sartrain.scenes.header import (
    SceneHeader,
    SceneInput,
    compute_search_zoom,
    convert_to_user_error,
    open_scene,
    read_header,
)
from sartrain.scenes.result import SceneResult
from sartrain.scenes.scoring import Scorer
from sartrain.scenes.sea_source import SeaSource
from sartrain.scenes.source import SceneSource
from sartrain.structures.instances import Instances


def _create_result(source: SceneSource, detections: Instances) -> SceneResult:
    config, header, georeference = source.config, source.header, source.header.georeference
    detections, extra_columns = source.finalize_detections(detections)
    instances = Instances(detections.boxes, detections.scores, detections.labels, detections.corners)
    instances = instances.transform(scale=1 / source.zoom)
    instances.boxes.clip(0, [header.width, header.height] * 2, out=instances.boxes)
    search = summarise_search(source)
    columns = compute_ground_columns(instances, georeference, config.pixel_size) | extra_columns
    if (times := source.product.compute_times(instances.centres)) is not None:
        unit: Literal["ms", "s"] = "ms" if (times.astype("datetime64[s]") != times).any() else "s"
        columns["time"] = np.datetime_as_string(times, unit, "UTC").astype(object)
    return SceneResult(
        name=header.name,
        classes=config.run.fitted.classes,
        height=header.height,
        width=header.width,
        instances=instances,
        columns=columns,
        search=search,
        georeference=georeference,
        viewing_geometry=source.viewing_geometry,
        outlines_lonlat=georeference.transform_outlines(instances.outlines) if georeference else None,
        footprint=compute_searched_footprint(source),
        overview=source.overview.build(source.level_db, source.zoom) if source.overview else None,
        chips=list(detections.get_fields().get("chips", [])) if config.keep_chips else None,
    )


class _SceneTask:
    """One input's state between the engine's reading thread and the caller's."""

    def __init__(self, config: SceneConfig, index: int, header: SceneHeader) -> None:
        self.config, self.index, self.header = config, index, header
        self.source: SceneSource | UserError | None = None

    @property
    def is_small_image(self) -> bool:
        """Whether it is one window of a plain image. The engine decodes those concurrently."""
        header = self.header
        zoom = compute_search_zoom(self.config, header)
        return not header.is_scene and self.config.tiler.is_single_window(*zoom[::-1] * (header.height, header.width))

    @contextmanager
    def open_source(self) -> Iterator[ImageSource]:
        """Yield the scene, or a blank image if it cannot be opened."""
        has_land_mask = self.header.georeference is not None and self.config.land != "none"
        is_sea = self.config.is_maritime and (self.header.is_measurement or has_land_mask)
        source_class = SeaSource if is_sea else SceneSource
        with ExitStack() as stack:
            try:
                product = stack.enter_context(open_scene(self.config, self.header.source))
                self.source = source_class(self.config, self.header, product)
            except Exception as error:
                self.source = convert_to_user_error(error, self.header.name)
            yield self.source if isinstance(self.source, SceneSource) else ArraySource(np.zeros((1, 1), np.uint8))

    def finish(self, detections: Instances) -> SceneResult | UserError:
        """Return the result, and release the scene's memory."""
        source, self.source = self.source, None
        assert source is not None
        if isinstance(source, UserError):
            return source
        try:
            return source.error or _create_result(source, detections)
        except Exception as error:
            return convert_to_user_error(error, self.header.name)


def _iterate_sources(tasks: list[_SceneTask]) -> Iterator[ImageSource | SourceOpener]:
    for task in tasks:
        if task.is_small_image:
            yield task.open_source
        else:
            with task.open_source() as source:
                yield source


def detect_scenes(
    config: SceneConfig,
    sources: Iterable[SceneInput | SceneHeader],
    advance: Callable[[float], None] = lambda fraction: None,
) -> Generator[tuple[int, SceneResult | UserError], None, None]:
    """Yield each input's index with its result or its error, in the order of completion.

    Small images share batches, and the next input is read while the model runs.

    Args:
        config: The run and the options.
        sources: Products, image files, arrays, or results of `read_header`.
        advance: Is called with the fraction of an input that each completed window represents.
    """
    tasks = []
    for index, source in enumerate(sources):
        try:
            header = source if isinstance(source, SceneHeader) else read_header(config, source)
        except UserError as error:
            advance(1)
            yield index, error
        else:
            tasks.append(_SceneTask(config, index, header))
    if tasks:
        engine = Engine(create_backend(config.run, config.device), config.tiler)
        min_score = Scorer.from_config(config, any(task.header.is_measurement for task in tasks)).min_network_score
        with closing(engine.stream(_iterate_sources(tasks), min_score, advance)) as results:
            for task_index, detections in results:
                yield tasks[task_index].index, tasks[task_index].finish(detections)


def detect_scene(config: SceneConfig, source: SceneInput | SceneHeader) -> SceneResult:
    """Search one product, image file or array.

    Raises:
        UserError: If the input cannot be read, or `config` does not apply to it.
    """
    ((_, result),) = detect_scenes(config, [source])
    if isinstance(result, UserError):
        raise result
    return result
