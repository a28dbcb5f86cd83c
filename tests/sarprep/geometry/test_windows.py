import numpy as np

from sarprep.geometry.windows import compute_tile_offsets


def test_tiles_cover_the_length_with_at_least_the_overlap():
    rng = np.random.default_rng(0)
    for length, size, overlap in rng.integers([200, 64, 8], [5000, 200, 32], (100, 3)).tolist():
        offsets = compute_tile_offsets(length, size, overlap)
        assert (offsets[0], offsets[-1]) == (0, length - size)
        assert np.diff(offsets).max() <= size - overlap
