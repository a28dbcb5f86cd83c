"""What is known of a scene before its pixels are read."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from sarprep import UserError
from sarprep.products.open_product import OpenProduct
from sarprep.products.opening import open_product
from sarprep.raster.resampling import compute_pixel_zoom
from sartrain.scenes.config import SceneConfig

if TYPE_CHECKING:
    from sarprep.geo.georeference import Georeference

MAX_ENLARGED_PIXEL_SIZE_M = 24  # on coarser pixels a ship is a point target
SceneInput = str | os.PathLike[str] | np.ndarray  # a `Product` is path-like


@dataclass(frozen=True, eq=False)
class SceneHeader:
    source: SceneInput
    name: str
    height: int
    width: int
    georeference: "Georeference | None"
    pixel_size: np.ndarray | None  # width and height in metres, from `--pixel-size` or the product
    time: datetime | None
    is_measurement: bool  # False for 8-bit pixels

    @property
    def is_scene(self) -> bool:
        """False for a plain 8-bit image, of which there may be thousands."""
        return bool(self.georeference or self.is_measurement)


def compute_search_zoom(config: SceneConfig, header: SceneHeader) -> np.ndarray:
    """Return the searched raster's pixels per file pixel, in x and y."""
    target_size, pixel_size = config.run.settings.pixel_size, header.pixel_size
    is_coarse = pixel_size is not None and pixel_size.min() > MAX_ENLARGED_PIXEL_SIZE_M
    if pixel_size is not None and is_coarse and config.has_classifier and header.is_measurement:
        target_size = float(pixel_size.min())  # enlarged speckle would look like ships
    return compute_pixel_zoom(target_size, pixel_size)


def get_input_name(source: SceneInput) -> str:
    return "array" if isinstance(source, np.ndarray) else os.fspath(source)


def convert_to_user_error(error: Exception, name: str) -> UserError:
    if isinstance(error, UserError):
        return error
    converted = UserError(f"Cannot search {name}: {type(error).__name__}: {error}")
    converted.__cause__ = error
    return converted


@contextmanager
def raise_as_user_error(name: str) -> Iterator[None]:
    """Convert any exception to a `UserError` that names the input, so that one input cannot end a batch."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise convert_to_user_error(error, name) from error


def open_scene(config: SceneConfig, source: SceneInput) -> AbstractContextManager[OpenProduct]:
    return open_product(source, *config.rule_and_units, area=config.area_source)


def read_header(config: SceneConfig, source: SceneInput, name: str | None = None) -> SceneHeader:
    """Read an input's metadata, so that an invalid input is reported before any search.

    Args:
        config: The search's options.
        source: A product, an image file or an array.
        name: For messages and results. The default is the path.

    Raises:
        UserError: If the input cannot be read, or `config` does not apply to it.
    """
    name = name or get_input_name(source)
    with raise_as_user_error(name), open_scene(config, source) as product:
        product.validate_for_search()
        raster, georeference = product.raster, product.georeference
        if georeference is None and (config.area_source or config.user_land_mask):
            option = "--area" if config.area_source else "--land"
            raise UserError(f"{option} requires a georeferenced input; {name} has no geotransform, GCPs or RPCs.")
        pixel_size = product.pixel_size if config.pixel_size is None else np.full(2, config.pixel_size)
        return SceneHeader(
            source, name, raster.height, raster.width, georeference, pixel_size, product.start_time, bool(raster.units)
        )
