"""The positions and dimensions of detections on the ground."""

from typing import TYPE_CHECKING

import numpy as np

from sarprep.geometry.oriented import measure_rectangles
from sartrain.structures.instances import Instances

if TYPE_CHECKING:
    from sarprep.geo.georeference import Georeference


def compute_ground_columns(
    detections: Instances, georeference: "Georeference | None", pixel_size_m: float | None
) -> dict[str, np.ndarray]:
    """Return the columns that follow from boxes in the file's pixels.

    `pixel_size_m` is used only without a georeference.
    """
    if georeference is None:
        if pixel_size_m is None or detections.corners is None:
            return {}
        length, beam, _ = measure_rectangles(detections.corners.astype(float))
        return {"length_m": (length * pixel_size_m).round(1), "beam_m": (beam * pixel_size_m).round(1)}
    from sarprep.geo.georeference import measure_length_beam_axis, measure_sides_m

    upright = georeference.transform_boxes(detections.boxes)
    (longitude, latitude), (width, height) = upright.mean(axis=1).round(8).T, measure_sides_m(upright).round(1).T
    columns = {"longitude": longitude, "latitude": latitude, "width_m": width, "height_m": height}
    if detections.corners is None:
        return columns
    length, beam, axis = measure_length_beam_axis(georeference.transform_outlines(detections.corners))
    return columns | {"length_m": length.round(1), "beam_m": beam.round(1), "axis_deg": axis.round(1) % 180}
