"""The fitted values that define a prior map, and their scores."""

import math

import numpy as np
from pydantic import BaseModel, NonNegativeFloat

from sarprep.utils.errors import UserError

MAX_EPS = 100
MAX_MIN_PTS = 10_000
MASK_LEVELS = (1, 255)  # the levels that keep the set pixels of a 0/1 mask


class Brightness(BaseModel, frozen=True):
    """The interval [low, max] in grey levels."""

    median: float
    max: float
    low: float
    cut_at_max: bool = False

    @property
    def levels(self) -> tuple[int, int]:
        """The lowest and highest grey level that is kept."""
        return max(math.ceil(self.low), 0), math.floor(self.max) if self.cut_at_max else 255


class Selection(BaseModel, frozen=True):
    """One Eps and MinPts, and their scores on the training split."""

    eps: float
    min_pts: int
    iou: float
    ships_kept: float
    outline_iou: float | None


class Grid(BaseModel, frozen=True):
    """Scores of every cell, as rows of Eps and columns of MinPts."""

    eps: list[float]
    min_pts: list[int]
    iou: list[list[float]]
    ships_kept: list[list[float]]
    outline_iou: list[list[float]] | None

    def cell(self, eps: float, min_pts: int) -> Selection:
        row, column = self.eps.index(eps), self.min_pts.index(min_pts)
        return Selection(
            eps=eps,
            min_pts=min_pts,
            iou=self.iou[row][column],
            ships_kept=self.ships_kept[row][column],
            outline_iou=self.outline_iou[row][column] if self.outline_iou else None,
        )

    def select_best_cell(self) -> Selection:
        """Return the cell with the highest IoU. Ties go to the smaller Eps, then the smaller MinPts."""
        row, column = divmod(int(np.argmax(self.iou)), len(self.min_pts))
        return self.cell(self.eps[row], self.min_pts[column])


class PriorRule(BaseModel, frozen=True):
    """The parameters of the brightness prior."""

    levels: tuple[int, int]
    eps: float
    min_pts: int

    @classmethod
    def from_fit(cls, brightness: Brightness, selection: Selection) -> "PriorRule":
        return cls(levels=brightness.levels, eps=selection.eps, min_pts=selection.min_pts)


class ContrastRule(BaseModel, frozen=True):
    """The parameters of the contrast prior."""

    threshold: NonNegativeFloat
    eps: float
    min_pts: int

    @property
    def mask_rule(self) -> PriorRule:
        """The same DBSCAN, for a 0/1 mask of the pixels over the threshold."""
        return PriorRule(levels=MASK_LEVELS, eps=self.eps, min_pts=self.min_pts)


class ContrastFit(BaseModel, frozen=True):
    """A contrast rule, and its scores on the training images that it was fitted on."""

    rule: ContrastRule
    outline_iou: float  # with the brighter part of the boxes, in an image without outlines
    ships_kept: float


def check_grid_axes(eps: list[float], min_pts: list[float]) -> None:
    if not eps or not all(0 < value <= MAX_EPS for value in eps):
        raise UserError(f"--eps must be above 0 and at most {MAX_EPS} pixels.")
    if not min_pts or not all(1 <= value <= MAX_MIN_PTS and value == int(value) for value in min_pts):
        raise UserError(f"--min-pts must be an integer from 1 to {MAX_MIN_PTS}.")
