from pathlib import Path

import pytest

import sarprep
from sarprep import UserError
from tests.sarprep.support import get_cli_error, invoke_cli
from tests.support import hash_files, write_file


def test_report_never_replaces_a_file_of_the_cache_or_the_dataset(source, build_cache, tmp_path):
    cache = build_cache(source)
    (tmp_path / "link.html").symlink_to(Path(cache.url, "zarr.json"))
    expected, cache_files = hash_files(tmp_path), [Path(cache.url, name) for name in hash_files(cache.url)]
    for out in [*cache_files, "link.html", source, source / "images/im1.png", source / "labels/im1.xml"]:
        with pytest.raises(UserError, match=r"belongs to a cache|is a directory|is an input"):
            sarprep.write_report(cache, out, overwrite=True)
    assert hash_files(tmp_path) == expected


@pytest.mark.parametrize(("arguments", "name"), [(["report"], "index.html"), (["plot", "surface"], "figure.svg")])
def test_foreign_output_file_requires_overwrite(arguments, name, source, build_cache):
    path = write_file(Path(name), "<!doctype html>")
    command = arguments[0], build_cache(source).url, *arguments[1:], "--out", path
    assert "--overwrite" in get_cli_error(*command) and path.read_text() == "<!doctype html>"
    invoke_cli(*command, "--overwrite"), invoke_cli(*command)
    assert "MinPts" in path.read_text("utf-8")
