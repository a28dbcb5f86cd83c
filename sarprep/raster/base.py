"""The interface of a raster that is read in windows, and its in-memory implementation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from sarprep.geometry.windows import Window
from sarprep.raster.radiometry import GreyRule, average_bands, compute_grey, compute_power
from sarprep.utils.errors import ImageError, UserError

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, ".tif", ".tiff", ".jp2", ".j2k", ".img", ".ntf", ".nitf", ".vrt")
RAW_SUFFIXES = (".dat", ".bin", ".raw", ".bsq", ".bil", ".bip", ".envi")  # images only if they have an ENVI header
MIN_SIDE = 8
MAX_PIXELS = 2_000_000_000
MAX_GRID_ERROR_PIXELS = 0.05  # between files that form one raster


@lru_cache(256)
def _compute_grey_table(units: str, rule: GreyRule, level_db: float) -> np.ndarray:
    """Return the grey level of every uint16 value."""
    return compute_grey(compute_power(np.arange(2**16, dtype=np.uint16), units), rule, level_db)


class Raster(ABC):
    """The backscatter bands of an image, with the co-polarised band first.

    Each `read_*` method is `read_values` followed by the matching `convert_to_*`. In power and in grey levels, 0 is
    no-data. A `level_db` argument replaces the raster's own median in the grey rule.
    """

    height: int
    width: int
    band_names: tuple[str, ...] = ("band 1",)
    dtype = "uint8"  # as stored
    units: str | None = None  # None for 8-bit pixels, which are used as grey levels
    rule = GreyRule()
    zero_is_nodata = True
    is_band_applied = False  # `rule.band` names a band of this raster, rather than being irrelevant to it
    has_exif_rotation = False  # an EXIF tag asks viewers to rotate or mirror the stored pixels
    conversion_key = ""  # identifies how the grey channel is derived, unless it is the only band or the luma
    sidecar_paths: Sequence[str] = ()  # the other files that the pixels or the georeference depend on

    @property
    def level_db(self) -> float | None:
        """The median power of the valid pixels; None for 8-bit pixels, or if none is valid."""
        return None

    @abstractmethod
    def read_values(self, window: Window) -> np.ndarray:
        """Return the (C, H, W) values in `units`, with NaN for no-data, or 0 if their type has no NaN."""

    def _select_band_indices(self, indices: list[int]) -> "Raster":
        raise NotImplementedError  # a raster with one band is never asked

    def select_bands(self, names: Sequence[str]) -> "Raster":
        """Return a view that reads only the bands in `names`, in that order."""
        if missing_names := [name for name in names if name not in self.band_names]:
            raise ImageError(f"The image has the bands {', '.join(self.band_names)}, not {', '.join(missing_names)}.")
        if tuple(names) == self.band_names:
            return self
        return self._select_band_indices([self.band_names.index(name) for name in names])

    def read_power(self, window: Window) -> np.ndarray:
        return self.convert_to_power(self.read_values(window))

    def read_grey(self, window: Window, level_db: float | None = None) -> np.ndarray:
        return self.convert_to_grey(self.read_values(window), level_db)

    def read_grey_bands(self, window: Window, level_db: float | None = None) -> np.ndarray:
        return self.convert_to_grey_bands(self.read_values(window), level_db)

    def sample_mean_power(self) -> np.ndarray:
        """Return the mean power over the bands, at a subset of the pixels that spans the image."""
        return self.convert_to_mean_power(self.read_values(Window(0, 0, self.height, self.width)))

    def convert_to_power(self, values: np.ndarray) -> np.ndarray:
        """Return (C, H, W) float32 power. 8-bit pixels count as amplitudes."""
        if not self.units:
            return np.square(values, dtype=np.float32)
        return compute_power(values, self.units, self.zero_is_nodata)

    def convert_to_mean_power(self, values: np.ndarray) -> np.ndarray:
        """Return the (H, W) float32 mean power over the bands."""
        return average_bands(self.convert_to_power(values))

    def convert_to_grey_bands(self, values: np.ndarray, level_db: float | None = None) -> np.ndarray:
        """Return (C, H, W) uint8 grey levels, with one reference for all bands."""
        if values.dtype == np.uint8 and not self.units:
            return values
        if values.dtype == np.uint16 and self.units:
            return _compute_grey_table(self.units, self.rule, self._resolve_level_db(level_db)).take(values)
        return self.convert_power_to_grey(self.convert_to_power(values), level_db)

    def convert_to_grey(self, values: np.ndarray, level_db: float | None = None) -> np.ndarray:
        """Return the (H, W) uint8 grey levels of the mean over the bands."""
        if len(values) == 1:
            return self.convert_to_grey_bands(values, level_db)[0]
        if values.dtype == np.uint8 and not self.units:
            return np.rint(values.mean(axis=0)).astype(np.uint8)
        return self.convert_power_to_grey(self.convert_to_mean_power(values), level_db)

    def convert_power_to_grey(self, power: np.ndarray, level_db: float | None = None) -> np.ndarray:
        if not self.units:
            return np.rint(np.sqrt(power)).astype(np.uint8)
        return compute_grey(power, self.rule, self._resolve_level_db(level_db))

    def _resolve_level_db(self, level_db: float | None) -> float:
        return (self.level_db or 0) if level_db is None else level_db


class ArrayRaster(Raster):
    """Grey levels in memory, as a uint8 array of shape (H, W) or (C, H, W)."""

    def __init__(self, grey: np.ndarray, band_names: Sequence[str] = ()) -> None:
        self._bands = grey if grey.ndim == 3 else grey[None]
        band_count, self.height, self.width = self._bands.shape
        self.band_names = tuple(band_names) or tuple(f"band {index + 1}" for index in range(band_count))

    def read_values(self, window: Window) -> np.ndarray:
        top, left, height, width = window
        return self._bands[:, top : top + height, left : left + width]

    def _select_band_indices(self, indices: list[int]) -> "ArrayRaster":
        return ArrayRaster(self._bands[indices], [self.band_names[index] for index in indices])


def validate_size(name: str, height: int, width: int) -> None:
    if min(height, width) < MIN_SIDE or height * width > MAX_PIXELS:
        raise ImageError(
            f"{name} is {width}×{height} pixels. The limits are at least {MIN_SIDE} pixels a side and at most "
            f"{MAX_PIXELS:,} pixels in total. Remove it, or split it into tiles."
        )


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    """Re-raise any exception of a decoder or parser as an `ImageError` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).rstrip(".") or type(error).__name__
        raise ImageError(f"Cannot read {path}: {reason}. Replace or remove it.") from None
