import shutil

import pytest

import sarprep
from sarprep import UserError
from tests.sarprep.support import get_cli_error, replace_images
from tests.support import create_speckled_image, format_voc, hash_files, make_dataset, write_file


def test_other_dataset_requires_overwrite(source, build_cache, tmp_path):
    build_cache(source)
    assert len(build_cache(shutil.move(source, tmp_path / "moved"))) == 10
    other = make_dataset(tmp_path / "other", count=3)
    with pytest.raises(UserError, match="another dataset"):
        build_cache(other)
    assert len(build_cache(other, overwrite=True)) == 3


def test_other_images_with_the_same_names_are_another_dataset(tmp_path):
    ships, planes = make_dataset(tmp_path / "ships/VOC2007"), replace_images(make_dataset(tmp_path / "planes/VOC2007"))
    expected = hash_files(sarprep.build(source=ships, features="none", seed=3).url)
    assert "another dataset" in get_cli_error("build", "--source", planes)
    assert hash_files("cache/VOC2007.zarr") == expected
    replaced = sarprep.build(source=planes, features="none", overwrite=True)
    assert (replaced.manifest.source.folder, replaced.manifest.source.seed) == (str(planes), 0)


def test_other_images_and_classes_in_the_same_directory_are_another_dataset(source, build_cache):
    build_cache(source)
    for path in replace_images(source).glob("labels/*"):
        path.write_text(path.read_text().replace("ship", "jet").replace("harbor", "hangar"))
    with pytest.raises(UserError, match="another dataset"):
        build_cache(source)


@pytest.mark.parametrize("change", ["image_deleted", "label_deleted", "duplicate_deleted", "renumbered"])
def test_removing_one_image_requires_prune(change, build_cache, tmp_path):
    source = make_dataset(tmp_path / "set", count=20)
    if change == "duplicate_deleted":
        shutil.copy(source / "images/im1.png", source / "images/im3.png")
    cache = build_cache(source, features="haar")
    expected = hash_files(cache.url)
    if change == "renumbered":
        for pattern in ("images/im{}.png", "labels/im{}.xml"):
            (source / pattern.format(19)).replace(source / pattern.format(3))
    else:
        (source / ("labels/im3.xml" if change == "label_deleted" else "images/im3.png")).unlink()
    for options in ([], ["--overwrite"]):
        message = get_cli_error("build", "--cache", cache.url, *options)
        assert "1 of the 20 images" in message and "im3.png" in message and "--prune" in message
    assert hash_files(cache.url) == expected
    pruned = sarprep.build(cache=cache.url, prune=True)
    assert (len(pruned), pruned.features) == (19, ["haar"])


def test_emptying_many_images_requires_prune(source, build_cache, caplog):
    build_cache(source, keep_unlabelled=True)
    write_file(source / "labels/im9.xml", format_voc([]))
    assert not len(build_cache(source)["im9"].boxes) and "1 of the 10 images" in caplog.text
    for seed in range(4):
        (source / f"labels/im{seed}.xml").unlink()
    with pytest.raises(UserError, match="4 of the 10 images"):
        build_cache(source)


def test_moved_and_edited_images_need_no_prune(source, build_cache):
    build_cache(source)
    (source / "images").rename(source / "JPEGImages")
    assert len(build_cache(source)) == 10
    write_file(source / "JPEGImages/im1.png", create_speckled_image(50)[0])
    assert len(build_cache(source)) == 10
