import gc
import json
import subprocess
import sys
import warnings
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import rasterio
import xarray as xr
import zarr

import sarprep
from sarprep import UserError
from sarprep.store.adjacency import compute_adjacency_matrix
from tests.support import create_speckled_image, format_voc, read_cache_content, write_file, write_tiff

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 6_000_000)
START_TIME = datetime(2022, 6, 12, 17, 33, 29, tzinfo=UTC)


def write_dual_polarisation_dataset(root, count=6, size=(48, 64)):
    """Write GeoTIFFs whose first band is VH, 10 dB below VV."""
    for seed in range(count):
        image, objects = create_speckled_image(seed, *size)
        stem, power = f"S1A_IW_GRDH_1SDV_20220612T173329_{seed}", (np.float32(image) + 1) ** 2 / 1e5
        path = write_tiff(root / f"{stem}.tif", np.stack([power / 10, power]), crs="EPSG:32631", transform=TRANSFORM)
        with rasterio.open(path, "r+") as dataset:
            dataset.descriptions = "VH", "VV"
        write_file(root / f"{stem}.xml", format_voc(objects))
    return root


def test_sample_arrays_have_the_documented_types(source, build_cache):
    cache = build_cache(source, features="wst")
    sample = cache[-1]
    assert sample.name == cache.names[-1] == "im9" and cache.adjacency.shape == (3, 3)
    expected_types = [
        (sample.image, "uint8", (48, 64)),
        (sample.bands, "uint8", (1, 48, 64)),
        (sample.prior, "bool", (48, 64)),
        (sample.boxes, "float32", (2, 4)),
        (sample.oriented_boxes, "float32", (2, 4, 2)),
        (sample.negative_boxes, "float32", (0, 4)),
        (sample.feature("wst"), "float32", (81, 12, 16)),
    ]
    for array, dtype, shape in expected_types:
        assert (array.dtype, array.shape, array.flags.writeable) == (dtype, shape, True)
    assert np.isnan(sample.oriented_boxes).all() and cache.band_names == ()
    assert {sample.crs, sample.transform, sample.pixel_size_m, sample.time, cache.pixel_size_m} == {None}
    with pytest.raises(UserError, match="no feature 'hog'"):
        sample.feature("hog")
    with pytest.raises(UserError, match="one grey band, and no VH"):
        cache.read_bands(0, ["VH"])


def test_bands_are_stored_by_name_on_one_radiometric_scale(tmp_path, build_cache):
    source = write_dual_polarisation_dataset(tmp_path / "set")
    cache = build_cache(source, units="power")
    assert cache.band_names == ("VV", "VH") and cache.features == [] and sarprep.verify(cache, sample=0)["ok"]
    with rasterio.open(source / cache.get_column("file")[0]) as dataset:
        power = dataset.read([2, 1])
    knee_power = cache.manifest.grey.knee * 10 ** (cache.manifest.grey.reference_db / 10)
    np.testing.assert_allclose(cache[0].bands, 255 * np.sqrt(power / (power + knee_power)), atol=1)
    assert np.array_equal(cache.read_bands(0, ["VH"])[0], cache[0].bands[1])

    expected = read_cache_content(cache)
    next(Path(cache.url).glob("bands-*/*/c.*")).unlink()
    assert read_cache_content(build_cache(source)) == expected
    assert build_cache(source, band="VH").band_names == ()


def test_each_tile_has_its_georeference_without_the_source(tmp_path, build_cache):
    source = write_dual_polarisation_dataset(tmp_path / "set", size=(100, 120))
    url = build_cache(source, units="power", tile_size=64).url
    source.rename(tmp_path / "moved")
    cache = sarprep.open_cache(url)
    sample, top, left = cache[-1], cache.get_column("top")[-1], cache.get_column("left")[-1]
    assert (top, left) == (36, 56) and rasterio.CRS.from_user_input(sample.crs).to_epsg() == 32631
    assert sample.transform == [10, 0, 500_560, 0, -10, 5_999_640] and sample.time == START_TIME
    assert sample.pixel_size_m == pytest.approx((10, 10), abs=0.01) and cache.pixel_size_m == 10


@pytest.fixture(scope="module")
def mixed_cache(tmp_path_factory):
    """A cache with every layer, and packs of two sizes."""
    directory = tmp_path_factory.mktemp("mixed")
    write_dual_polarisation_dataset(directory / "set", size=(45, 59))
    write_dual_polarisation_dataset(directory / "set", count=3, size=(70, 90))
    write_dual_polarisation_dataset(directory / "set", count=1, size=(69, 88))
    return sarprep.build(source=directory / "set", cache=directory / "set.zarr", features="all,gre-wst", units="power")


def test_zarr_and_xarray_read_every_layer_without_warnings(mixed_cache):
    with warnings.catch_warnings(action="error"):
        root = zarr.open_group(mixed_cache.url, mode="r")
        layers, tree = root.attrs["sarprep"]["layers"], xr.open_datatree(mixed_cache.url, engine="zarr")
        assert (
            len(root.members(max_depth=None)) == len(layers) * (1 + len(mixed_cache.manifest.packs)) > 2 * len(layers)
        )
        assert len(layers) == 10 and set(tree.children) == {layer["group"] for layer in layers.values()}
        for name, layer in layers.items():
            dataset = xr.open_zarr(mixed_cache.url, group=layer["group"], chunks=None)
            for index, row in enumerate(mixed_cache.read_table("images").to_pylist()):
                selection = np.s_[
                    row["slot"], ..., : row["height"] // layer["stride"], : row["width"] // layer["stride"]
                ]
                # The array's own metadata, and not the consolidated copy.
                array = zarr.open_array(f"{mixed_cache.url}/{layer['group']}/{row['pack']}", mode="r")
                assert array.shards and array.metadata.dimension_names == dataset[row["pack"]].dims
                assert np.array_equal(array[selection], mixed_cache.read_layer(name, index))
            assert np.array_equal(dataset[row["pack"]][selection], mixed_cache.read_layer(name, index))


def test_pandas_reads_the_tables_with_image_and_class_names(mixed_cache):
    files = json.loads(Path(mixed_cache.url, "zarr.json").read_text())["attributes"]["sarprep"]["tables"]
    tables = {name: pd.read_parquet(Path(mixed_cache.url, file)) for name, file in files.items()}
    expected = [[sample.name, mixed_cache.classes[label]] for sample in mixed_cache for label in sample.labels]
    assert tables["boxes"][["image_name", "class_name"]].to_numpy().tolist() == expected
    assert (tables["images"]["time"] == START_TIME).all()


def test_reading_does_not_import_pandas(mixed_cache):
    script = (
        "import sys, sarprep; cache = sarprep.open_cache(sys.argv[1]); cache[0].oriented_boxes;"
        "cache[0].negative_boxes;"
        "cache.sizes, cache.overlapping_pairs, cache.pixel_size_m, cache.objects.get_outline(0);"
        "print('pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, mixed_cache.url], text=True) == "False\n"


def test_open_cache_holds_one_file_descriptor_until_it_is_deleted(mixed_cache):
    gc.collect()
    initial_count = psutil.Process().num_fds()
    read_cache_content(cache := sarprep.open_cache(mixed_cache.url))
    assert psutil.Process().num_fds() == initial_count + 1
    del cache
    assert psutil.Process().num_fds() == initial_count


def test_adjacency_matches_a_worked_example():
    # Images {a, a, b}, {a, b} and {b}: R = [[1, 2], [2, 0]], doubled, with row sums 6 and 4; c never occurs.
    adjacency = compute_adjacency_matrix(np.array([0, 0, 0, 5, 5, 9]), np.array([0, 0, 1, 0, 1, 1]), 3)
    expected = np.zeros((4, 4))
    expected[1:3, 1:3] = [[2 / 6, 4 / 24**0.5], [4 / 24**0.5, 0]]
    assert adjacency == pytest.approx(expected)
