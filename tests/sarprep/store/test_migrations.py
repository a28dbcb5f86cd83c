"""tests/formats/2/georeferenced.zarr was built from tests/formats/source by the release that wrote format 2."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import shapely
import xarray as xr

import sarprep
from sarprep.priors.contrast import compute_contrast_prior
from sarprep.store.manifest import encode_manifest
from sarprep.store.tables import SCHEMAS
from tests.sarprep.support import (
    FORMATS_DIRECTORY,
    copy_format_cache,
    get_shard_mtimes,
    invoke_cli,
    list_rewritten_layers,
)
from tests.support import hash_files, read_cache_content

SOURCE_DIRECTORY = FORMATS_DIRECTORY / "source"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_has_the_current_tables_and_is_unchanged_by_reading(version):
    cache = sarprep.open_cache(copy_format_cache(version))
    digests = hash_files(cache.url)
    for name, schema in SCHEMAS.items():
        assert cache.read_table(name).column_names == list(schema)
    boxes = cache.read_table("boxes").to_pylist()
    expected = [(sample.name, cache.classes[label]) for sample in cache for label in sample.labels]
    assert [(box["image_name"], box["class_name"]) for box in boxes] == expected
    assert cache.overlapping_pairs.shape == (0, 2) and cache[0].negative_boxes.shape == (0, 4)
    assert f"(format {version})" in invoke_cli("info", cache.url) and sarprep.verify(cache, sample=1)["ok"]
    assert hash_files(cache.url) == digests


def test_format_1_oriented_boxes_are_the_minimum_rectangles_of_the_outlines():
    objects = sarprep.open_cache(FORMATS_DIRECTORY / "1/cache.zarr").objects
    assert len(objects.corners) == 7
    for row, corners in enumerate(objects.corners):
        expected = shapely.oriented_envelope(shapely.multipoints(objects.get_outline(row)[0].reshape(-1, 2)))
        assert shapely.hausdorff_distance(shapely.Polygon(corners), expected) < 1


def test_format_1_contrast_prior_equals_what_a_build_stores(build_cache):
    old = sarprep.open_cache(copy_format_cache(1))
    assert "contrast" not in old.manifest.layers and "computed when" in invoke_cli("info", old.url)
    sarprep.export(old, "coco", "export")
    new = build_cache("export")
    assert old.contrast_fit == new.contrast_fit and old[0].contrast_prior.any()
    for sample in old:
        assert np.array_equal(sample.contrast_prior, new[sample.name].contrast_prior)
        assert np.array_equal(sample.contrast_prior, compute_contrast_prior(sample.image, old.contrast_rule))


@pytest.mark.parametrize("version", [1, 2])
def test_tuning_keeps_an_older_format_readable(version):
    old = sarprep.open_cache(copy_format_cache(version))
    tuned = sarprep.tune_dbscan(old, [2], [3])
    assert (tuned.manifest.format_version, tuned.dbscan.min_pts, tuned.contrast_fit) == (version, 3, old.contrast_fit)
    assert np.array_equal(tuned.objects.corners, old.objects.corners) and sarprep.verify(tuned, sample=1)["ok"]


def test_build_upgrades_format_2_and_reuses_its_shards():
    old = sarprep.open_cache(copy_format_cache(2, "georeferenced.zarr"))
    expected, mtimes = read_cache_content(old), get_shard_mtimes(old)
    assert old[0].crs is None
    new = sarprep.build(source=SOURCE_DIRECTORY, cache=old.url)
    assert new.manifest.format_version == 3 and new.pixel_size_m == 10 and new[0].transform[0] == 10
    assert list_rewritten_layers(mtimes, new) == [] and read_cache_content(new) == read_cache_content(old) == expected
    with warnings.catch_warnings(action="error"):
        assert len(xr.open_zarr(Path(new.url, "image"), consolidated=False)) == len(new.manifest.packs)
    assert sarprep.verify(new, sample=0)["ok"]


def test_format_2_pixel_size_is_read_from_the_source_if_that_exists(tmp_path):
    cache = sarprep.open_cache(copy_format_cache(2, "georeferenced.zarr"))
    source = cache.manifest.source.model_copy(update={"folder": str(tmp_path / "source")})
    cache.location.write_file("zarr.json", [encode_manifest(cache.manifest.model_copy(update={"source": source}))])
    assert sarprep.open_cache(cache.url).pixel_size_m is None
    shutil.copytree(SOURCE_DIRECTORY, source.folder)
    assert sarprep.open_cache(cache.url).pixel_size_m == 10
