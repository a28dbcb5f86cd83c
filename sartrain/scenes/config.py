"""The options of a scene search."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sarprep import UserError
from sarprep.raster.radiometry import GreyRule, apply_band_and_units
from sartrain.inference.tiling import Tiler
from sartrain.runs.run import Run

if TYPE_CHECKING:
    from sarprep.geo.projection import PolygonSource
    from sarprep.geo.search_mask import LandMask

MIN_PIXEL_SIZE_M, MAX_PIXEL_SIZE_M = 0.01, 10_000


@dataclass(frozen=True)
class SceneConfig:
    """The options of `sartrain.predict` that determine one scene's result. It is picklable.

    Raises:
        UserError: If an option is invalid, or a mask file cannot be read.
    """

    run: Run
    threshold: float | None = None
    land: str | os.PathLike[str] = "auto"
    area: str | os.PathLike[str] | Sequence[float] | None = None
    pixel_size: float | None = None
    units: str | None = None
    band: int | str | None = None
    tile_size: int | None = None
    overlap: int | None = None
    dense: bool = False
    device: str | None = None
    keep_ambiguities: bool = False
    keep_overview: bool = False
    keep_chips: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise UserError(f"--threshold takes a score from 0 to 1, not {self.threshold}.")
        if self.pixel_size is not None and not MIN_PIXEL_SIZE_M <= self.pixel_size <= MAX_PIXEL_SIZE_M:
            raise UserError(
                f"--pixel-size takes metres, from {MIN_PIXEL_SIZE_M} to {MAX_PIXEL_SIZE_M:,}, not {self.pixel_size}."
            )
        _ = self.rule_and_units, self.user_land_mask, self.area_source, self.tiler  # each validates its options

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which hold closures."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def rule_and_units(self) -> tuple[GreyRule, str | None]:
        return apply_band_and_units(self.run.fitted.grey, self.band, self.units)

    @cached_property
    def tiler(self) -> Tiler:
        return Tiler(self.run.settings, self.run.fitted, self.tile_size, self.overlap, self.dense)

    @cached_property
    def user_land_mask(self) -> "LandMask | None":
        """The mask in the file that `land` names, if it names one."""
        if self.land in ("auto", "none"):
            return None
        from sarprep.geo.polygons import read_polygon_source
        from sarprep.geo.search_mask import LandMask

        return LandMask(read_polygon_source(self.land), os.fspath(self.land), buffer_m=0)

    @cached_property
    def area_source(self) -> "PolygonSource | None":
        if self.area is None:
            return None
        from sarprep.geo.polygons import parse_area

        return parse_area(self.area)

    @property
    def is_maritime(self) -> bool:
        """Whether the objects lie on water. A land mask file states that they do, whatever the run declares."""
        return self.run.settings.maritime or self.user_land_mask is not None

    @property
    def min_score(self) -> float:
        return self.run.threshold if self.threshold is None else self.threshold

    @property
    def has_classifier(self) -> bool:
        """Whether the open-water classifier assists the run on radar measurements."""
        open_water_threshold = self.run.settings.open_water_threshold
        return self.is_maritime and len(self.run.fitted.classes) == 1 and open_water_threshold is not None
