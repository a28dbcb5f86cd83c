"""Reading priors and features from a cache, where that is valid and faster than computing them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sarprep.priors.parameters import ContrastRule, PriorRule

if TYPE_CHECKING:
    from sarprep import Cache

Rule = PriorRule | ContrastRule
StoredFeatures = Mapping[str, np.ndarray]


def read_stored_features(cache: "Cache", index: int, names: Sequence[str], on_cpu: bool) -> StoredFeatures:
    """Return the features to read for a canvas that is exactly the stored image at `index`.

    A GPU computes a feature sooner than the CPU decompresses it, except Canny, which is OpenCV's.
    """
    stored_names = (name for name in names if name in cache.features and (on_cpu or name == "canny"))
    return {name: cache.read_layer(name, index) for name in stored_names}


def compute_prior(image: np.ndarray, rule: Rule) -> np.ndarray:
    """Return the (H, W) bool prior of an (H, W) uint8 image."""
    from sarprep.priors.contrast import compute_contrast_prior
    from sarprep.priors.dbscan import compute_prior_map

    return compute_contrast_prior(image, rule) if isinstance(rule, ContrastRule) else compute_prior_map(image, rule)


def read_prior(cache: "Cache", index: int, rule: Rule) -> np.ndarray:
    """Return the stored prior if the cache computed it with `rule`, and otherwise compute it."""
    if rule == cache.manifest.fit.rule:
        return cache.read_layer("prior", index)
    if cache.manifest.fit.contrast and rule == cache.manifest.fit.contrast.rule:
        return cache.read_layer("contrast", index)
    return compute_prior(cache.read_layer("image", index), rule)
