"""The tables of a monitored area, from which the GeoPackage and the report are written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from sartrain.monitoring.arrow_tables import convert_to_table
from sartrain.monitoring.prediction import Prediction, concatenate_columns, convert_to_rings, escape_file_name
from sartrain.monitoring.records import SceneRecord

GEOMETRY_COLUMN = "geom"  # WKB, in longitude and latitude
SCENE_KEY_PREFIX, PREVIEW_KEY_PREFIX = "scene/", "preview/"
SCENE_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("scene_id", "file", "path", "time", "status"), pa.string()),
        "detection_count": pa.int64(),
        "searched_km2": pa.float64(),
        **dict.fromkeys(("band", "units"), pa.string()),
        "pixel_size_m": pa.float64(),
        "run": pa.string(),
        "threshold": pa.float64(),
        "error": pa.string(),
        GEOMETRY_COLUMN: pa.binary(),
    }
)


@dataclass
class Layers:
    """`metadata` holds JSON values that are not for a GIS: each scene's digests and orbit, and its preview."""

    detections: pa.Table
    scenes: pa.Table
    ais_unmatched: pa.Table | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


def _encode_outlines(prediction: Prediction) -> list[bytes | None]:
    if prediction.outlines_lonlat is None or not len(prediction):
        return [None] * len(prediction)
    return shapely.to_wkb(shapely.polygons(convert_to_rings(prediction.outlines_lonlat))).tolist()


def _create_scene_row(record: SceneRecord, run_name: str) -> dict[str, Any]:
    texts = {"file": record.file, "path": record.path, "run": run_name, "error": record.error and str(record.error)}
    row: dict[str, Any] = {name: escape_file_name(text) for name, text in texts.items() if text}
    row |= {"scene_id": record.scene_id, "status": record.status}
    if (prediction := record.prediction) is not None:
        row |= {name: prediction.search.get(name) for name in ("time", "searched_km2", "band", "units", "threshold")}
        row["detection_count"] = len(prediction)
        if pixel_size := prediction.search.get("pixel_size_m"):
            row["pixel_size_m"] = round(float(np.sqrt(np.prod(pixel_size))), 2)
        if prediction.footprint is not None:
            row[GEOMETRY_COLUMN] = shapely.MultiPolygon(shapely.get_parts(prediction.footprint).tolist()).wkb
    return row


def create_layers(records: Sequence[SceneRecord], run_name: str) -> Layers:
    """The predictions of `records` must have their `id` and `scene_id` attributes."""
    predictions = [record.prediction for record in records if record.prediction is not None]
    outlines = pa.array([wkb for prediction in predictions for wkb in _encode_outlines(prediction)], pa.binary())
    layers = Layers(
        convert_to_table(concatenate_columns(predictions)).append_column(GEOMETRY_COLUMN, outlines),
        pa.Table.from_pylist([_create_scene_row(record, run_name) for record in records], SCENE_SCHEMA),
    )
    for record in records:
        layers.metadata[SCENE_KEY_PREFIX + record.scene_id] = {
            "fingerprint": record.fingerprint,
            "content_digest": record.content_digest,
            "search": record.search,
            "viewing_geometry": record.viewing_geometry.to_dict() if record.viewing_geometry else None,
        }
        if record.preview and record.prediction is not None:
            chips = dict(zip(record.prediction.attributes["id"].tolist(), record.preview["chips"], strict=True))
            layers.metadata[PREVIEW_KEY_PREFIX + record.scene_id] = record.preview | {"chips": chips}
    return layers
