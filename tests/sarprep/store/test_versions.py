import subprocess
import sys
from pathlib import Path

import pytest

import sarprep
from sarprep.store import versions
from tests.sarprep.support import copy_format_cache, replace_images
from tests.support import hash_files, read_cache_content

READER_SCRIPT = """
import sys, sarprep
cache = sarprep.open_cache(sys.argv[1])
print(flush=True), input()
print(sum(sample.prior.sum() for sample in cache), flush=True), input()
"""


@pytest.mark.parametrize("is_remote", [False, True])
def test_open_cache_survives_tuning_and_a_rebuild(is_remote, source, tmp_path, monkeypatch):
    url, options = f"memory://{tmp_path.name}/set.zarr" if is_remote else "set.zarr", {"eps": 1, "min_pts": 50}
    expected = read_cache_content(sarprep.build(source=source, cache="copy.zarr", features="haar", **options))
    reader = sarprep.build(source=source, cache=url, features="haar", **options)
    sarprep.tune_dbscan(url)
    sarprep.build(source=replace_images(source), cache=url, features="none", prune=True)
    assert read_cache_content(reader) == expected != read_cache_content(url)

    del reader
    monkeypatch.setattr(versions, "RETENTION_S", 0)
    files = {name for name in sarprep.build(cache=url).location.list_files() if not name.endswith(".lock")}
    assert files == set(hash_files(sarprep.build(source=source, cache="fresh.zarr", features="none").url))


@pytest.mark.parametrize("is_format_1", [False, True])
def test_reader_process_retains_only_its_version_until_it_exits(is_format_1, source, build_cache):
    url = copy_format_cache(1) if is_format_1 else build_cache(source).url
    expected = sum(sample.prior.sum() for sample in sarprep.open_cache(url))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", READER_SCRIPT, url], **pipes) as reader:
        reader.stdout.readline()
        for min_pts in (40, 41, 42):
            sarprep.tune_dbscan(url, [1], [min_pts])
        assert len(list(Path(url).glob("prior-*"))) == 2
        print(file=reader.stdin, flush=True)
        assert int(reader.stdout.readline()) == expected > 0
        reader.kill()
    sarprep.tune_dbscan(url, [1], [42])
    assert len(list(Path(url).glob("prior-*"))) == 1
