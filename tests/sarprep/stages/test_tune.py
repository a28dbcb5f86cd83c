import json

import numpy as np
import pytest

import sarprep
from sarprep import UserError
from sarprep.priors.reference import compute_reference_prior
from sarprep.stages.tune import parse_axis
from tests.sarprep.support import get_shard_mtimes, invoke_cli, list_rewritten_layers


def test_tuning_stores_the_grid_and_rewrites_only_the_brightness_prior(source):
    contrast_fit = sarprep.build(source=source, features="none", eps=1, min_pts=50).contrast_fit
    result = json.loads(invoke_cli("tune-dbscan", "--eps", "1.5,2-3", "--min-pts", "1-5", "--json"))
    cache = sarprep.open_cache("cache/source.zarr")
    assert cache.grid.eps == [1.5, 2, 3] and result["iou"] == cache.dbscan.iou == np.max(cache.grid.iou)
    expected = compute_reference_prior(cache[0].image, cache.manifest.fit.rule)
    assert expected.any() and np.array_equal(cache[0].prior, expected)
    assert cache.contrast_fit == contrast_fit and sarprep.verify(cache, sample=3)["priors_checked"] == 6
    mtimes = get_shard_mtimes(cache)
    assert list_rewritten_layers(mtimes, sarprep.tune_dbscan(cache, cache.grid.eps, cache.grid.min_pts)) == []
    assert sarprep.build(source=source, features="none").grid == cache.grid


def test_parse_axis_expands_ranges_and_rejects_invalid_ones():
    assert parse_axis("3, 1-2:0.5") == [1, 1.5, 2, 3]
    for text in ("5-1", "a", "1-9:0", "", "1-99999999"):
        with pytest.raises(UserError):
            parse_axis(text)
