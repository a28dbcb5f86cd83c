"""The other files that an image or a vector file depends on: its sidecars, and the sources of a VRT."""

import os
from collections.abc import Callable, Iterable, Iterator

from sarprep.raster.archives import split_archive_path
from sarprep.raster.base import translate_read_errors
from sarprep.raster.xml import parse_xml
from sarprep.utils.errors import ImageError

SHAPEFILE_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg")
# ENVI and ESRI headers, a CRS, RPCs in three syntaxes, and MapInfo's and ERDAS's georeferences.
RASTER_SIDECAR_SUFFIXES = (".hdr", ".prj", ".rpc", ".rpb", "_rpc.txt", ".tab", ".aux")
VRT_REFERENCE_KEYS = ("sourcefilename", "sourcedataset", "dempath", "x_dataset", "y_dataset")
ExistenceTest = Callable[[str], bool]


def _find_existing_files(prefix: str, suffixes: Iterable[str], exists: ExistenceTest) -> list[str]:
    candidates = (prefix + spelling for suffix in suffixes for spelling in (suffix.lower(), suffix.upper()))
    return [path for path in candidates if exists(path)]


def find_georeference_sidecars(path: str, exists: ExistenceTest = os.path.exists) -> list[str]:
    """Return the world files and the `.aux.xml` of `path`, without which a PNG, JPEG or BMP has no georeference."""
    stem, suffix = os.path.splitext(path)
    world_file_suffixes = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld") if suffix else ()
    return _find_existing_files(stem, world_file_suffixes, exists) + _find_existing_files(path, [".aux.xml"], exists)


def find_sidecars(path: str, exists: ExistenceTest = os.path.exists) -> list[str]:
    """Return the existing files that GDAL reads together with the raster or vector file at `path`."""
    stem, suffix = os.path.splitext(path)
    if suffix.lower() == ".shp":
        return _find_existing_files(stem, SHAPEFILE_SUFFIXES, exists)
    if suffix.lower() == ".gpkg":  # the edits of a program that has it open are in the write-ahead log
        return [log_path for log_path in _find_existing_files(path, ["-wal"], exists) if os.path.getsize(log_path)]
    sidecars = find_georeference_sidecars(path, exists) + _find_existing_files(stem, RASTER_SIDECAR_SUFFIXES, exists)
    return list(dict.fromkeys(sidecars + _find_existing_files(path, [".hdr", ".msk"], exists)))


def is_vrt(path: str) -> bool:
    with open(path, "rb") as file:
        return b"<VRTDataset" in file.read(1024)


def _iterate_vrt_references(path: str) -> Iterator[tuple[str, bool]]:
    """Yield each file that a VRT names, and whether it is read as raw bytes."""
    for element in parse_xml(path).iter("*"):
        attributes = {key.lower(): value for key, value in element.items()}
        # GDAL accepts an attribute wherever it accepts an element.
        yield from ((attributes[key], False) for key in VRT_REFERENCE_KEYS if key in attributes)
        if attributes.get("key", element.tag.rpartition("}")[2]).lower() in VRT_REFERENCE_KEYS:
            name = element.text or ""
            if attributes.get("relativetovrt", "0") != "0" and "://" not in name:
                name = os.path.join(os.path.dirname(path), name)
            yield name, element.getparent().get("subClass") == "VRTRawRasterBand"


def find_vrt_sources(path: str, ancestors: tuple[str, ...] = ()) -> dict[str, bool]:
    """Map each local file that a VRT reads, directly or not, to whether it is read as raw bytes.

    Args:
        path: A regular file. One that is not a VRT has no sources.
        ancestors: The real paths of the VRTs that refer to this one.
    """
    sources = {}
    with translate_read_errors(path):
        if os.path.realpath(path) in ancestors:
            raise ValueError("it is its own source")
        if not is_vrt(path):
            return {}
        for name, is_raw in dict(_iterate_vrt_references(path)).items():
            if "://" in name or not os.path.isfile(name):
                raise ValueError(f"its source {name} is missing or is not a local file")
            sources[os.path.abspath(name)] = is_raw
            sources |= find_vrt_sources(name, (*ancestors, os.path.realpath(path)))
    return sources


def list_dependencies(path: str) -> list[str]:
    """Return `path` and every other file that its content depends on: its sidecars, and a VRT's sources.

    For a member of a zip archive, return the archive. A file that is missing or invalid raises nothing.
    """
    archive_path, member = split_archive_path(path)
    if member or not os.path.isfile(path):
        return [archive_path]
    try:
        paths = [path, *find_vrt_sources(path)]
    except ImageError:
        paths = [path]
    return paths + [sidecar for source_path in paths for sidecar in find_sidecars(source_path)]
