import logging
import os
import subprocess
import sys
from typing import Annotated

import cv2
import numpy as np
import pyarrow as pa
import pytest
import torch
import typer
from typer.testing import CliRunner

from sarprep.utils.terminal import create_app, describe_error

TRITON_COMMAND = """
from sarprep.utils.terminal import create_app, run_app

app = create_app("")


@app.command()
def load():
    import triton


run_app(app)
"""
app = create_app("")


@app.command()
def log(out: str = "", tags: Annotated[list[str] | None, typer.Option("--tag")] = None, verbose: bool = False):
    logging.getLogger("sartrain.test").info("%s %s", out, tags)
    logging.getLogger("sarprep.test").warning("low memory")


def test_command_that_imports_triton_exits_without_leak_warnings():
    pytest.importorskip("triton")
    result = subprocess.run([sys.executable, "-c", TRITON_COMMAND, "load"], capture_output=True, text=True, check=True)
    assert result.stderr == ""


def test_command_logs_to_stderr_and_removes_its_handler():
    result = CliRunner().invoke(app, "log --out a --tag b --tag c --verbose --verbose")
    assert (result.stdout, result.stderr) == ("", "a ['b', 'c']\nWarning: low memory\n")
    assert not logging.getLogger("sarprep").handlers and logging.getLogger("sarprep").propagate


def test_repeated_single_valued_option_is_rejected():
    result = CliRunner().invoke(app, "log --out a --out=b")
    assert result.exit_code == 2 and "--out takes one value, and was given 2 times" in result.stderr
    assert "requires an argument" in CliRunner().invoke(app, "log --out").stderr


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(2**60, np.uint8),
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: cv2.resize(np.zeros((1, 1), np.uint8), (2**30, 2**30)),
    ],
    ids=["numpy", "torch", "opencv"],
)
def test_describe_error_recognizes_failed_allocations(allocate):
    with pytest.raises((MemoryError, RuntimeError, cv2.error)) as raised:
        allocate()
    assert "not enough memory" in describe_error(raised.value) and describe_error(RuntimeError("a bug")) is None


def test_describe_error_names_a_file_name_that_is_not_utf8():
    with pytest.raises(UnicodeEncodeError) as raised:
        pa.array([os.fsdecode(b"labels/caf\xe9.xml")], pa.string())
    assert describe_error(raised.value) == r"The name 'labels/caf\udce9.xml' is not UTF-8. Rename it."
