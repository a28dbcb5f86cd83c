"""The finished inputs of a `predict` call, so that a rerun after a kill or a failure skips them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sarprep.utils.hashing import hash_files, hash_values
from sartrain.monitoring.inputs import SceneInput
from sartrain.monitoring.prediction import Prediction
from sartrain.monitoring.records import SceneRecord
from sartrain.structures.instances import Instances

RECORD_FIELDS = ("file", "path", "scene_id", "content_digest", "preview")


def _encode_arrays(arrays: dict[str, np.ndarray | None]) -> dict[str, Any]:
    present = {name: array for name, array in arrays.items() if array is not None}
    return {name: (array.dtype.str, array.shape, array.tolist()) for name, array in present.items()}


def _decode_arrays(encoded: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(values, dtype).reshape(shape) for name, (dtype, shape, values) in encoded.items()}


def _encode_record(record: SceneRecord) -> dict[str, Any]:
    prediction = record.prediction
    assert prediction is not None
    return {
        "fields": {name: getattr(record, name) for name in RECORD_FIELDS},
        "classes": prediction.classes,
        "search": prediction.search,
        "instances": _encode_arrays(prediction.instances.get_fields()),
        "attributes": _encode_arrays(dict(prediction.attributes)),
        "outlines": _encode_arrays({"outlines_lonlat": prediction.outlines_lonlat}),
        "footprint": None if prediction.footprint is None else prediction.footprint.wkb_hex,
        "viewing_geometry": record.viewing_geometry.to_dict() if record.viewing_geometry else None,
    }


def _decode_record(encoded: dict[str, Any]) -> SceneRecord:
    import shapely

    from sarprep.geo.orbit import ViewingGeometry

    record = SceneRecord(**encoded["fields"])
    record.prediction = Prediction(
        record.file,
        Path(record.file).stem,
        Instances(**_decode_arrays(encoded["instances"])),
        encoded["classes"],
        _decode_arrays(encoded["attributes"]),
        encoded["search"],
        outlines_lonlat=_decode_arrays(encoded["outlines"]).get("outlines_lonlat"),
        footprint=shapely.from_wkb(encoded["footprint"]),
    )
    if encoded["viewing_geometry"]:
        record.viewing_geometry = ViewingGeometry.from_dict(encoded["viewing_geometry"])
    return record


class Checkpoint:
    """An append-only file with one line of JSON for each input.

    Args:
        output_path: The output beside which the file is kept.
        options_digest: A digest of all that a result depends on, other than the input's own files.
    """

    def __init__(self, output_path: Path, options_digest: str) -> None:
        self._path, self._options_digest = output_path.with_name(f".{output_path.name}.progress"), options_digest
        self._entries = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else []:
            with suppress(ValueError, KeyError, TypeError):  # a kill truncated the line
                entry = json.loads(line)
                self._entries[entry["key"]] = entry

    def _compute_key(self, scene_input: SceneInput, picture_path: Path | None) -> str:
        return hash_values(self._options_digest, scene_input.file, scene_input.fingerprint, str(picture_path))

    def add_records(
        self, scene_input: SceneInput, picture_path: Path | None, records: list[SceneRecord], pictures: list[Path]
    ) -> None:
        """`picture_path` is the input's, and `pictures` are the files that were written for its records."""
        entry = {
            "key": self._compute_key(scene_input, picture_path),
            "records": [_encode_record(record) for record in records],
            "pictures": {str(path): hash_files(path) for path in pictures},
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entry)}\n")

    def load_records(self, scene_input: SceneInput, picture_path: Path | None) -> list[SceneRecord] | None:
        """Return the stored records, or None if the input, the options or one of its pictures has changed."""
        if not self._entries or not (entry := self._entries.get(self._compute_key(scene_input, picture_path))):
            return None
        if not all(Path(path).is_file() and hash_files(path) == digest for path, digest in entry["pictures"].items()):
            return None
        return [_decode_record(encoded) for encoded in entry["records"]]

    def remove_file(self) -> None:
        self._path.unlink(missing_ok=True)
