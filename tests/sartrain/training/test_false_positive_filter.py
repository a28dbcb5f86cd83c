from pathlib import Path

import cv2
import numpy as np
import pytest

import sarprep
import sartrain
from sarprep import UserError
from sartrain.training import false_positive_filter
from tests.sartrain.scenes.support import create_hull, detect, match_ships, simulate_sea, write_scene
from tests.support import flip_byte, write_file

GRID = [(60 + 90 * column, 60 + 90 * row) for row in range(3) for column in range(4)]
SHIPS, RINGS = GRID[::2], GRID[1::2]


def write_scene_with_rings(seed):
    amplitudes = simulate_sea(300, 390, SHIPS, hull=create_hull(20, 4, degrees=30 + 70 * seed), seed=seed)
    gains = np.zeros(amplitudes.shape, np.float32)
    for centre in RINGS:
        cv2.circle(gains, centre, 5, 10)
    return write_scene((amplitudes * (1 + cv2.GaussianBlur(gains, (0, 0), 0.9))).astype("u2"), name=f"{seed}.tif")


def test_rejected_kind_is_removed_from_another_scene_and_stays_removed(monkeypatch):
    for name, value in {"HULL_COUNT": 60, "SIMULATED_COUNT": 600, "HELD_OUT_COUNT": 200, "STEP_COUNT": 120}.items():
        monkeypatch.setattr(false_positive_filter, name, value)
    reviewed_scene, other_scene = map(write_scene_with_rings, (0, 1))
    assert len(detect(other_scene, land="none").instances) == len(GRID)
    (prediction,) = sartrain.predict("ships", reviewed_scene, "area.gpkg", land="none", device="cpu")
    is_ring = np.linalg.norm(prediction.instances.centres[:, None] - np.array(RINGS), axis=2).min(axis=1) < 8
    rows = zip(prediction.attributes["id"], np.where(is_ring, "false", "ship"), strict=True)
    verdicts = write_file(Path("verdicts.csv"), "\n".join(["id,verdict", *map(",".join, rows)]))
    cache = sarprep.build(source="area.gpkg", verdicts=verdicts, features="none", eps=2, min_pts=3)

    settings = {"steps": 1, "batch_size": 2, "learning_rate": 1e-7, "device": "cpu"}
    run = sartrain.fit(cache, "first", init="ships", **settings)
    assert match_ships(detect(other_scene, run, land="none"), SHIPS) == list(range(len(SHIPS)))

    write_file(verdicts, verdicts.read_text().replace("false", ""))
    cache = sarprep.build(
        source="area.gpkg", cache="accepted.zarr", verdicts=verdicts, features="none", eps=2, min_pts=3
    )
    assert sartrain.fit(cache, "second", init="first", **settings).filter_graphs == run.filter_graphs

    flip_byte(next(Path("second").glob("filter-*.onnx")))
    with pytest.raises(UserError, match=r"filter-\w+\.onnx is missing or damaged"):
        detect(other_scene, sartrain.open_run("second"), land="none")
