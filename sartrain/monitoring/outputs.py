"""The output options of `predict`, which are validated before any scene is searched."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sarprep import UserError
from sarprep.utils.outputs import check_output_paths, require_closed
from sartrain.monitoring.inputs import LocalInput, PathLike, SceneInput
from sartrain.monitoring.output_checks import GEOSPATIAL_SUFFIXES, check_output_format, list_output_files
from sartrain.monitoring.summary import format_count
from sartrain.runs.record import RECORD_FILE
from sartrain.runs.run import Run

if TYPE_CHECKING:
    from sartrain.monitoring.appending import AppendTarget

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


@dataclass(frozen=True)
class Outputs:
    tables: list[Path]  # each `--out`
    report: Path | None
    picture: Path | None
    coco_ids: Path | None
    append: bool
    overwrite: bool

    def __post_init__(self) -> None:
        for path in self.tables:
            check_output_format(path)
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--report writes HTML, so {self.report} must end in .html.")
        if self.append and not len(self.tables) == len(self.geopackages) == 1:
            raise UserError("--append requires exactly one --out, which must be a .gpkg file.")
        if self.coco_ids and not any(path.suffix.lower() == ".json" for path in self.tables):
            raise UserError("--coco-ids applies to COCO results, so it requires --out FILE.json.")

    @property
    def geopackages(self) -> list[Path]:
        return [path for path in self.tables if path.suffix.lower() == ".gpkg"]

    @property
    def geospatial_suffix(self) -> str | None:
        """The first output suffix that requires a georeference."""
        return next((suffix for path in self.tables if (suffix := path.suffix.lower()) in GEOSPATIAL_SUFFIXES), None)

    @property
    def has_per_file_results(self) -> bool:
        """Whether an output is COCO or DOTA results, which other tools compare with each file's labels."""
        return any(path.suffix.lower() in (".json", ".txt") for path in self.tables)

    @property
    def picture_suffix(self) -> str | None:
        if self.picture is None:
            return None
        return self.picture.suffix if self.picture.suffix.lower() in PICTURE_SUFFIXES else ".png"

    @property
    def main_path(self) -> Path | None:
        """The output beside which the checkpoint is kept."""
        return self.tables[0] if self.tables else self.report

    def open_append_target(self) -> "AppendTarget | None":
        """Return None unless there is an existing file to append to."""
        if not (self.append and _has_content(self.tables[0])):
            return None
        from sartrain.monitoring.appending import AppendTarget

        require_closed(self.tables[0])
        return AppendTarget(self.tables[0])

    def list_picture_paths(self, inputs: Sequence[SceneInput]) -> list[Path | None]:
        if self.picture is None:
            return [None] * len(inputs)
        if self.picture.suffix.lower() in PICTURE_SUFFIXES:
            if len(inputs) > 1:
                raise UserError(f"There are {len(inputs):,} images, so --picture must name a directory.")
            return [self.picture] * len(inputs)
        if self.picture.is_file():
            raise UserError(f"--picture takes a .png or .jpg file or a directory, and {self.picture} is neither.")
        names = [Path(scene_input.file).stem for scene_input in inputs]
        if len(set(map(str.casefold, names))) < len(names):
            names = [f"{name}-{index}" for index, name in enumerate(names)]
        return [self.picture / f"{name}-detections.png" for name in names]

    def _check_history_is_kept(self, path: Path, inputs: Sequence[SceneInput]) -> None:
        """A forgotten `--append` must not discard the scenes of earlier calls, whose files may be gone."""
        from sartrain.monitoring.appending import AppendTarget, is_appended

        if is_appended(path) and (scene_count := AppendTarget(path).count_other_scenes(inputs)):
            raise UserError(
                f"{path} holds {format_count(scene_count, 'scene')} that the inputs do not include. Pass --append to "
                "add to it, or --overwrite to replace it."
            )

    def check_paths(
        self,
        run: Run,
        inputs: Sequence[SceneInput],
        picture_paths: Sequence[Path | None],
        option_files: Sequence[PathLike],
    ) -> None:
        """Raise `UserError` unless every output may be written. No file that the call reads is ever replaced."""
        tables = [] if self.append and _has_content(self.tables[0]) else self.tables
        paths = [file for path in tables for file in list_output_files(path, run.fitted.classes)]
        paths += filter(None, [self.report, *picture_paths])
        protected: list[PathLike] = [run.folder / RECORD_FILE, *option_files]
        if any(path.exists() for path in paths):
            protected += [file for each in inputs if isinstance(each, LocalInput) for file in each.files]
        check_output_paths(paths, self.overwrite, protected)
        if not (self.append or self.overwrite):
            for path in filter(_has_content, self.geopackages):
                self._check_history_is_kept(path, inputs)
