import numpy as np
import pytest

from sarprep.geo.geodesy import apply_offsets_m, estimate_offsets_m


@pytest.mark.parametrize("origin", [(3, 54), (179.99, -17), (-179.99, 65), (0, 0)])
def test_estimated_offsets_agree_with_geodesics_nearby(origin):
    expected = np.random.default_rng(0).uniform(-10_000, 10_000, (50, 2))
    lonlat = apply_offsets_m(np.array(origin), expected)
    assert estimate_offsets_m(np.array(origin), lonlat) == pytest.approx(expected, abs=100)
