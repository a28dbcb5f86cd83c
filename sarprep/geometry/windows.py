"""Rectangular pixel windows, and overlapping tiles that cover a raster."""

import math
from typing import NamedTuple


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def intersect(self, other: "Window") -> "Window | None":
        """Return the intersection with `other`, or None if it is empty."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom = min(self.top + self.height, other.top + other.height)
        right = min(self.left + self.width, other.left + other.width)
        return Window(top, left, bottom - top, right - left) if bottom > top and right > left else None

    def get_slices(self, outer: "Window") -> tuple[slice, slice]:
        """Return this window's rows and columns in an array that covers `outer`."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.height), slice(left, left + self.width)


def compute_tile_offsets(length: int, size: int, overlap: int) -> list[int]:
    """Return evenly spaced offsets of the fewest tiles of `size` that cover `length` and share at least `overlap`."""
    if length <= size:
        return [0]
    step_count = math.ceil((length - size) / (size - overlap))
    return [step * (length - size) // step_count for step in range(step_count + 1)]


def compute_tile_windows(height: int, width: int, size: int, overlap: int) -> list[Window]:
    return [
        Window(top, left, min(size, height), min(size, width))
        for top in compute_tile_offsets(height, size, overlap)
        for left in compute_tile_offsets(width, size, overlap)
    ]
