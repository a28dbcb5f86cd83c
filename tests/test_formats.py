"""A cache and a run of each released format, made from generated images, must open in every later release."""

import json

import pytest

import sarprep
import sartrain
from sarprep.store.migrations import FORMAT_VERSION
from tests.sarprep.support import FORMATS_DIRECTORY
from tests.support import read_cache_content


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_format_gives_its_recorded_samples_and_detections(version):
    directory = FORMATS_DIRECTORY / str(version)
    expected, cache = (
        json.loads((directory / "expected.json").read_text()),
        sarprep.open_cache(directory / "cache.zarr"),
    )
    assert cache.manifest.format_version == version
    assert {name: list(sample) for name, sample in read_cache_content(cache)[0].items()} == expected["samples"]
    if version > 1:  # format 1 derives its corners, and test_migrations.py compares those with shapely's
        assert cache.objects.corners.tolist() == expected["corners"]
    (prediction,) = sartrain.predict(directory / "run", cache[0].image, threshold=0)
    assert prediction.scores[:3] == pytest.approx(expected["scores"], abs=2e-3)
    assert prediction.boxes[0] == pytest.approx(expected["box"], abs=0.1)
