import io
import itertools
import shutil

import numpy as np
import pytest
from PIL import Image

import sarprep
from sarprep import UserError
from sarprep.datasets.presets import Preset
from sarprep.datasets.records import ImageEntry, ImageLabels, ReadOptions
from sarprep.datasets.splits import SplitContext, complete_splits
from sarprep.features.keypoints import find_keypoints, find_overlaps
from sarprep.store.leaks import find_leaks
from tests.support import ROOT, create_speckled_image, format_voc, make_dataset, write_file, write_tiff


def get_splits(cache):
    return {sample.name: sample.split for sample in cache}


def read_declared_test_names(root):
    dataset = Preset().read(str(root), ReadOptions())
    test_names = sorted(entry.name for entry in dataset.entries if entry.declared_split == "test")
    return test_names, [problem.kind for problem in dataset.problems]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("{}.txt", "C:/My Data/im{}.png 10,20,40,36,0"),
        ("2007_{}.txt", '"D:\\a b\\IM{}.PNG"'),
        ("ImageSets/Main/ship_{}.txt", "im{} -1"),
        ("{}list.lst", "im{}.xml"),
        ("{}.csv", "im{}.png,sea"),
    ],
)
def test_split_list_variants_are_read(name, line, source):
    for split, indices in (("train", range(8)), ("test", (8, 9, 77))):
        write_file(source / name.format(split), "\n".join(map(line.format, indices)))
    assert read_declared_test_names(source) == (["im8", "im9"], ["list line without image"])


def test_split_list_without_matches_is_rejected(source):
    write_file(source / "test.txt", "8\n9\n")
    with pytest.raises(UserError, match=r"test\.txt.*'8'.*im0\.png"):
        read_declared_test_names(source)


@pytest.mark.parametrize(
    "prefixes", [("trainset/", "testset/"), ("shipsTrain/", "TestImages/"), ("训练集/", "测试集/"), ("train_", "test_")]
)
def test_splits_are_inferred_from_path_names(prefixes, tmp_path):
    for seed in range(4):
        write_file(tmp_path / f"{prefixes[seed == 3]}{seed}.png", create_speckled_image(seed)[0])
        write_file(tmp_path / f"{prefixes[seed == 3]}{seed}.xml", format_voc([]))
    assert read_declared_test_names(tmp_path) == ([f"{prefixes[1]}3".split("/")[-1]], [])


def test_splits_are_stable_when_images_are_added_or_renamed(build_cache, tmp_path):
    root, before = tmp_path / "set", {}
    for count in (10, 13, 25, 60):
        after = get_splits(build_cache(make_dataset(root, count=count), eps=2, min_pts=3))
        assert before.items() < after.items() and list(after.values()).count("test") == pytest.approx(
            count / 10, abs=0.5
        )
        before = after
    test_name = next(name for name, split in before.items() if split == "test")
    for directory, suffix in (("images", "png"), ("labels", "xml")):
        shutil.copy(root / f"{directory}/{test_name}.{suffix}", root / f"{directory}/copy.{suffix}")
        for name in before:
            (root / f"{directory}/{name}.{suffix}").rename(root / f"{directory}/new{name}.{suffix}")
    assert get_splits(build_cache(root)) == {f"new{name}": split for name, split in before.items()} | {"copy": "test"}
    assert get_splits(build_cache(root, seed=1)) == get_splits(build_cache(root, "fresh", seed=1))


@pytest.mark.parametrize(
    "scheme",
    [
        "{s}_{y}_{b}_{x}_{r}",
        "{s}_{x}_{y}_{r}_{b}",
        "{s}__1__{x}___{y}",
        "{s}__96__{x}___{y}",
        "{s}_x{x}_y{y}",
        "{s}-row{y}-col{x}",
        "{s}_tile_{x}_{y}",
        "{s}_{y}_{x}",
        "{s}_{x}_{y}_{r}_{b}_png.rf.{x}a{y}",
        "{s}_rot{x}_aug{y}",
    ],
)
def test_tiles_of_one_scene_share_split(scheme):
    scenes = {
        scheme.format(s=f"bay_{scene}", x=x, y=y, r=x + 96, b=y + 96): scene
        for scene, x, y in itertools.product(range(10), (0, 48, 96), (0, 48, 96))
    }
    entries = [ImageEntry(name, ImageLabels(name, (), []), name) for name in scenes]
    complete_splits(entries, SplitContext(0, {name: name for name in scenes}))
    scene_splits = {(scenes[entry.name], entry.split) for entry in entries}
    assert sorted(split for _, split in scene_splits) == ["test", *["train"] * 8, "val"]


def test_format_1_cache_keeps_splits_on_update(tmp_path):
    old = sarprep.open_cache(shutil.copytree(ROOT / "tests/formats/1/cache.zarr", tmp_path / "old.zarr"))
    new = sarprep.build(cache=old.url, features="none", prune=True)
    assert get_splits(old).items() < get_splits(new).items() and new.manifest.counts["splits"]["test"] == 24


def test_leaks_are_found_from_tile_names():
    names = ["a_0_0_96_96", "a_48_96_144_192", "a_96_144_192_240", "a_192_0_288_96", "b_48_96_144_192"]
    assert find_leaks(names, ["train", "train", "test", "test", "test"], names) == {2: ("overlap", 1)}


def recompress_as_jpeg(image):
    Image.fromarray(image).save(data := io.BytesIO(), "JPEG", quality=90)
    return np.asarray(Image.open(data))


def test_overlaps_are_found_from_pixels():
    scene = np.random.default_rng(0).rayleigh(30, (500, 900)).clip(0, 255).astype(np.uint8)
    corners = [(0, 0), (13, 101), (110, 37), (0, 400), (0, 400), (290, 0), (300, 690)]
    images = [
        recompress_as_jpeg(scene[y : y + 200, x : x + 200]) if n % 2 else scene[y : y + 200, x : x + 200]
        for n, (y, x) in enumerate(corners)
    ]
    images += (
        [np.zeros((64, 64), np.uint8)] * 2 + [scene[:8, :300]] + [create_speckled_image(seed)[0] for seed in range(50)]
    )
    assert find_overlaps(list(map(find_keypoints, images))).tolist() == [[0, 1], [0, 2], [1, 2], [3, 4]]


@pytest.mark.parametrize("depth", [8, 16])
def test_overlapping_crops_share_split(depth, build_cache, tmp_path):
    for scene, crop in itertools.product(range(10), range(3)):
        pixels, name = create_speckled_image(scene, 128, 256)[0][:, 40 * crop : 40 * crop + 128], f"set/{crop}{scene}"
        if depth == 8:
            write_file(tmp_path / f"{name}.png", pixels)
        else:
            write_tiff(tmp_path / f"{name}.tif", (pixels + np.uint16(1)) * (1 + scene))
        write_file(tmp_path / f"{name}.xml", format_voc([("ship", (8, 8, 24, 16))]))
    cache = build_cache(tmp_path / "set")
    assert len({(sample.name[1], sample.split) for sample in cache}) == 10 and not cache.manifest.counts["leaks"]
    assert cache.manifest.counts["splits"] == {"train": 24, "val": 3, "test": 3}
    assert build_cache(tmp_path / "set").manifest == cache.manifest

    write_file(tmp_path / "set/test.txt", "17")
    assert build_cache(tmp_path / "set").manifest.counts["leaks"] == {"test": 1}


def test_single_scene_is_split_and_leaks_are_counted(build_cache, tmp_path):
    for x in range(0, 640, 32):
        write_file(tmp_path / f"set/bay_{x}_0_{x + 64}_48.png", create_speckled_image(x)[0])
        write_file(tmp_path / f"set/bay_{x}_0_{x + 64}_48.xml", format_voc(create_speckled_image(x)[1]))
    counts = build_cache(tmp_path / "set").manifest.counts
    assert counts["splits"] == {"train": 16, "val": 2, "test": 2} and counts["leaks"]
