"""No failure loses finished work, or leaves a damaged cache that reads as intact."""

import contextlib
import itertools
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest

import sarprep
from sarprep import UserError
from sarprep.store.location import Location
from sarprep.store.writer import open_writer
from tests.sarprep.support import get_cli_error
from tests.support import (
    create_speckled_image,
    hash_files,
    make_dataset,
    read_cache_content,
    run_command,
    start_command,
    wait_until,
    write_file,
)


@contextlib.contextmanager
def interrupt_before_write(write_index, monkeypatch):
    """Writes are atomic, so interrupting before each one in turn covers every state."""
    counter, original_write_file = itertools.count(), Location.write_file

    def write_or_interrupt(self, name, buffers):
        if next(counter) >= write_index:
            raise KeyboardInterrupt
        original_write_file(self, name, buffers)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Location, "write_file", write_or_interrupt)
        yield


def test_interrupted_first_build_is_unfinished_and_resumes(source, build_cache, tmp_path, monkeypatch):
    expected = hash_files(build_cache(source, "expected", features="haar").url)
    for write_index in itertools.count():
        directory = tmp_path / f"{write_index}.zarr"
        with interrupt_before_write(write_index, monkeypatch):
            build_cache(source, write_index, features="haar")
            break
        with pytest.raises(UserError, match="unfinished"):
            sarprep.open_cache(directory)
        finished_shards = [path for path in directory.rglob("c.0*") if path.with_name("zarr.json").exists()]
        mtimes = [path.stat().st_mtime_ns for path in finished_shards]
        assert hash_files(build_cache(source, write_index, features="haar").url) == expected
        assert [path.stat().st_mtime_ns for path in finished_shards] == mtimes
    assert write_index > 10


@pytest.mark.parametrize("operation", ["build", "tune"])
def test_interrupted_update_keeps_the_previous_version(operation, source, build_cache, monkeypatch):
    cache = build_cache(source, eps=1, min_pts=50)
    previous_content = read_cache_content(cache)
    write_file(source / "images/im1.png", create_speckled_image(50)[0])
    for write_index in itertools.count():
        with interrupt_before_write(write_index, monkeypatch):
            updated = build_cache(source) if operation == "build" else sarprep.tune_dbscan(cache)
            break
        assert read_cache_content(cache.url) == previous_content
    assert write_index > 1 and read_cache_content(updated) != previous_content
    assert sarprep.verify(updated, sample=2)["ok"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_build_resumes_after_a_signal(signal_number, build_cache, tmp_path):
    source = make_dataset(tmp_path / "set", count=20, size=(300, 300))
    arguments = "build", "--source", source, "--features", "none"
    process = start_command("sarprep", *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: any(tmp_path.glob("cache/set.zarr/image/*/c.0*")) or process.poll() is not None)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    assert "unfinished" in get_cli_error("info", "cache/set.zarr")
    assert hash_files(sarprep.build(source=source, features="none").url) == hash_files(build_cache(source).url)


@pytest.mark.parametrize("error", ["missing_source", "not_an_image", "truncated_image", "invalid_label"])
def test_invalid_input_is_named_and_leaves_the_cache_unchanged(error, source, build_cache):
    cache = build_cache(source)
    expected = hash_files(cache.url)
    write_file(source / "images/im5.png", create_speckled_image(5, 100, 200)[0])
    if error == "missing_source":
        shutil.rmtree(path := source)
    elif error == "invalid_label":
        path = write_file(source / "labels/im1.xml", "<annotation")
    else:
        content = (path := source / "images/im1.png").read_bytes()
        write_file(path, content[:-400] if error == "truncated_image" else b"<html>")
    assert str(path) in get_cli_error("build", "--source", source, "--cache", cache.url)
    assert hash_files(cache.url) == expected


def test_insufficient_disk_space_is_detected_before_writing(source, build_cache, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="needs about"):
        build_cache(source, features="all")
    assert not list(tmp_path.rglob("c.0*")) and len(build_cache(source)) == 10


def test_full_disk_keeps_the_previous_version(source, build_cache):
    cache = build_cache(source)
    previous_content = read_cache_content(cache)
    write_file(source / "images/im1.png", create_speckled_image(1, 600, 600)[0])

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    message = run_command("sarprep", "build", "--cache", cache.url, should_fail=True, preexec_fn=limit_file_size)
    assert "finished work is kept" in message and read_cache_content(cache.url) == previous_content
    assert read_cache_content(build_cache(source)) == read_cache_content(build_cache(source, "fresh"))


def test_second_writer_is_refused(source, build_cache):
    cache = build_cache(source)
    with open_writer(cache.location):
        assert "Another command" in run_command("sarprep", "tune-dbscan", "--cache", cache.url, should_fail=True)
        assert "Another command" in get_cli_error("build", "--cache", cache.url)


@pytest.mark.parametrize("file", ["thesis.tex", "zarr.json", "tables/mine.csv"])
def test_directory_that_is_not_a_cache_is_unchanged(file, source, build_cache, tmp_path):
    write_file(tmp_path / "out.zarr" / file, "{}")
    for call in (lambda: build_cache(source, overwrite=True), lambda: sarprep.open_cache(tmp_path / "out.zarr")):
        with pytest.raises(UserError, match="not a sarprep cache"):
            call()
    assert list(hash_files(tmp_path / "out.zarr")) == [file]


def test_newer_format_is_neither_read_nor_changed(source, build_cache):
    path = Path(build_cache(source).url) / "zarr.json"
    metadata = json.loads(path.read_text())
    metadata["attributes"]["sarprep"]["format_version"] = 99
    expected = hash_files(write_file(path, json.dumps(metadata)).parent)
    for call in (lambda: sarprep.open_cache(path.parent), lambda: build_cache(source)):
        with pytest.raises(UserError, match="format version 99"):
            call()
    assert hash_files(path.parent) == expected
