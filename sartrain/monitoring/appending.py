"""`--append`: adding scenes to a GeoPackage that the user may have edited.

Rows are inserted into a copy of the file, which then replaces it. Of the existing rows, only the AIS and fixed-object
columns are updated, so the user's columns, layers, styles and edits stay as they are.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from sarprep import UserError
from sarprep.utils.files import write_atomically
from sarprep.utils.outputs import is_unchanged_output, record_output, require_closed
from sartrain.monitoring import geopackage
from sartrain.monitoring.analysis import ANALYSIS_INPUT_COLUMNS, AnalysisOptions, analyse_layers
from sartrain.monitoring.arrow_tables import get_column
from sartrain.monitoring.geopackage import FID_COLUMN, translate_errors
from sartrain.monitoring.identifiers import compute_fingerprint
from sartrain.monitoring.inputs import LocalInput, SceneInput
from sartrain.monitoring.layers import GEOMETRY_COLUMN, SCENE_KEY_PREFIX, SCENE_SCHEMA, Layers
from sartrain.monitoring.overlaps import SceneOutlines
from sartrain.monitoring.records import FAILED_STATUS, SceneRecord
from sartrain.monitoring.searched_scene import group_into_passes

APPENDED_KEY = "is_appended"
INDEX_COLUMNS = ("scene_id", "path", "time", "status")


def _find_changes(before: pa.Table, after: pa.Table) -> pa.Table:
    """Return the feature ids and the new values of the rows that differ, with null for each unchanged value."""
    columns, is_row_changed = {FID_COLUMN: before[FID_COLUMN]}, pa.repeat(False, len(before))
    for name, values in zip(after.column_names, after.columns, strict=True):
        is_different = pc.fill_null(pc.not_equal(get_column(before, name, values.type), values), True)
        is_changed = pc.and_(is_different, pc.is_valid(values))
        if pc.any(is_changed).as_py():
            columns[name], is_row_changed = pc.if_else(is_changed, values, None), pc.or_(is_row_changed, is_changed)
    return pa.table(columns).filter(is_row_changed)


def _concatenate_tables(existing: pa.Table, new: pa.Table) -> pa.Table:
    return pa.concat_tables([new.slice(0, 0), existing, new], promote_options="permissive")


def is_appended(path: Path) -> bool:
    """Return True if `--append` has added scenes to the GeoPackage."""
    with translate_errors("read", path):
        return APPENDED_KEY in geopackage.read_metadata(path)


class AppendTarget:
    """An existing GeoPackage, and the scenes that it holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_errors("read", path):
            geopackage.check_layers(path)
            rows = geopackage.read_layer(path, "scenes", INDEX_COLUMNS, read_geometry=False).to_pylist()
            metadata = geopackage.read_metadata(path)
        rows = [metadata.get(f"{SCENE_KEY_PREFIX}{row['scene_id']}", {}) | row for row in rows]
        self._failed_rows = [row for row in rows if row["status"] == FAILED_STATUS]
        self._rows_by_id = {row["scene_id"]: row for row in rows if row["status"] != FAILED_STATUS}
        self._fingerprints = {row.get("fingerprint") for row in self._rows_by_id.values()} - {None}
        self._fingerprints -= {row.get("fingerprint") for row in self._failed_rows}

    def read_layers(self) -> Layers:
        return geopackage.read_geopackage(self.path)

    def _has_scene(self, scene: LocalInput | SceneRecord) -> bool:
        """A copy at another path counts, but files that have changed at the same path do not."""
        if (row := self._rows_by_id.get(scene.scene_id)) is None:
            return False
        return row["path"] != scene.path or row.get("content_digest", scene.content_digest) == scene.content_digest

    def has_input(self, scene_input: SceneInput) -> bool:
        if scene_input.fingerprint in self._fingerprints:
            return True
        return isinstance(scene_input, LocalInput) and self._has_scene(scene_input)

    def count_other_scenes(self, inputs: Sequence[SceneInput]) -> int:
        """Return the number of its searched scenes that are not among `inputs`."""
        paths, fingerprints = {each.path for each in inputs}, {each.fingerprint for each in inputs}
        rows = self._rows_by_id.values()
        return sum(row["path"] not in paths and row.get("fingerprint") not in fingerprints for row in rows)

    def _read_scene_outlines(self, scene_id: str) -> SceneOutlines:
        scene, detections = (
            geopackage.read_layer(self.path, name, ["scene_id", "class"], scene_id=scene_id)
            for name in ("scenes", "detections")
        )
        return SceneOutlines(
            self._rows_by_id[scene_id]["search"],
            shapely.from_wkb(scene[GEOMETRY_COLUMN][0].as_py()),
            shapely.from_wkb(detections[GEOMETRY_COLUMN].to_numpy()),
            get_column(detections, "class", pa.string()).to_numpy(zero_copy_only=False),
        )

    def read_same_pass_scenes(self, records: Sequence[SceneRecord]) -> list[SceneOutlines]:
        """Return the stored scenes that were acquired on the same pass as one of `records`, and have detections."""
        obsolete_ids = set(self._list_obsolete_scenes(records))
        rows = [row for row in self._rows_by_id.values() if "search" in row and row["scene_id"] not in obsolete_ids]
        times = [each.get("time") for each in [*(row["search"] for row in rows), *(each.search for each in records)]]
        pass_indices, _ = group_into_passes([time and time.removesuffix("Z") for time in times])
        indices = np.flatnonzero(np.isin(pass_indices[: len(rows)], pass_indices[len(rows) :]))
        with translate_errors("read", self.path):
            scenes = [self._read_scene_outlines(rows[index]["scene_id"]) for index in indices]
        return [scene for scene in scenes if scene.footprint and len(scene.outlines)]

    def _find_previous_version(self, record: SceneRecord) -> str | None:
        """Return the id under which the file holds the same acquisition, from before its files changed."""
        if record.scene_id in self._rows_by_id:
            return record.scene_id
        if record.path and (time := record.search.get("time")):
            for scene_id, row in self._rows_by_id.items():
                if (row["path"], row["time"]) == (record.path, time):
                    return scene_id
        return None

    def select_records(
        self, records: Sequence[SceneRecord], overwrite: bool
    ) -> tuple[list[SceneRecord], list[UserError]]:
        """Return the records to add, and an error for each changed scene whose rows the user may have edited."""
        records = [record for record in records if not self._has_scene(record)]
        changed = [record for record in records if self._find_previous_version(record)]
        if not changed or overwrite or is_unchanged_output(self.path):
            return records, []
        errors = [
            UserError(
                f"The files of {record.file} have changed since it was added to {self.path}, which has been edited. "
                "Pass --overwrite with --append to replace this scene's rows, and the edits to them."
            )
            for record in changed
        ]
        return [record for record in records if not self._find_previous_version(record)], errors

    def _list_obsolete_scenes(self, records: Sequence[SceneRecord]) -> list[str]:
        """Return the ids of the previous versions of `records`, and of the failures that they supersede."""
        paths = {record.path for record in records}
        fingerprints = {record.fingerprint for record in records} - {None}
        failures = [row for row in self._failed_rows if row["path"] in paths or row.get("fingerprint") in fingerprints]
        return [*filter(None, map(self._find_previous_version, records)), *(row["scene_id"] for row in failures)]

    def _merge_layers(self, path: Path, new: Layers, options: AnalysisOptions) -> None:
        detections = geopackage.read_layer(path, "detections", ANALYSIS_INPUT_COLUMNS, read_geometry=False)
        scenes = geopackage.read_layer(path, "scenes", [*SCENE_SCHEMA.names, "ais_coverage"])
        stored_metadata = geopackage.read_metadata(path)
        merged = Layers(
            _concatenate_tables(detections.drop_columns(FID_COLUMN), new.detections),
            _concatenate_tables(scenes.drop_columns(FID_COLUMN), new.scenes),
            metadata=stored_metadata | new.metadata | {APPENDED_KEY: True},
        )
        if options.ais_paths and geopackage.has_layer(path, "ais_unmatched"):
            merged.ais_unmatched = geopackage.read_layer(
                path, "ais_unmatched", ["scene_id", "mmsi"], read_geometry=False
            )
        analyse_layers(merged, options)
        with geopackage.open_transaction(path) as connection:
            for name, before in (("detections", detections), ("scenes", scenes)):
                after = getattr(merged, name).slice(0, len(before))
                geopackage.update_rows(connection, name, _find_changes(before, after))
        new.detections, new.scenes = merged.detections.slice(len(detections)), merged.scenes.slice(len(scenes))
        # A scene is searched again if the user deletes its row. Those of its detections that remain are not repeated.
        is_new = pc.invert(pc.is_in(new.detections["id"], detections["id"].combine_chunks()))
        metadata = {key: value for key, value in merged.metadata.items() if value is not stored_metadata.get(key)}
        geopackage.insert_layers(
            path, Layers(new.detections.filter(is_new), new.scenes, merged.ais_unmatched, metadata)
        )

    def append_layers(self, records: Sequence[SceneRecord], layers: Layers, options: AnalysisOptions) -> None:
        """Add `layers`, which were created from `records`, and give them their analysis columns."""
        real_path = self.path.resolve()
        require_closed(self.path)
        fingerprint, was_unchanged = compute_fingerprint([str(real_path)]), is_unchanged_output(real_path)
        with translate_errors("append to", self.path), write_atomically(real_path) as temporary_path:
            shutil.copy(real_path, temporary_path)
            with geopackage.open_transaction(temporary_path) as connection:
                geopackage.delete_scenes(connection, self._list_obsolete_scenes(records))
            self._merge_layers(temporary_path, layers, options)
            require_closed(self.path)
            if compute_fingerprint([str(real_path)]) != fingerprint:
                raise UserError(f"{self.path} was modified while scenes were being added. Run the command again.")
        if was_unchanged:  # otherwise it holds the user's edits, and replacing it must still need --overwrite
            record_output(real_path)
