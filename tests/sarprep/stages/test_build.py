import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyproj
import pytest

import sarprep
from sarprep import UserError
from sarprep.geometry.windows import Window
from sarprep.stages.images import PlannedImage
from sarprep.stages.ingest import plan_packs
from tests.sarprep.support import get_shard_mtimes, invoke_cli, list_rewritten_layers, replace_images
from tests.support import create_speckled_image, format_voc, read_cache_content, run_command, write_file


def get_splits(cache):
    return {sample.name: sample.split for sample in cache}


def test_rebuild_writes_only_the_changed_shards(source, build_cache):
    mtimes = get_shard_mtimes(cache := build_cache(source, features="gre", eps=2, min_pts=3))
    write_file(source / "images/im1.png", (source / "images/im1.png").read_bytes())
    assert list_rewritten_layers(mtimes, build_cache(source, features="gre", eps=2, min_pts=3)) == []
    cache = build_cache(source, features="hog", eps=2, min_pts=3)
    assert list_rewritten_layers(mtimes, cache) == ["hog"]
    mtimes = get_shard_mtimes(cache)
    cache = build_cache(source, eps=3, min_pts=3)
    assert list_rewritten_layers(mtimes, cache) == ["prior"] and cache.features == ["gre", "hog"]
    assert len(get_shard_mtimes(build_cache(source))) == 5  # the previous prior has no reader now

    mtimes, edited_name = get_shard_mtimes(cache), next(sample.name for sample in cache if sample.split == "test")
    write_file(source / f"images/{edited_name}.png", create_speckled_image(77)[0])
    cache = build_cache(source, eps=3, min_pts=3)
    assert mtimes.items() < get_shard_mtimes(cache).items()
    assert cache.get_shard("image", cache[edited_name].index).pack.count == 1
    fresh = build_cache(source, "fresh", features="gre,hog", eps=3, min_pts=3)
    assert read_cache_content(cache) == read_cache_content(fresh)
    assert build_cache(source, features="hog", prune=True).features == ["hog"]


def test_rebuild_reads_a_world_file_that_was_added_later(source, build_cache):
    assert build_cache(source)["im1"].transform is None
    write_file(source / "images/im1.pgw", "10\n0\n0\n-10\n480005\n5899995\n")
    write_file(source / "images/im1.prj", pyproj.CRS(32631).to_wkt("WKT1_ESRI"))
    assert build_cache(source)["im1"].transform == [10, 0, 480_000, 0, -10, 5_900_000]


def test_only_training_labels_affect_the_fit(source, build_cache):
    first = build_cache(source)
    names = {sample.split: sample.name for sample in first}
    for split in ("val", "test"):
        write_file(
            source / f"labels/{names[split]}.xml", format_voc([("ship", (0, 0, 5, 5)), ("harbor", (0, 0, 6, 6))])
        )
        write_file(source / f"images/{names[split]}.png", create_speckled_image(len(split) + 50)[0])
    fresh = build_cache(source, "fresh")
    assert (fresh.manifest.fit, fresh.manifest.adjacency) == (first.manifest.fit, first.manifest.adjacency)
    write_file(source / f"labels/{names['train']}.xml", format_voc([("ship", (0, 0, 5, 5))]))
    updated = build_cache(source)
    assert read_cache_content(updated) == read_cache_content(build_cache(source, "other"))
    assert updated.brightness != first.brightness


def test_mostly_unused_pack_is_removed(source, build_cache):
    build_cache(source)
    cache = build_cache(replace_images(source, count=6))
    assert [pack.count for pack in cache.manifest.packs.values()] == [10] and len(get_shard_mtimes(cache)) == 3


def test_116000_images_of_mixed_sizes_need_under_10000_files():
    sizes = np.random.default_rng(0).choice([256, 256, 256, 512, 800, 1000, 1200, 1500, 333, 417], (116_000, 2))
    images = [PlannedImage("", None, Window(0, 0, *size), [], False, str(n)) for n, size in enumerate(sizes.tolist())]
    packs = plan_packs(images, [])
    assert sum(pack.count for pack, _ in packs) == 116_000 and len(packs) * 7 * 2 < 10_000


def test_stored_options_apply_until_overridden(source):
    write_file(source / "images/unlabelled.png", create_speckled_image(50)[0])
    options = {"seed": 5, "eps": 2, "min_pts": 3, "tile_size": 64, "keep_unlabelled": True, "cut_at_max": True}
    first = sarprep.build(source=source, features="haar", **options)
    unseeded = sarprep.build(source=source, cache="unseeded.zarr", features="none", keep_unlabelled=True)
    assert get_splits(first) != get_splits(unseeded)
    invoke_cli("build", "--source", source)
    assert sarprep.open_cache(first.url).manifest == first.manifest

    overrides = "--no-keep-unlabelled", "--no-cut-at-max", "--reset=eps,tile-size", "--prune"
    invoke_cli("build", "--source", source, *overrides)
    updated = sarprep.open_cache(first.url)
    assert (updated.manifest.fit.tuned, updated.manifest.source.seed, updated.features) == (True, 5, ["haar"])
    assert get_splits(updated) | {"unlabelled": first["unlabelled"].split} == get_splits(first)
    assert sarprep.build(cache=first.url, reset="all").manifest.source.seed == 0
    with pytest.raises(UserError, match="Unknown option to reset 'sead'"):
        sarprep.build(cache=first.url, reset="sead")
    with pytest.raises(UserError, match=r"verdicts\.csv requires --source to be a GeoPackage"):
        sarprep.build(cache=first.url, verdicts="verdicts.csv")


def test_preset_and_source_path_are_stored(source):
    first = sarprep.build("ssdd", source, features="none")
    assert sarprep.build("ssdd").manifest == sarprep.build(source=source, cache=first.url).manifest == first.manifest


def test_oriented_boxes_are_paired_with_boxes_and_translated_into_tiles(build_cache):
    ships = np.array([[[20, 50], [50, 20], [56, 26], [26, 56]], [[220, 20], [250, 50], [244, 56], [214, 26]]])
    dota_text = "".join(f"{' '.join(map(str, corners.ravel()))} ship 0\n" for corners in ships[::-1])
    for seed in range(6):
        write_file(Path(f"set/images/{seed}.png"), create_speckled_image(seed, 80, 300)[0])
        write_file(Path(f"set/voc/{seed}.xml"), format_voc([("ship", (22, 22, 54, 54)), ("ship", (216, 22, 248, 54))]))
        write_file(Path(f"set/dota/{seed}.txt"), dota_text)
    sample = build_cache("set")[0]
    assert sample.boxes[0].tolist() == [22, 22, 54, 54]
    np.testing.assert_allclose(sample.oriented_boxes, ships, atol=1e-3)
    tiled = build_cache("set", "tiled", tile_size=160)
    offset = np.array([tiled.get_column("left")[-1], 0])
    np.testing.assert_allclose(tiled[-1].oriented_boxes + offset, ships[1:], atol=1e-3)


def test_ssdd_has_its_official_counts_and_rotated_boxes(ssdd_cache):
    counts = ssdd_cache.manifest.counts
    assert (counts["images"], counts["boxes"], list(counts["splits"].values())) == (1160, 2587, [812, 116, 232])
    assert counts["tags"] == {"inshore": 46, "offshore": 186} and not np.isnan(ssdd_cache.objects.corners).any()
    (corners,) = ssdd_cache["000011"].oriented_boxes
    np.testing.assert_allclose(corners, [[171, 68], [219, 169], [193, 182], [144, 81]], atol=0.6)


def test_file_names_that_are_not_utf8(source):
    name = os.fsdecode(b"caf\xe9")
    source = source.rename(source.with_name(name))
    shutil.copy(source / "labels/im1.xml", source / f"labels/{name}.xml")
    cache = sarprep.build(source=source, features="none")
    assert "label without image: 1" in run_command("sarprep", "info", cache.url)
    assert Path(sarprep.write_report(cache)["report"]).is_file()


def test_cli_imports_no_numpy_and_priors_import_no_torch(source):
    script = (
        "import sys, sarprep.cli, sartrain.cli; assert 'numpy' not in sys.modules;"
        f"sarprep.build(source={str(source)!r}, features='none'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
