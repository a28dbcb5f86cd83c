"""8-bit JPEG, PNG and BMP files, which Pillow decodes faster than GDAL does and without its import time."""

from typing import IO

import numpy as np
from PIL import BmpImagePlugin, ImageFile, JpegImagePlugin, PngImagePlugin

from sarprep.geometry.windows import Window
from sarprep.raster.bands import resolve_band_option
from sarprep.raster.base import Raster, translate_read_errors, validate_size
from sarprep.raster.radiometry import GreyRule

MAX_DECODED_PIXELS = 64_000_000  # GDAL reads larger files in windows
EXIF_ORIENTATION_TAG = 0x0112


class PillowRaster(Raster):
    """The luma of an image, or the colour channel that `rule.band` selects. It is decoded at the first read."""

    def __init__(self, image: ImageFile.ImageFile, path: str, rule: GreyRule) -> None:
        self._image, self._path, self.rule = image, path, rule
        self._grey: np.ndarray | None = None
        self.width, self.height = image.size
        self.has_exif_rotation = "exif" in image.info and image.getexif().get(EXIF_ORIENTATION_TAG, 1) > 1
        self._has_alpha = image.mode in ("RGBA", "LA")
        self._channel = None
        if rule.band:
            channel_count = 1 if image.mode in ("1", "L", "LA") else 3
            channel = resolve_band_option(path, rule.band, [""] * channel_count)
            self.is_band_applied = channel is not None
            if channel is not None and channel_count > 1:
                self._channel, self.band_names = channel, (f"band {channel + 1}",)
        if self._has_alpha or self._channel is not None:
            self.conversion_key = f"channel {self._channel} of {image.mode}"

    def _decode_grey(self) -> np.ndarray:
        image = self._image
        image.decodermaxblock = 1 << 20
        if self._channel is None:
            image.draft("L", None)  # a JPEG then decodes only its luma
            grey = np.asarray(image if image.mode == "L" else image.convert("L"))
        else:
            grey = np.asarray(image.convert("RGB").getchannel(self._channel))
        return grey * (np.asarray(image.getchannel("A")) > 0) if self._has_alpha else grey

    def read_values(self, window: Window) -> np.ndarray:
        if self._grey is None:
            with translate_read_errors(self._path):
                self._grey = self._decode_grey()
        top, left, height, width = window
        return self._grey[None, top : top + height, left : left + width]


def _open_image(file: IO[bytes]) -> ImageFile.ImageFile | None:
    signature = file.read(26)
    file.seek(0)
    if signature.startswith(b"\xff\xd8"):
        return JpegImagePlugin.JpegImageFile(file)
    if signature.startswith(b"BM"):
        return BmpImagePlugin.BmpImageFile(file)
    if signature.startswith(b"\x89PNG") and signature[24:25] != b"\x10":  # Pillow truncates 16-bit colour
        return PngImagePlugin.PngImageFile(file)
    return None


def open_pillow_raster(file: IO[bytes], path: str, rule: GreyRule) -> PillowRaster | None:
    """Identify `file` by its signature, whatever the suffix of `path`. Return None if it needs GDAL."""
    with translate_read_errors(path):
        if (image := _open_image(file)) is None:
            return None
        validate_size(path, image.height, image.width)
        return PillowRaster(image, path, rule) if image.width * image.height <= MAX_DECODED_PIXELS else None
