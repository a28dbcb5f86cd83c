"""The records that label readers produce, and constructors for annotations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sarprep.geometry.windows import Window
from sarprep.products.base import Product

Box = tuple[float, float, float, float]
SPLITS = ("train", "val", "test")
TAGS = ("inshore", "offshore")
UNRESOLVED_BOX = (0.0, 0.0, 0.0, 0.0)  # placeholder for a rotated box until `resolve_rotations` runs
POINT_BOX_SIDE = 20  # pixels; side of the ignore region around a point label


class Annotation(NamedTuple):
    name: str
    box: Box
    # "object"; "negative" (a rejected detection); or an ignore region: "difficult", "crowd", "point", "cut" (by a tile)
    role: str = "object"
    outline: Sequence[Sequence[float]] = ()  # rings of x, y, x, y, ...
    area: float | None = None  # as declared in the label file
    rotated: tuple[float, ...] = ()  # raw x, y, w, h and angle; the convention is not resolved yet
    corners: Sequence[float] = ()  # of the rotated box, if `outline` is a different shape or empty


@dataclass(slots=True)
class ImageLabels:
    """The annotations that one label file holds for one image."""

    file: str
    image_names: tuple[str, ...]  # candidate references to the image, most reliable first
    objects: list[Annotation]
    size: tuple[float, float] | None = None  # declared height and width
    is_normalized: bool = False  # coordinates are fractions of the image size
    classes: Sequence[str] = ()  # the format's class list, if it has one
    split: str | None = None  # as declared inside the label file
    has_scores: bool = False  # the objects have confidence scores
    is_height_first: bool = False  # rotated boxes list h before w, as RSDD-SAR does
    format: str = ""
    source: str = ""  # `file` for a multi-image format, otherwise its directory

    @property
    def is_multi_image(self) -> bool:
        """True if `file` labels several images."""
        return self.source == self.file


@dataclass(slots=True)
class ImageEntry:
    """An image file with its labels."""

    file: str
    labels: ImageLabels
    name: str = ""
    declared_split: str | None = None
    split: str | None = None
    tag: str | None = None
    windows: Sequence[Window] = ()  # if not empty, only these crops of the file are stored
    product: Product | None = None  # if set, the image is this whole acquisition, of which `file` is the first file


class Problem(NamedTuple):
    kind: str
    file: str
    detail: str = ""


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a dataset, from the user or a preset."""

    unlabelled: str | None = None  # "empty" or "skip"; None follows the format's convention
    rename: Mapping[str, str] = field(default_factory=dict)
    band: int | str | None = None
    units: str | None = None
    default_class: str | None = None  # name for a single class that has only an index
    requires_split_lists: bool = True  # False if a preset assigns every split
    is_mostly_empty: bool = False
    verdicts: str | None = None  # path of a CSV of verdicts, for a GeoPackage of detections


@dataclass
class Dataset:
    root: str
    format: str
    classes: list[str]
    entries: list[ImageEntry]
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # warnings for the build summary


def parse_number(value: object) -> float:
    try:
        parsed = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError("a coordinate is missing" if value is None else f"{value!r} is not a number")
    return parsed


def parse_flag(value: object) -> bool:
    return bool(value) and str(value).strip().lower() not in ("", "0", "0.0", "false", "no", "unspecified")


def compute_bounding_box(ring: Sequence[float]) -> Box:
    if len(ring) < 4 or len(ring) % 2:
        raise ValueError("an object has neither a box nor a complete polygon")
    return min(ring[::2]), min(ring[1::2]), max(ring[::2]), max(ring[1::2])


def compute_corners(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    """Return the ring of a box centred at (`x`, `y`) and rotated clockwise in the image by `radians`."""
    rotation = complex(math.cos(radians), math.sin(radians)) / 2
    points = [complex(a * width, b * height) * rotation for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [round(value, 6) for point in points for value in (x + point.real, y + point.imag)]


def make_polygon_annotation(name: str, ring: Sequence[float], role: str = "object") -> Annotation:
    return Annotation(name, compute_bounding_box(ring), role, [ring] if len(ring) >= 6 else ())


def make_rotated_annotation(name: str, box: Box, degrees: float, role: str = "object") -> Annotation:
    """Return an annotation for `box` rotated clockwise about its centre by `degrees`."""
    if not degrees:
        return Annotation(name, box, role)
    x0, y0, x1, y1 = box
    return make_polygon_annotation(
        name, compute_corners((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(degrees)), role
    )


def make_point_annotation(name: str, points: Sequence[float], side: float = POINT_BOX_SIDE) -> Annotation:
    """Return an ignore region around `points`: an object with no box is neither a target nor background."""
    x0, y0, x1, y1 = compute_bounding_box([*points, *points])
    return Annotation(name, (x0 - side / 2, y0 - side / 2, x1 + side / 2, y1 + side / 2), "point")
