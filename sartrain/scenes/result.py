"""The result of a scene search: picklable data that needs neither the scene's file nor the model."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sartrain.structures.instances import Instances

if TYPE_CHECKING:
    import shapely

    from sarprep.geo.georeference import Georeference
    from sarprep.geo.orbit import ViewingGeometry


class Chip(NamedTuple):
    """The pixels around one detection. Chip pixel = (file pixel - `origin`) * `scale`."""

    pixels: np.ndarray  # (h, w) uint8
    origin: np.ndarray  # x and y
    scale: np.ndarray  # x and y


class Overview(NamedTuple):
    """A downsampled copy of the scene. Overview pixel = (file pixel - `origin`) * `scale`."""

    pixels: np.ndarray  # (h, w) uint8
    land_mask: np.ndarray | None  # (h, w) bool
    origin: np.ndarray  # x and y
    scale: np.ndarray  # x and y


@dataclass
class SceneResult:
    """One scene's detections, in descending order of score, and what was searched."""

    name: str
    classes: list[str]
    height: int
    width: int
    instances: Instances  # boxes, scores, labels and corners, in the file's pixels
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # derived values, such as `longitude`
    search: dict[str, Any] = field(default_factory=dict)  # JSON values: band, units, threshold, area and so on
    georeference: "Georeference | None" = None
    viewing_geometry: "ViewingGeometry | None" = None
    outlines_lonlat: np.ndarray | None = None  # (n, 4, 2)
    footprint: "shapely.Geometry | None" = None  # the searched area, in longitude and latitude
    overview: Overview | None = None
    chips: list[Chip] | None = None
