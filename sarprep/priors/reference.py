"""The prior map by scikit-learn's DBSCAN: the slow reference for `verify` and the tests."""

import numpy as np
from sklearn.cluster import DBSCAN

from sarprep.priors.parameters import PriorRule


def compute_reference_prior(image: np.ndarray, rule: PriorRule) -> np.ndarray:
    prior = (image >= rule.levels[0]) & (image <= rule.levels[1])
    if prior.any():
        prior[prior] = DBSCAN(eps=rule.eps, min_samples=rule.min_pts).fit(np.argwhere(prior)).labels_ >= 0
    return prior
