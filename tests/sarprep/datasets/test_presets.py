import itertools
import shutil

import numpy as np
import pytest

import sarprep
from sarprep.datasets.presets import PRESETS
from sarprep.datasets.records import ReadOptions
from tests.support import create_speckled_image, format_coco, format_voc, format_yolo, write_file, write_tiff

SSDD_NAMES = [f"{index:06d}" for index in range(1, 13)]


def get_splits(cache):
    return {sample.name: sample.split for sample in cache}


def build_preset(name, source, **options):
    return sarprep.build(name, source, features="none", eps=2, min_pts=3, **options)


@pytest.fixture
def official_ssdd(tmp_path):
    root = tmp_path / "Official-SSDD-OPEN"
    objects_by_file = {"train": {}, "test": {}, "test_inshore": {}}
    for seed, name in enumerate(SSDD_NAMES):
        image, objects = create_speckled_image(seed)
        part = "test" if name[-1] in "19" else "train"
        for suffix in ["", f"_{part}", *["_test_inshore"] * (name == "000009")]:
            objects_by_file.get(suffix[1:], {})[f"{name}.png"] = objects
            for variant in ("BBox_SSDD", "RBox_SSDD", "PSeg_SSDD"):
                x, y, r, b = objects[0][1]
                ring = f"<segm><point-1>{x},{y}</point-1><point-2>{r},{y}</point-2><point-3>{r},{b}</point-3></segm>"
                text = (
                    format_voc(objects, ring * (variant == "PSeg_SSDD"))
                    if variant != "RBox_SSDD"
                    else format_voc([("ship", (0, 0, 3, 3))])
                )
                write_file(root / variant / f"voc_style/Annotations{suffix}/{name}.xml", text)
                write_file(root / variant / f"voc_style/JPEGImages{suffix}/{name}.png", image)
        write_file(root / f"BBox_SSDD/voc_style/JPEGImages_BBox_GT/{name}.png", 255 - image)
        write_file(root / f"BBox_SSDD/coco_style/images/{part}/{name}.png", image)
    write_file(root / "overview.png", image)
    write_file(root / "metadata.json", "{}")
    for part, images in objects_by_file.items():
        write_file(root / f"BBox_SSDD/coco_style/annotations/{part}.json", format_coco(images))
    return root


def assert_ssdd_content(cache):
    assert get_splits(cache) == {n: {"1": "test", "9": "test", "8": "val"}.get(n[-1], "train") for n in SSDD_NAMES}
    image, objects = create_speckled_image(8)
    assert np.array_equal(cache["000009"].image, image) and cache["000009"].tag == "inshore"
    assert cache["000009"].boxes.tolist() == [list(objects[0][1])] and not cache.manifest.counts["problems"]


@pytest.mark.parametrize("level", ["..", ".", "BBox_SSDD", "BBox_SSDD/voc_style", "BBox_SSDD/coco_style", "RBox_SSDD"])
def test_ssdd_is_read_from_any_directory_level(official_ssdd, level):
    cache = build_preset("ssdd", official_ssdd / level)
    assert_ssdd_content(cache)
    assert cache.dbscan.outline_iou > 0


def test_ssdd_is_read_from_coco_directory_alone(official_ssdd, tmp_path):
    assert_ssdd_content(build_preset("ssdd", (official_ssdd / "BBox_SSDD/coco_style").rename(tmp_path / "coco_style")))


def test_ssdd_rejects_rotated_boxes_alone(official_ssdd, tmp_path):
    (tmp_path / "alone").mkdir()
    with pytest.raises(sarprep.UserError, match="rotated boxes"):
        build_preset("ssdd", (official_ssdd / "RBox_SSDD").rename(tmp_path / "alone/RBox_SSDD"))


@pytest.mark.parametrize("directory", ["JPEGImages", "images"])
def test_hrsid_joins_on_names_and_validates_on_whole_scenes(directory, tmp_path):
    root, objects_by_file = tmp_path / "data/hrsid/HRSID_JPG", {}
    for seed, (scene, tile) in enumerate(itertools.product(range(10), range(4))):
        name = f"P{scene:04d}_0_800_{600 * tile}_{600 * tile + 800}" if scene else f"P0137_{tile}"
        image, objects_by_file[f"{name}.jpg"] = create_speckled_image(seed)
        write_file(root / directory / f"{name}.png", image)
    items = list(objects_by_file.items())
    parts = {"annotations/test2017": items[3::4], "annotations/train2017": [i for i in items if i not in items[3::4]]}
    parts |= {"annotations/train_test2017": items[::-1], "inshore_offshore/inshore": items[3:8:4]}
    for name, part in parts.items():
        write_file(root / f"{name}.json", format_coco(dict(part)))
    cache = build_preset("hrsid", None)
    assert cache.url == "cache/hrsid.zarr" and cache.manifest.counts["tags"] == {"inshore": 2}
    assert cache.manifest.counts["splits"] == {"train": 27, "val": 3, "test": 10}
    assert len({sample.name[:5] for sample in cache if sample.split == "val"}) == 1
    assert cache.manifest.counts["leaks"] == {"test": 9}
    assert build_preset("hrsid", None, split="paper").manifest.counts["splits"] == {"train": 32, "val": 4, "test": 4}


@pytest.mark.parametrize(
    ("images", "labels", "lists"),
    [
        ("JPEGImages_sub", "Annotations_sub", "ImageSets/Main"),
        ("JPEGImages_sub/JPEGImages_sub_{}", "Annotations_sub", "ImageSets"),
        ("JPEGImages_sub_{0}/JPEGImages_sub_{0}", "Annotations_sub/Annotations_sub", "."),
    ],
)
def test_lsssdd_layouts(images, labels, lists, tmp_path):
    root = tmp_path / "LS-SSDD-v1.0-OPEN"
    for scene in range(1, 16):
        image, objects = create_speckled_image(scene)
        write_file(root / images.format("test" if scene > 10 else "train") / f"{scene:02d}_1_1.jpg", image)
        write_file(root / labels / f"{scene:02d}_1_1.xml", format_voc(objects * (scene % 2)))
        for scene_file in (
            f"JPEGImages/{scene:02d}.jpg",
            f"Annotations/{scene:02d}.xml",
            f"JPEGImages_VH/{scene:02d}_1_1.jpg",
        ):
            write_file(root / scene_file, b"never read")
    write_file(root / lists / "test_offshore.txt", "11_1_1\r\n12_1_1\r\n")
    counts = build_preset("lsssdd", root).manifest.counts
    assert counts["splits"] == {"train": 8, "val": 2, "test": 5} and counts["empty_images"] == 7
    assert counts["tags"] == {"offshore": 2} and not counts["problems"]


@pytest.mark.parametrize(
    ("images", "test_file"), [("JPEGImages", "test.json"), ("JPEGImages/{}", "Annotations/test.json")]
)
def test_sardet100k_layouts(images, test_file, tmp_path):
    expected = {}
    for index, (split, suffix) in enumerate((("train", "jpg"), ("val", "png"), ("test", "bmp"))):
        image, objects = create_speckled_image(index, 48 + 30 * index, 64)
        write_file(tmp_path / "set" / images.format(split) / f"{index}.{suffix}", image)
        file = test_file if split == "test" else f"Annotations/{split}.json"
        write_file(tmp_path / "set" / file, format_coco({f"{index}.{suffix}": objects}))
        expected[str(index)] = split
    cache = build_preset("sardet100k", tmp_path / "set")
    assert get_splits(cache) == expected and cache["2"].image.shape == (108, 64)


def format_rotated_voc(objects, side_tags):
    """Return VOC XML with an unrotated <robndbox> per object. `side_tags` names the x extent, then the y extent."""
    x_tag, y_tag = side_tags
    elements = (
        f"<object><name>ship</name><robndbox><cx>{(x0 + x1) / 2}</cx><cy>{(y0 + y1) / 2}</cy>"
        f"<{x_tag}>{x1 - x0}</{x_tag}><{y_tag}>{y1 - y0}</{y_tag}><angle>0</angle></robndbox></object>"
        for _, (x0, y0, x1, y1) in objects
    )
    return f"<annotation>{''.join(elements)}</annotation>"


def test_rsdd_keeps_official_lists_and_validates_on_whole_scenes(tmp_path):
    root = tmp_path / "data/rsdd/RSDD-SAR"
    names = [f"{scene}_{row}_7" for scene in range(10) for row in range(4)]
    for seed, name in enumerate(names):
        image, objects = create_speckled_image(seed)
        write_file(root / f"JPEGImages/{name}.jpg", image)
        write_file(root / f"Annotations/{name}.xml", format_rotated_voc(objects, "hw"))
    test_names = names[3::4]
    lists = {"train": sorted(set(names) - set(test_names)), "test": test_names}
    lists |= {"test_inshore": test_names[:2], "test_offshore": test_names[2:]}
    for list_name, members in lists.items():
        write_file(root / f"ImageSets/{list_name}.txt", "\n".join(members))

    cache = build_preset("rsdd", None)

    counts = cache.manifest.counts
    assert counts["splits"] == {"train": 27, "val": 3, "test": 10} and not counts["problems"]
    assert counts["tags"] == {"inshore": 2, "offshore": 8}
    assert [sample.name for sample in cache if sample.split == "test"] == test_names
    assert len({sample.name.partition("_")[0] for sample in cache if sample.split == "val"}) == 1
    assert cache[names[0]].boxes.tolist() == [list(create_speckled_image(0)[1][0][1])]
    assert "7,000 images and 10,263 boxes" in counts["notes"][0]


def test_rsdd_upright_box_is_tighter_than_the_rotated_box_hull(tmp_path):
    write_file(tmp_path / "set/1_1_1.png", np.full((48, 64), 9, np.uint8))
    text = format_rotated_voc([("ship", (12, 19, 52, 29))], "hw").replace("<angle>0", f"<angle>{np.pi / 4}")
    write_file(tmp_path / "set/1_1_1.xml", text)

    (annotation,) = PRESETS["rsdd"].read(str(tmp_path / "set"), ReadOptions()).entries[0].labels.objects

    half_side = (20**1.6 + 5**1.6) ** (1 / 1.6) / 2**0.5
    assert annotation.box == pytest.approx(np.add((32, 24, 32, 24), np.repeat([-half_side, half_side], 2)), abs=0.01)
    assert max(annotation.outline[0][::2]) == pytest.approx(32 + 25 / 2**0.5)


@pytest.fixture
def official_dssdd(tmp_path):
    """Twelve chips. Each has a ship in VV alone and a ship in VH alone; only the first has a rotated box."""
    root = tmp_path / "data/dssdd"
    for index in range(12):
        rng, stem = np.random.default_rng(index), f"{'test' if index < 2 else 'train'}/{index:06d}"
        vh, vv = rng.gamma(4, 0.001 / 4, (48, 64)), rng.gamma(4, 0.01 / 4, (48, 64))
        vv[8:16, 8:24], vh[24:32, 32:48] = 10, 10
        bands = np.float32([vh, *rng.normal(0, 0.001, (2, 48, 64)), vv])
        objects = [("ship", (7, 7, 25, 17)), ("ship", (31, 23, 49, 33))]
        write_tiff(root / f"originalTIF/{stem}.tif", bands)
        write_file(root / f"PNGImages/{stem}.png", create_speckled_image(index)[0])
        write_file(root / f"annotations/HorizontalBox/{stem}.xml", format_voc(objects))
        write_file(root / f"annotations/RotatableBox/{stem}.xml", format_rotated_voc([("ship", (8, 8, 24, 16))], "wh"))
    return root


def test_dssdd_joins_upright_and_rotated_labels(official_dssdd):
    cache = build_preset("dssdd", None)

    counts, sample = cache.manifest.counts, cache["000000"]
    assert counts["splits"] == {"train": 9, "val": 1, "test": 2} and not counts["problems"]
    assert cache.band_names == ("VV", "VH")
    assert sample.split == "test" and sample.boxes.tolist() == [[7, 7, 25, 17], [31, 23, 49, 33]]
    assert sorted(sample.oriented_boxes[0].round(3).tolist()) == [[8, 8], [8, 16], [24, 8], [24, 16]]
    assert np.isnan(sample.oriented_boxes[1]).all()


@pytest.mark.parametrize(
    ("band", "expected_visibility"), [(None, [True, True]), ("VV", [True, False]), ("VH", [False, True])]
)
def test_dssdd_reads_tiff_bands_as_vh_and_vv_power(official_dssdd, band, expected_visibility):
    image = build_preset("dssdd", None, band=band)["000000"].image

    assert [image[12, 16] > 200, image[28, 40] > 200] == expected_visibility
    assert 25 < np.median(image) < 40


def test_dssdd_falls_back_to_png_images(official_dssdd):
    shutil.rmtree(official_dssdd / "originalTIF")

    assert np.array_equal(build_preset("dssdd", None)["000003"].image, create_speckled_image(3)[0])


def test_dssdd_falls_back_to_hulls_of_rotated_boxes(official_dssdd):
    shutil.rmtree(official_dssdd / "annotations/HorizontalBox")

    assert build_preset("dssdd", None)["000003"].boxes.tolist() == [[8, 8, 24, 16]]


def test_missing_preset_error_names_url_and_directory():
    with pytest.raises(sarprep.UserError, match=r"data/hrsid.*https://"):
        sarprep.build("hrsid")


def test_ssdd_is_read_from_roboflow_yolo_export(tmp_path):
    for seed, name in enumerate(SSDD_NAMES):
        image, objects = create_speckled_image(seed)
        directory, exported = tmp_path / "set" / ("train", "valid")[seed % 2], f"{name}_jpg.rf.{seed}ab0"
        write_file(directory / f"images/{exported}.png", image)
        write_file(directory / f"labels/{exported}.txt", format_yolo([("harbor", box) for _, box in objects]))
    cache = build_preset("ssdd", tmp_path / "set")
    assert [name[:6] for name, split in get_splits(cache).items() if split == "test"] == ["000001", "000009", "000011"]
    assert cache.classes == ["ship"]
    (note,) = cache.manifest.counts["notes"]
    assert "12 images and 18 boxes" in note and "1,160 images and 2,587 boxes" in note


@pytest.mark.parametrize(
    ("name", "pattern", "split"),
    [("lsssdd", "01_1_{}", None), ("hrsid", "P{:04d}_1", None), ("hrsid", "P{:04d}_1", "paper")],
)
def test_seeded_splits_keep_identical_files_together(name, pattern, split, tmp_path):
    for index in range(48):
        image, objects = create_speckled_image(index // 2)
        write_file(tmp_path / f"set/{pattern.format(index)}.png", image)
        write_file(tmp_path / f"set/{pattern.format(index)}.xml", format_voc(objects))
    counts = build_preset(name, tmp_path / "set", split=split).manifest.counts
    assert counts["splits"]["val"] >= 4 and not counts["leaks"]


def test_real_ssdd_matches_official_counts_and_test_list(ssdd_cache, real_data):
    counts = ssdd_cache.manifest.counts
    assert (counts["images"], counts["boxes"], counts["notes"], counts["problems"]) == (1160, 2587, [], {})
    listed = (real_data / "ssdd/BBox_SSDD/voc_style/ImageSets/Main/test.txt").read_text().split()
    assert [name for name, split in get_splits(ssdd_cache).items() if split == "test"] == sorted(listed) and len(
        listed
    ) == 232
