"""All that the outputs need of one searched or failed scene."""

from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep import UserError
from sartrain.monitoring.prediction import Prediction

if TYPE_CHECKING:
    from sarprep.geo.orbit import ViewingGeometry

FAILED_STATUS, SEARCHED_STATUS = "failed", "searched"


@dataclass
class SceneRecord:
    """It has either a `prediction` or an `error`."""

    file: str
    path: str | None
    scene_id: str
    prediction: Prediction | None = None
    error: UserError | None = None
    fingerprint: str | None = None  # of the input, taken before the search
    content_digest: str | None = None
    viewing_geometry: "ViewingGeometry | None" = None
    preview: dict[str, Any] | None = None  # the report's images, as JSON values
    picture: bytes | None = None  # the encoded file for `--picture`, until it is written

    @property
    def search(self) -> dict[str, Any]:
        return {} if self.prediction is None else self.prediction.search

    @property
    def status(self) -> str:
        return FAILED_STATUS if self.error else self.search.get("unsearched_reason") or SEARCHED_STATUS

    @property
    def is_plain_image(self) -> bool:
        """Whether it is 8-bit and has no georeference, as dataset images are, of which there may be thousands."""
        return self.prediction is not None and self.prediction.footprint is None and self.search["units"] == "8-bit"

    def keep_detections(self, mask: np.ndarray) -> None:
        """Remove the georeferenced detections, and their chips, where `mask` is false."""
        prediction = self.prediction
        assert prediction is not None and prediction.outlines_lonlat is not None
        prediction.instances, prediction.outlines_lonlat = prediction.instances[mask], prediction.outlines_lonlat[mask]
        prediction.attributes = {name: values[mask] for name, values in prediction.attributes.items()}
        if self.preview:
            self.preview = self.preview | {"chips": list(compress(self.preview["chips"], mask))}
