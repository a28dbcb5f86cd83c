"""Recall by object size and by object contrast."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from sarprep import Cache
from sartrain.structures.instances import Instances

SIZE_EDGES = (16, 32, 96)  # pixels, of the square root of an object's area
CONTRAST_EDGES_DB = (6, 12, 18)
BRIGHT_FRACTION = 0.25  # of a box's pixels; a slender, diagonal ship covers little more
SURROUND_MARGIN = 16  # pixels


def measure_contrast_db(image: np.ndarray, box: np.ndarray) -> float:
    """Return the mean of the brightest pixels in `box` over the mean around it, taking grey levels as amplitudes."""
    x0, y0 = np.maximum(np.floor(box[:2]), 0).astype(int).tolist()
    x1, y1 = np.ceil(box[2:]).astype(int).tolist()
    inside = image[y0:y1, x0:x1]
    if not inside.size:
        return 0.0
    top, left = max(y0 - SURROUND_MARGIN, 0), max(x0 - SURROUND_MARGIN, 0)
    padded = image[top : y1 + SURROUND_MARGIN, left : x1 + SURROUND_MARGIN]
    surround = (cv2.sumElems(padded)[0] - cv2.sumElems(inside)[0]) / max(padded.size - inside.size, 1)
    bright_count = max(round(BRIGHT_FRACTION * inside.size), 1)
    bright = np.sort(inside, axis=None, kind="stable")[-bright_count:].mean()  # a radix sort for 8-bit values
    return float(20 * np.log10(max(bright, 1) / max(surround, 1)))


def measure_object_contrasts(cache: Cache, image_indices: np.ndarray, objects: Instances) -> np.ndarray:
    """Return each object's contrast in dB. `objects.images` is sorted, and indexes `image_indices`."""
    images, starts = np.unique(objects.images, return_index=True)
    contrasts = []
    for index, boxes in zip(image_indices[images].tolist(), np.split(objects.boxes, starts)[1:], strict=True):
        image = cache.read_layer("image", index)
        contrasts += [measure_contrast_db(image, box) for box in boxes]
    return np.array(contrasts)


def compute_binned_recall(
    values: np.ndarray, is_detected: np.ndarray, edges: Sequence[float], unit: str
) -> dict[str, dict[str, Any]]:
    """Return the object count and the recall in each bin of `values`, by the bin's name."""
    names = [f"under {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"from {edges[-1]}"]
    bins = np.digitize(values, edges)
    groups = {f"{name} {unit}": is_detected[bins == index] for index, name in enumerate(names)}
    return {
        name: {"objects": len(group), "recall": float(group.mean()) if len(group) else None}
        for name, group in groups.items()
    }
