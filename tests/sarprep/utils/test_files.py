import os
import subprocess
import sys
from pathlib import Path

from sarprep.utils.files import write_atomically

KILLED_WRITER_SCRIPT = """
import os, pathlib, signal
from sarprep.utils.files import write_atomically

with write_atomically(pathlib.Path("ships.gpkg")) as path:
    path.touch(), pathlib.Path(f"{path}-journal").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_temporary_files_are_removed_only_if_their_process_is_dead(tmp_path):
    with write_atomically(Path("active.csv")) as active_path:
        active_path.touch()
        subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT], check=False)
        assert len(os.listdir()) == 3
        with write_atomically(tmp_path / "ships.gpkg") as path:
            path.touch()
    assert sorted(os.listdir()) == ["active.csv", "ships.gpkg"]
