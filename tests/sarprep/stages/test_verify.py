from pathlib import Path

import pytest

import sarprep
from sarprep import UserError
from tests.sarprep.support import get_cli_error
from tests.support import flip_byte, hash_files, read_cache_content, write_file


@pytest.mark.parametrize("damage", ["bit_rot", "edit", "deletion"])
@pytest.mark.parametrize("pattern", ["image/*/c.*", "prior-*/*/c.*", "gre-*/*/c.*", "tables/boxes-*", "tables/slots-*"])
def test_damaged_file_is_reported_and_repaired(pattern, damage, source, build_cache):
    cache = build_cache(source, features="gre", eps=2, min_pts=3)
    expected, path = hash_files(cache.url), next(Path(cache.url).glob(pattern))
    path.unlink() if damage == "deletion" else flip_byte(path, keep_mtime=damage == "bit_rot")
    with pytest.raises(UserError, match="damaged"):
        read_cache_content(cache.url), sarprep.open_cache(cache.url).read_table("slots")
    if damage == "bit_rot":  # a build detects only the changes that update the modification time
        assert [error["file"] for error in sarprep.verify(cache.url)["damage"]] == [str(path.relative_to(cache.url))]
    assert hash_files(sarprep.build(cache=cache.url).url) == expected


def test_damaged_metadata_is_reported_and_repaired(source, build_cache):
    cache = build_cache(source)
    expected = hash_files(cache.url)
    for path in Path(cache.url).rglob("zarr.json"):
        flip_byte(path, offset=-30, keep_mtime=True)
        assert not sarprep.verify(cache.url)["ok"]
        assert hash_files(build_cache(source).url) == expected


@pytest.mark.parametrize("layer", ["prior", "contrast"])
def test_wrong_prior_with_a_valid_checksum_is_reported(layer, source, build_cache):
    cache = build_cache(source)
    cache.get_shard(layer, 0).write_arrays(~cache.read_layer(layer, index) for index in range(len(cache)))
    assert "damaged" in get_cli_error("verify", cache.url, "--sample=1")
    assert sarprep.verify(build_cache(source))["ok"]


@pytest.mark.parametrize("damage", ["manifest", "consolidated", "truncation", "deletion"])
def test_damaged_root_is_repaired_with_the_stored_options(damage, source, build_cache):
    url = build_cache(source, seed=5, eps=2, min_pts=3).url
    expected, path = hash_files(url), Path(url, "zarr.json")
    {
        "manifest": lambda: write_file(path, path.read_text().replace('"seed": 5', '"seed": 6')),
        "consolidated": lambda: flip_byte(path, offset=-30),
        "truncation": lambda: write_file(path, ""),
        "deletion": path.unlink,
    }[damage]()
    remedy = "sarprep build" if damage == "deletion" else f"sarprep build --cache {url}"
    assert all(remedy in get_cli_error(subcommand, url) for subcommand in ("info", "verify"))
    assert hash_files(sarprep.build(cache=url).url) == expected


def test_damaged_root_and_backup_require_the_source(source, build_cache):
    url = build_cache(source).url
    expected = hash_files(url)
    flip_byte(Path(url, "tables/manifest.json"), offset=-30)
    assert [error["file"] for error in sarprep.verify(url)["damage"]] == ["tables/manifest.json"]
    flip_byte(Path(url, "zarr.json"), offset=-30)
    with pytest.raises(UserError, match="with the --dataset or --source"):
        sarprep.build(cache=url)
    assert hash_files(build_cache(source).url) == expected
