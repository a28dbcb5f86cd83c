"""The commands of docs/monitoring.md, in order, with the review done in a browser."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import sarprep
import sarprep.cli
import sartrain.cli
from tests.sartrain.monitoring.support import PLATFORM, find_row, read_layer, write_ais, write_passes
from tests.support import ROOT

TUTORIAL = (ROOT / "docs/monitoring.md").read_text()
APPS = {"sarprep": sarprep.cli.app, "sartrain": sartrain.cli.app}


def run_commands(block):
    for line in block.replace("--minutes 2", "--set steps=1").splitlines():
        name, *arguments = shlex.split(line)
        result = CliRunner().invoke(APPS[name], arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_analyst_tutorial_runs(page, searched_files):
    first_week, next_week, retraining, retrained_search = re.findall(r"```sh\n(.*?)```", TUTORIAL, re.S)
    write_passes("downloads", range(2))
    write_ais("ais.csv", {211000001: (130, 140), 211000002: (-300, -300), 211000003: (700, 500)})
    run_commands(first_week)
    namespace = {}
    exec(re.search(r"```py\n(.*?)```", TUTORIAL, re.S)[1], namespace)
    assert namespace["dark_ships"] == [find_row(read_layer("area.gpkg")[:2], PLATFORM)]

    write_passes("downloads", [2])
    write_ais("ais-week2.csv", {211000001: (220, 140)}, day=60)
    run_commands(next_week)
    assert len(searched_files) == 3

    page.goto(Path("area.html").resolve().as_uri())
    for is_fixed, key in (("true", "r"), ("false", "a")):
        page.select_option("[name=isFixed]", is_fixed)
        page.keyboard.type(3 * key)
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(download.value.suggested_filename)

    run_commands(retraining)
    cache = sarprep.open_cache("cache/area.zarr")
    for field, expected_y in (("boxes", 140), ("negative_boxes", PLATFORM[1])):  # each crop starts at row 0
        boxes = np.vstack([getattr(sample, field) for sample in cache])
        assert len(boxes) >= 3 and boxes[:, 1::2].mean(axis=1) == pytest.approx(expected_y, abs=5)
    run_commands(retrained_search)
    assert {row["run"] for row in read_layer("retrained.gpkg", "scenes")} == {"runs/area"}
    assert len(read_layer("retrained.gpkg")) >= 3
