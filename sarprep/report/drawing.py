"""Thumbnails with boxes drawn on them."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from sarprep.geometry.oriented import fill_missing_corners

LABEL_COLOR, DETECTION_COLOR, PRIOR_COLOR, ERROR_COLOR = "#2fe06b", "#ffb000", "#ff3d81", "#ff4b4b"
THUMBNAIL_SIZE = 320
Panels = list[tuple[str, Image.Image]]  # (caption, image) pairs


def draw_outlines(
    image: Image.Image, corners: np.ndarray, color: str, captions: Sequence[str] = (), width: int = 2
) -> None:
    """Draw the (n, 4, 2) rectangles `corners`. The lines lie outside them, so that they cover none of a small ship."""
    draw = ImageDraw.Draw(image)
    edges = [corners - np.roll(corners, step, axis=1) for step in (1, -1)]  # both point towards the corner
    outward = sum(edge / np.linalg.norm(edge, axis=2, keepdims=True).clip(1e-6) for edge in edges)
    expanded = corners + (1 + width / 2) * outward - 0.5  # Pillow puts pixel centres at integer coordinates
    for ring in expanded[:, [0, 1, 2, 3, 0, 1]].reshape(-1, 12).tolist():
        draw.line(ring, fill=color, width=width)
    for (x, y), caption in zip(expanded.min(axis=1).tolist(), captions, strict=False):
        draw.text((x, max(y - 14, 0)), caption, fill=color)


def compute_line_width(image: Image.Image) -> int:
    """Return the width that appears as 2 pixels when `image` is displayed at thumbnail size."""
    return max(round(2 * max(image.size) / THUMBNAIL_SIZE), 2)


def draw_labels(image: Image.Image, boxes: np.ndarray, corners: np.ndarray, offset: ArrayLike, scale: float) -> None:
    """Draw objects' oriented boxes, or else their axis-aligned ones, on a crop whose origin is at `offset`."""
    outlines = (fill_missing_corners(corners, boxes) - np.asarray(offset)) * scale
    draw_outlines(image, outlines, LABEL_COLOR, width=compute_line_width(image))


def create_thumbnail(grey: np.ndarray, side: int = THUMBNAIL_SIZE) -> tuple[Image.Image, float]:
    """Return `grey` as an RGB image whose longer side is `side`, and the scale factor."""
    scale = side / max(grey.shape)
    size = max(round(grey.shape[1] * scale), 1), max(round(grey.shape[0] * scale), 1)
    resampling = Image.Resampling.BOX if scale < 1 else Image.Resampling.NEAREST
    return Image.fromarray(grey).resize(size, resampling).convert("RGB"), scale


def encode_data_url(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
