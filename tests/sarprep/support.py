"""Helpers for the tests of the cache."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from sarprep import UserError
from sarprep.cli import app
from tests.support import ROOT, create_speckled_image, invoke_app, write_file

FORMATS_DIRECTORY = ROOT / "tests/formats"


def get_cli_error(*arguments):
    with pytest.raises(UserError) as raised:
        invoke_cli(*arguments)
    return str(raised.value)


def copy_format_cache(version, name="cache.zarr"):
    return str(shutil.copytree(FORMATS_DIRECTORY / str(version) / name, "old.zarr"))


def replace_images(source, count=10):
    """Give the first `count` images of a `make_dataset` directory new pixels."""
    for seed in range(count):
        write_file(source / f"images/im{seed}.png", create_speckled_image(seed + 100)[0])
    return source


def get_shard_mtimes(cache):
    return {str(path.relative_to(cache.url)): path.stat().st_mtime_ns for path in Path(cache.url).rglob("c.0*")}


def list_rewritten_layers(previous_mtimes, cache):
    changed = get_shard_mtimes(cache).items() - previous_mtimes.items()
    return sorted(name.split("/")[0].split("-")[0] for name, _ in changed)


invoke_cli = partial(invoke_app, app)
