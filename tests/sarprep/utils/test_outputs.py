import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from sarprep import UserError
from sarprep.utils.outputs import check_output_paths, is_unchanged_output, record_output, write_output
from tests.support import flip_byte, write_file

SQLITE_EDITOR = """
import sqlite3
connection = sqlite3.connect("ships.gpkg")
connection.executescript("PRAGMA journal_mode = WAL; INSERT INTO detections VALUES (2)")
print(flush=True)
input()
"""


def write_text_output(path, text="file,class,score\n", overwrite=False):
    check_output_paths([path], overwrite)
    with write_output(path, overwrite) as temporary_path:
        temporary_path.write_text(text)


def create_database(path="ships.gpkg"):
    with write_output(path) as temporary_path, closing(sqlite3.connect(temporary_path)) as connection:
        connection.executescript("CREATE TABLE detections (id); INSERT INTO detections VALUES (1)")


def test_unchanged_output_is_replaced_even_after_its_directory_moves():
    write_text_output("first/ships.csv")
    shutil.move("first", "second")
    write_text_output("second/ships.csv", "new")
    assert os.listdir("second") == ["ships.csv"] and Path("second/ships.csv").read_text() == "new"


@pytest.mark.parametrize("change", ["edit", "copy", "foreign"])
def test_other_file_requires_overwrite(change):
    path = Path("ships.csv")
    if change == "edit":  # of the same size, with the same modification time
        write_text_output(path)
        flip_byte(path, keep_mtime=True)
    elif change == "copy":
        write_text_output("draft.csv", "a draft")
        shutil.copy("draft.csv", path)
    else:
        path.write_text("notes")
    content = path.read_bytes()
    with pytest.raises(UserError, match=r"ships\.csv exists.*--overwrite"):
        write_text_output(path, "new")
    assert path.read_bytes() == content
    write_text_output(path, "new", overwrite=True)
    assert path.read_text() == "new" and is_unchanged_output(path)


def test_edit_during_the_computation_is_kept():
    write_text_output(path := Path("ships.csv"))
    with pytest.raises(UserError, match="edited"), write_output(path) as temporary_path:
        temporary_path.write_text("new")
        path.write_text("edited")
    assert path.read_text() == "edited" and os.listdir() == ["ships.csv"]
    record_output(path)
    assert is_unchanged_output(path)


def test_open_file_requires_overwrite():
    write_text_output("ships.csv")
    with open("ships.csv"):
        with pytest.raises(UserError, match=f"open in .*{os.getpid()}"):
            write_text_output("ships.csv")
        write_text_output("ships.csv", overwrite=True)
    write_file(Path(".~lock.ships.csv#"), "analyst")
    with pytest.raises(UserError, match="open in an editor"):
        write_text_output("ships.csv")


@pytest.mark.parametrize("is_process_visible", [True, False])
def test_open_geopackage_is_refused_even_with_overwrite(is_process_visible, monkeypatch):
    create_database()
    if not is_process_visible:  # as for another user's process
        monkeypatch.setattr(psutil, "process_iter", list)
    with subprocess.Popen(
        [sys.executable, "-c", SQLITE_EDITOR], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as editor:
        editor.stdout.readline()
        with pytest.raises(UserError, match=r"ships\.gpkg is open in"):
            check_output_paths(["ships.gpkg"], overwrite=True)
        editor.kill()
    # The killed editor's committed row is only in its write-ahead log.
    with pytest.raises(UserError, match="edited"):
        check_output_paths(["ships.gpkg"])
    with closing(sqlite3.connect("ships.gpkg")) as connection:
        assert connection.execute("SELECT id FROM detections").fetchall() == [(1,), (2,)]
    check_output_paths(["ships.gpkg"], overwrite=True)


def test_closed_geopackage_is_replaced_but_not_beside_an_orphaned_log():
    create_database(), create_database()
    assert os.listdir() == ["ships.gpkg"]
    os.rename("ships.gpkg", "ships.gpkg-wal")
    with pytest.raises(UserError, match="gpkg-wal"):
        create_database()


def test_protected_paths_are_resolved_through_links(tmp_path):
    write_file(tmp_path / "store/a.png", "pixels")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    for path, protected in (
        ("set/images/a.png", "set"),
        ("set/images/a.png", "store"),
        ("run/last", "run/../run/last"),
    ):
        with pytest.raises(UserError, match="is an input"):
            check_output_paths([path], True, [protected])
    write_text_output("set/earlier.csv")
    check_output_paths(["set/images/new.json", "set/earlier.csv"], protected=["set"])


def test_output_is_written_through_a_symbolic_link():
    Path("latest.csv").symlink_to("results/ships.csv")
    write_text_output("latest.csv"), write_text_output("latest.csv", "new")
    assert Path("latest.csv").is_symlink() and Path("results/ships.csv").read_text() == "new"


def test_invalid_paths_are_rejected():
    os.mkfifo("pipe.csv")
    for paths, message in ((["."], "directory"), (["pipe.csv"], "regular file"), (["a.csv", "./a.csv"], "two outputs")):
        with pytest.raises(UserError, match=message):
            check_output_paths(paths, overwrite=True)


def test_unwritable_state_directory_only_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", str(write_file(tmp_path / "state", "a file")))
    write_text_output("ships.csv")
    assert Path("ships.csv").exists() and "will need --overwrite" in caplog.text
