"""Parse the source scene and the tile bounds from image names."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Bounds = tuple[int, int, int, int]  # y0, y1, x0, x1
MIN_TILE_SIDE = 32
ROBOFLOW_SUFFIX = re.compile(r"_(jpe?g|png|bmp|tiff?)\.rf\.[0-9a-z]+$", re.IGNORECASE)
# An augmented copy, or the same scene in another polarisation.
COPY_SUFFIX = re.compile(
    r"([_-](aug(mented)?|[hv]?flip(ped|_?lr|_?ud|_?[hv])?|rot(ated?)?|mirror(ed)?|noise|blur)[_-]?\d*"
    r"|[_-][hv]{2}| - copy)+$",
    re.IGNORECASE,
)
FOUR_NUMBERS = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)")  # HRSID's y0 y1 x0 x1, or SAHI's x0 y0 x1 y1
DOTA_TILE = re.compile(r"(.+)__([\d.]+)__(\d+)___(\d+)")  # the tile's size or the scale, then left and top
NAMED_TILE = re.compile(
    r"(.+?)[_-]+((tile|patch|chip|crop|slice|sub)[_-]?\d+([_-]\d+)*"
    r"|(x|y|r|c|row|col)[_-]?\d+[_-]?(x|y|r|c|row|col)[_-]?\d+([_-][whs]\d+)*)",
    re.IGNORECASE,
)
GRID_TILE = re.compile(r"(.+?)(?:[_|-]+\d+){4,}|(.+)[_-]\d+[_-]\d+")  # a row and a column, or two offsets


class TileName(NamedTuple):
    original: str  # the name without copy suffixes
    scene: str | None = None
    bounds: Bounds | None = None


def strip_roboflow_suffix(name: str) -> str:
    """Return `name` without the suffix that a Roboflow export adds."""
    return ROBOFLOW_SUFFIX.sub("", name) if ".rf." in name else name


def _get_size(bounds: Bounds) -> tuple[int, int]:
    return bounds[1] - bounds[0], bounds[3] - bounds[2]


def _parse_bounds(name: str) -> tuple[str | None, list[Bounds]]:
    """Return the scene, if `name` is unambiguously a tile name, and the candidate bounds."""
    if match := DOTA_TILE.fullmatch(name):
        size, left, top = match[2], int(match[3]), int(match[4])
        is_size = size.isdecimal() and int(size) >= MIN_TILE_SIDE
        return match[1], [(top, top + int(size), left, left + int(size))] if is_size else []
    if match := FOUR_NUMBERS.fullmatch(name):
        a, b, c, d = map(int, match.groups()[1:])
        candidates = [bounds for bounds in ((a, b, c, d), (b, d, a, c)) if min(_get_size(bounds)) >= MIN_TILE_SIDE]
        # Tiles are roughly square; numbers that are dates or counters rarely are.
        if candidates := [bounds for bounds in candidates if max(_get_size(bounds)) <= 8 * min(_get_size(bounds))]:
            return match[1], candidates
    match = NAMED_TILE.fullmatch(name)
    return match[1] if match else None, []


def parse_tile_names(names: Sequence[str]) -> list[TileName]:
    """Parse each name. A name that fits two schemes gets the bounds whose size is most frequent."""
    tile_names, candidates_by_index = [], {}
    for index, name in enumerate(names):
        if name.isalnum():
            tile_names.append(TileName(name))
            continue
        original = COPY_SUFFIX.sub("", strip_roboflow_suffix(name))
        scene, candidates = _parse_bounds(original)
        tile_names.append(TileName(original, scene))
        if candidates:
            candidates_by_index[index] = candidates
    sizes = Counter(size for candidates in candidates_by_index.values() for size in set(map(_get_size, candidates)))
    for index, candidates in candidates_by_index.items():
        tile_names[index] = tile_names[index]._replace(
            bounds=max(candidates, key=lambda bounds: sizes[_get_size(bounds)])
        )
    return tile_names


def parse_grid_scene(name: str) -> str | None:
    """Return the scene of a name like `<scene>_<row>_<column>`. Names that are not tiles can also match."""
    match = GRID_TILE.fullmatch(name)
    return match[1] or match[2] if match else None
