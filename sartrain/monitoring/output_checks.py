"""Validation of output formats, and the files that an output path stands for."""

import re
from collections.abc import Sequence
from pathlib import Path

from sarprep import UserError

GEOSPATIAL_SUFFIXES = (".geojson", ".gpkg")
OUTPUT_SUFFIXES = (*GEOSPATIAL_SUFFIXES, ".json", ".csv", ".parquet", ".txt")
UNSAFE_NAME_CHARACTERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]+')


def create_georeference_error(file: str, requirement: str) -> UserError:
    """`requirement` is the option or output suffix that needs a georeference."""
    remedy = " For pixel coordinates, write .csv, .json or .parquet." if requirement.startswith(".") else ""
    return UserError(
        f"{file} has no georeference (no geotransform, GCPs or RPCs), which {requirement} requires.{remedy}"
    )


def check_output_format(path: Path, ungeoreferenced_input: str | None = None) -> None:
    """Raise `UserError` for an unknown suffix, or for a geospatial one if `ungeoreferenced_input` names an input."""
    suffix = path.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise UserError(f"Unknown output format for {path}. Its suffix must be one of {', '.join(OUTPUT_SUFFIXES)}.")
    if suffix in GEOSPATIAL_SUFFIXES and ungeoreferenced_input:
        raise create_georeference_error(ungeoreferenced_input, suffix)


def list_output_files(path: Path, classes: Sequence[str]) -> list[Path]:
    """Return `[path]` or, for DOTA results of several classes, `STEM/Task1_CLASS.txt` for each class."""
    if path.suffix.lower() != ".txt" or len(classes) < 2:
        return [path]
    from sarprep.exports.labels import compute_dota_class_names

    file_names = [f"Task1_{UNSAFE_NAME_CHARACTERS.sub('-', name)}.txt" for name in compute_dota_class_names(classes)]
    classes_by_file: dict[str, str] = {}
    for name, file_name in zip(classes, file_names, strict=True):
        if (other := classes_by_file.setdefault(file_name.casefold(), name)) != name:
            raise UserError(
                f"The classes {other!r} and {name!r} would share the DOTA file {file_name}. Write .csv or .json."
            )
    return [path.with_suffix("") / file_name for file_name in file_names]
