"""The pixels that a cache stores are those that a raster reads."""

from pathlib import Path

import numpy as np
import rasterio.shutil

from sarprep.products.opening import open_raster
from tests.sarprep.raster.support import AMPLITUDE, get_full_window
from tests.support import create_speckled_image, format_voc, write_file, write_tiff


def test_one_recorded_rule_serves_a_whole_dataset(build_cache):
    for seed in range(10):
        write_tiff(Path(f"set/{seed}.tif"), (AMPLITUDE * (1 + seed / 4)).astype("f4"))
        write_file(Path(f"set/{seed}.xml"), format_voc(create_speckled_image(1)[1]))
    cache = build_cache(Path("set"), units="amplitude")
    assert np.all(np.diff([sample.image.mean() for sample in cache]) > 0)
    with open_raster("set/4.tif", cache.manifest.grey) as raster:
        assert np.array_equal(raster.read_grey(get_full_window(raster)), cache["4"].image)


def test_scenes_are_split_into_tiles_that_stay_in_one_split(build_cache):
    scenes = {f"scene{seed}": create_speckled_image(seed, 150, 300)[0] for seed in range(4)}
    for name, image in scenes.items():
        write_tiff(Path(f"set/{name}.tif"), image)
        write_file(Path(f"set/{name}.xml"), format_voc([("ship", (110, 20, 140, 30))]))
    cache = build_cache(Path("set"), tile_size=128)
    assert len({(sample.name[:6], sample.split) for sample in cache}) == 4 and not cache.manifest.counts["leaks"]
    scenes_with_whole_box = set()
    for sample in cache:
        name, y0, y1, x0, x1 = (int(part) if part.isdigit() else part for part in sample.name.split("_"))
        assert np.array_equal(sample.image, scenes[name][y0:y1, x0:x1])
        expected_box = np.clip([110 - x0, 20 - y0, 140 - x0, 30 - y0], 0, 128).tolist()
        assert all(box == expected_box for box in sample.boxes.tolist())
        scenes_with_whole_box |= {name for box in sample.boxes if (box[2:] - box[:2]).tolist() == [30, 10]}
    assert scenes_with_whole_box == set(scenes) and cache.manifest.counts["ignored_boxes"] > 0


def test_cache_follows_the_header_and_the_sources_of_an_image(source, build_cache):
    images = {seed: create_speckled_image(seed)[0] for seed in (1, 2, 22)}
    for seed, suffix, driver in ((1, "dat", "ENVI"), (2, "vrt", "VRT")):
        (source / f"images/im{seed}.png").unlink()
        tiff_path = write_tiff(Path(f"{seed}.tif").absolute(), images[seed])
        rasterio.shutil.copy(tiff_path, source / f"images/im{seed}.{suffix}", driver=driver)
    assert np.array_equal(build_cache(source)["im1"].image, images[1])
    write_tiff(Path("2.tif"), images[22])
    assert np.array_equal(build_cache(source)["im2"].image, images[22])


def test_very_thin_images_are_cached(source, build_cache):
    for seed, shape in enumerate([(8, 5000), (5000, 8), (8, 8)]):
        write_file(source / f"images/im{seed}.png", np.resize(create_speckled_image(seed)[0], shape))
    assert {sample.image.shape for sample in build_cache(source)} == {(8, 800), (800, 8), (8, 8), (48, 64)}
