"""`predict` replaces only its own unchanged outputs."""

import os
import resource
import signal
from contextlib import closing
from pathlib import Path

import pytest

from sarprep import UserError
from tests.sartrain.monitoring.support import SHIPS, connect_as_editor, edit_geopackage, read_layer, write_scene
from tests.support import write_file


@pytest.mark.parametrize(
    ("option", "name"),
    [("out", "a.csv"), ("out", "a.txt"), ("out", "a.gpkg"), ("report", "a.html"), ("picture", "a.png")],
)
def test_edited_output_requires_overwrite(predict, searched_files, option, name):
    scene, path = write_scene("scene.tif"), Path(name)
    for _ in range(2):
        predict(scene, **{option: name})
    if path.suffix == ".gpkg":
        edit_geopackage(path, "ALTER TABLE detections ADD COLUMN note TEXT")
    else:
        write_file(path, path.read_bytes() + b"\n")
    edited = path.read_bytes()
    with pytest.raises(UserError, match="--overwrite"):
        predict(scene, **{option: name})
    assert path.read_bytes() == edited and len(searched_files) == 2
    predict(scene, overwrite=True, **{option: name})
    assert path.read_bytes() != edited


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"append": True}])
def test_open_geopackage_is_always_refused(predict, options):
    predict(write_scene("a.tif"), "a.gpkg")
    with closing(connect_as_editor("a.gpkg")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; UPDATE detections SET verdict = 'ship'")
        with pytest.raises(UserError, match="is open"):
            predict(write_scene("b.tif", day=1), "a.gpkg", **options)
    assert [row["verdict"] for row in read_layer("a.gpkg")] == ["ship"] * len(SHIPS)


@pytest.mark.parametrize(("append", "size_limit"), [(False, 20_000), (False, 100_000), (True, 20_000)])
def test_failed_write_leaves_the_earlier_geopackage(predict, append, size_limit):
    predict(write_scene("a.tif"), "a.gpkg")
    scene, expected = write_scene("b.tif", day=1), Path("a.gpkg").read_bytes()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises((UserError, OSError), match=r"a\.gpkg"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))  # writes then fail as on a full disk
            predict(scene, "a.gpkg", append=append)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert Path("a.gpkg").read_bytes() == expected and sorted(os.listdir()) == ["a.gpkg", "a.tif", "b.tif"]
