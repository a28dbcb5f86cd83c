"""Infer the convention of (x, y, w, h, angle) boxes from the pixels: the correct one encloses bright objects."""

import itertools
import math
import os
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from sarprep.datasets.files import get_directory
from sarprep.datasets.records import (
    UNRESOLVED_BOX,
    ImageLabels,
    Problem,
    ReadOptions,
    compute_bounding_box,
    compute_corners,
)
from sarprep.geometry.windows import Window
from sarprep.products.opening import open_raster
from sarprep.raster.base import Raster
from sarprep.raster.radiometry import GreyRule

SAMPLED_IMAGES, SAMPLED_OBJECTS = 40, 8
MIN_GAIN = 0.03  # fraction of the mean brightness inside the boxes
MIN_STANDARD_ERRORS = 2
ALONG, ACROSS = np.meshgrid(np.linspace(0.05, 0.95, 10), np.linspace(0.05, 0.95, 10))


class RotationConvention(NamedTuple):
    in_degrees: bool
    long_side: str  # the side that lies along the angle: "w" or "h"
    direction: int  # 1: clockwise in the image; -1: anticlockwise; 0: the fifth value is not an angle
    origin: str  # of x and y: "centre", or the top left "corner" before rotation

    def compute_ring(self, values: tuple[float, ...]) -> list[float]:
        x, y, width, height, angle = values
        if self.origin == "corner":
            x, y = x + width / 2, y + height / 2
        if self.long_side == "h":
            width, height = height, width
        return compute_corners(
            x, y, width, height, self.direction * (math.radians(angle) if self.in_degrees else angle)
        )

    def __str__(self) -> str:
        if not self.direction:
            return f"x and y are the {self.origin}, and the fifth number is not an angle"
        unit = "degrees" if self.in_degrees else "radians"
        direction = "clockwise" if self.direction > 0 else "anticlockwise"
        return f"x and y are the {self.origin}, and {self.long_side} lies along an angle in {unit}, {direction}"


def _list_conventions(group: list[ImageLabels]) -> list[RotationConvention]:
    """Return the conventions consistent with `group`, the format's default first."""
    angles = [abs(annotation.rotated[4]) for labels in group for annotation in labels.objects if annotation.rotated]
    units = [True] if max(angles) > 2 * math.pi + 0.01 else [False, True]
    sides = "hw" if group[0].is_height_first else "wh"
    origins = ["centre", "corner"] if group[0].format == "coco" else ["centre"]
    conventions = list(itertools.starmap(RotationConvention, itertools.product(units, sides, (1, -1), origins)))
    return conventions + [RotationConvention(False, "w", 0, origin) for origin in origins[1:]]


def _measure_brightness(raster: Raster, rings: np.ndarray) -> np.ndarray:
    """Return the mean grey level inside each of the (n, 4, 2) `rings`."""
    start = rings[:, :1]
    along, across = rings[:, 1:2] - start, rings[:, 3:] - start
    points = start + ALONG.reshape(-1, 1) * along + ACROSS.reshape(-1, 1) * across
    columns, rows = points.clip(0, (raster.width - 1, raster.height - 1)).astype(int).transpose(2, 0, 1)
    top, left = int(rows.min()), int(columns.min())
    pixels = raster.read_grey(Window(top, left, int(rows.max()) + 1 - top, int(columns.max()) + 1 - left))
    return pixels[rows - top, columns - left].mean(axis=1)


def _select_convention(
    root: str, group: list[tuple[ImageLabels, str]], options: ReadOptions
) -> tuple[RotationConvention, bool]:
    """Return the first convention not significantly darker than the brightest, and whether it is the default."""
    conventions, scores = _list_conventions([labels for labels, _ in group]), []
    for labels, image in group[:: len(group) // SAMPLED_IMAGES + 1]:
        with open_raster(os.path.join(root, image), GreyRule(band=options.band), options.units) as raster:
            for values in [annotation.rotated for annotation in labels.objects if annotation.rotated][:SAMPLED_OBJECTS]:
                rings = np.reshape([convention.compute_ring(values) for convention in conventions], (-1, 4, 2))
                scores.append(_measure_brightness(raster, rings))
    means = np.mean(scores, axis=0)
    deficits = np.array(scores)[:, [means.argmax()]] - scores
    noise = MIN_STANDARD_ERRORS * deficits.std(axis=0) / len(deficits) ** 0.5
    first = int(np.argmax(deficits.mean(axis=0) <= np.maximum(noise, MIN_GAIN * means.max())))
    return conventions[first], first == 0


def resolve_rotations(
    root: str, matches: list[tuple[ImageLabels, str]], options: ReadOptions, problems: list[Problem]
) -> None:
    """Set each rotated box's outline to its corners, and an unresolved box to their bounding box."""
    sources = defaultdict(list)
    for labels, image in matches:
        if any(annotation.rotated for annotation in labels.objects):
            sources[labels.source, labels.format, labels.is_height_first].append((labels, image))
    groups: dict[tuple[str, str, bool], list[tuple[ImageLabels, str]]] = defaultdict(list)
    for (source, format_name, is_height_first), group in sources.items():
        # With one directory per image, pool the siblings: one image is too small a sample.
        groups[get_directory(source) if len(group) == 1 else source, format_name, is_height_first] += group
    for (source, _, _), group in groups.items():
        convention, is_default = _select_convention(root, group, options)
        if not is_default:
            problems.append(Problem("rotation told from the pixels", source or ".", str(convention)))
        for labels, _ in group:
            for index, annotation in enumerate(labels.objects):
                if annotation.rotated:
                    ring = convention.compute_ring(annotation.rotated)
                    box = compute_bounding_box(ring) if annotation.box == UNRESOLVED_BOX else annotation.box
                    labels.objects[index] = annotation._replace(box=box, outline=[ring], rotated=())
