"""Resolution of a build's options: the arguments override the options stored in the cache."""

import os
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from sarprep.datasets.presets import PRESETS, get_default_source
from sarprep.features.registry import DEFAULT_FEATURES, parse_features
from sarprep.priors.parameters import check_grid_axes
from sarprep.store.manifest import Manifest, Source
from sarprep.utils.errors import UserError, require_choice

TILE_SIZES = range(64, 4097)
NO_DATASET_MESSAGE = f"Select a dataset with --dataset ({', '.join(PRESETS)}), or your own with --source."


class BuildOptions(BaseModel, frozen=True):
    """The options that a cache stores."""

    source: Source = Source()
    features: tuple[str, ...] = DEFAULT_FEATURES
    eps: float | None = None  # None, with `min_pts`, to tune
    min_pts: int | None = None
    cut_at_max: bool = False

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "BuildOptions":
        fit = manifest.fit
        return cls(
            source=manifest.source,
            features=tuple(manifest.features),
            eps=None if fit.tuned else fit.dbscan.eps,
            min_pts=None if fit.tuned else fit.dbscan.min_pts,
            cut_at_max=fit.brightness.cut_at_max,
        )

    @property
    def fixed_cell(self) -> tuple[float, int] | None:
        """The user's Eps and MinPts."""
        return None if self.eps is None or self.min_pts is None else (float(self.eps), self.min_pts)

    def apply_overrides(self, overrides: dict[str, Any]) -> "BuildOptions":
        """Return a copy with `overrides`, which are fields of this class or of `Source`."""
        source_overrides = {name: value for name, value in overrides.items() if name in Source.model_fields}
        other_overrides = {name: value for name, value in overrides.items() if name not in source_overrides}
        return self.model_copy(update=other_overrides | {"source": self.source.model_copy(update=source_overrides)})


def _get_reset_values(reset: str | Sequence[str]) -> dict[str, Any]:
    """Return the default values of the options that `reset` names."""
    defaults = BuildOptions().model_dump(exclude={"source", "features"}) | Source().model_dump(exclude={"folder"})
    names = {name.strip().replace("_", "-") for name in (reset.split(",") if isinstance(reset, str) else reset)}
    for name in names:
        require_choice("option to reset", name, ["all", *(field.replace("_", "-") for field in defaults)])
    if names & {"eps", "min-pts"}:
        names |= {"eps", "min-pts"}
    return {name: value for name, value in defaults.items() if names & {"all", name.replace("_", "-")}}


def _resolve_source_path(dataset: str | None, path: str | os.PathLike[str] | None, stored: Source) -> str | None:
    if path:
        return os.path.abspath(path)
    if not dataset or (dataset == stored.dataset and stored.folder and os.path.isdir(stored.folder)):
        return stored.folder
    return None if dataset == "demo" else os.path.abspath(get_default_source(dataset))


def _validate_options(options: BuildOptions) -> None:
    source = options.source
    if not (source.dataset or source.folder):
        raise UserError(NO_DATASET_MESSAGE)
    require_choice("split", source.split, ("official", "paper"))
    if source.tile_size is not None and source.tile_size not in TILE_SIZES:
        raise UserError(f"--tile-size must be {TILE_SIZES[0]} to {TILE_SIZES[-1]} pixels, not {source.tile_size}.")
    if source.verdicts and (source.folder is None or os.path.isdir(source.folder)):
        raise UserError(
            f"--verdicts {source.verdicts} requires --source to be a GeoPackage written by `sartrain predict`."
        )
    if options.fixed_cell:
        check_grid_axes([options.fixed_cell[0]], [options.fixed_cell[1]])


def resolve_options(
    stored: Manifest | None, arguments: dict[str, Any], reset: str | Sequence[str], prune: bool, overwrite: bool
) -> BuildOptions:
    """Return the options of a build.

    Args:
        stored: The manifest of the cache that is being updated, if there is one.
        arguments: Fields of `BuildOptions` and `Source`, each None if it was not given.
        reset: The stored options to return to their defaults.
        prune: Whether to drop the stored features that are not in `arguments`.
        overwrite: Whether the cache may be replaced. If the source path differs, no stored option applies.
    """
    if (arguments["eps"] is None) != (arguments["min_pts"] is None):
        raise UserError("Pass --eps and --min-pts together to skip tuning, or neither to tune.")
    if arguments["keep_unlabelled"] and arguments["skip_unlabelled"]:
        raise UserError("--keep-unlabelled and --skip-unlabelled are mutually exclusive.")
    if arguments["keep_unlabelled"] or arguments["skip_unlabelled"]:  # either one clears the other's stored value
        arguments = arguments | {name: bool(arguments[name]) for name in ("keep_unlabelled", "skip_unlabelled")}
    options = BuildOptions.from_manifest(stored) if stored else BuildOptions()
    source_path = _resolve_source_path(arguments["dataset"], arguments["folder"], options.source)
    if overwrite and source_path != options.source.folder:
        stored, options = None, BuildOptions()
    overrides = _get_reset_values(reset) | {name: value for name, value in arguments.items() if value is not None}
    if "features" in overrides:
        kept_features = options.features if stored and not prune else ()
        overrides["features"] = parse_features([*parse_features(overrides["features"]), *kept_features])
    options = options.apply_overrides(overrides | {"folder": source_path})
    _validate_options(options)
    return options
