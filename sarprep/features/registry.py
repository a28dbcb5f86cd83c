"""The features and their parameters, which the filters read, and which caches and runs record."""

from collections.abc import Sequence
from dataclasses import dataclass

from sarprep.utils.errors import require_choice


@dataclass(frozen=True)
class FeatureSpec:
    channels: int
    stride: int
    mantissa_bits: int  # of float16's ten; fewer compress better
    bytes_per_pixel: float  # in the cache, on speckled images
    parameters: dict[str, float]
    finer_peaks: bool = False  # values over three times their channel's mean, such as ships, keep one more bit

    @property
    def definition(self) -> dict[str, float]:
        """The parameters that determine the feature's values."""
        return self.parameters | {"mantissa_bits": self.mantissa_bits, "finer_peaks": self.finer_peaks}

    def get_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self.channels, height // self.stride, width // self.stride


_GRE = {"decay": 2, "radius": 4, "floor": 1e-4}
_WST: dict[str, float] = {"scales": 2, "orientations": 8, "order": 2}
FEATURES = {
    "gre": FeatureSpec(1, 1, 5, 1.0, _GRE),
    "wst": FeatureSpec(81, 4, 4, 4.2, _WST, finer_peaks=True),
    "hog": FeatureSpec(9, 8, 7, 0.2, {"orientations": 9, "cell": 8}),
    "canny": FeatureSpec(1, 1, 10, 0.07, {"sigma": 1.4, "low": 50, "high": 150}),
    "haar": FeatureSpec(5, 4, 6, 0.45, {"window": 8}),
    "gre-wst": FeatureSpec(81, 4, 4, 4.2, _GRE | _WST, finer_peaks=True),
}
DEFAULT_FEATURES = ("gre", "wst", "hog", "canny", "haar")


def parse_features(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return feature names in registry order, from a list or a string such as "all,gre-wst"."""
    requested = {name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)}
    for name in requested:
        require_choice("feature", name, ["all", "none", *FEATURES])
    return tuple(name for name in FEATURES if name in requested or ("all" in requested and name in DEFAULT_FEATURES))
