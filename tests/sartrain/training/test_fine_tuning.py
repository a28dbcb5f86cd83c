import numpy as np
import pytest
import torch

import sartrain
from sartrain.config.budget import TrainingStatistics
from sartrain.config.settings import Settings, compute_zoom
from sartrain.evaluation.metrics import Matches
from sartrain.training.fine_tuning import get_fine_tuning_defaults, is_better_threshold, is_fine_tuning
from tests.sartrain.support import MINIMAL_SETTINGS
from tests.support import format_voc, write_file


@pytest.fixture(scope="module")
def ships():
    return sartrain.open_run("ships")


def write_large_bright_ships(directory):
    rng = np.random.default_rng(0)
    for index in range(10):
        image, y = rng.rayleigh(5, (192, 192)).astype(np.uint8) + 1, 20 + 10 * index
        image[y : y + 50, 30:150] = 255
        write_file(directory / f"{index}.png", image)
        write_file(directory / f"{index}.xml", format_voc([("vessel", (30, y, 150, y + 50))]))
    return directory


def test_two_steps_on_bright_ships_keep_the_scene_settings_and_the_detections(ships, build_cache, demo_cache, tmp_path):
    cache = build_cache(write_large_bright_ships(tmp_path / "dataset"))
    run = sartrain.fit(cache, init="ships", steps=2, batch_size=2, crop=128)

    for name in ("maritime", "pixel_size", "open_water_threshold", "shore_threshold"):
        assert getattr(run.settings, name) == getattr(ships.settings, name) and getattr(run.settings, name)
    assert run.threshold == ships.threshold and run.fitted.score_calibration == ships.fitted.score_calibration
    assert compute_zoom(run.settings, run.fitted) == 1 and run.fitted.skip_below == ships.fitted.skip_below
    before, after = ships.load_weights(), run.load_weights()
    assert all(torch.equal(after[name], before[name]) for name in after if name.endswith("running_mean"))
    assert any(not torch.equal(after[name], before[name]) for name in after)
    images = [sample.image for sample in list(demo_cache)[:4]]
    expected, actual = ([len(result.boxes) for result in sartrain.predict(each, images)] for each in (ships, run))
    assert sum(expected) > 4 and sum(actual) == pytest.approx(sum(expected), abs=1)


@pytest.mark.parametrize(("final_ap", "is_worse"), [(0.4, True), (0.7, False)])
def test_fit_warns_when_the_result_is_worse_than_its_start(final_ap, is_worse, small_cache, monkeypatch, caplog):
    compute_metrics, aps = Matches.compute_metrics, iter([0.1, 0.6, final_ap])
    monkeypatch.setattr(Matches, "find_best_threshold", lambda _: None)
    monkeypatch.setattr(Matches, "compute_metrics", lambda *args: compute_metrics(*args) | {"ap_uncapped": next(aps)})
    sartrain.fit(small_cache, "first", steps=1, **MINIMAL_SETTINGS)
    run = sartrain.fit(small_cache, init="first", steps=1, **MINIMAL_SETTINGS)
    assert run.record.baseline.ap == 0.6 and ("is worse than its start" in caplog.text) == is_worse


@pytest.mark.parametrize(
    ("classes", "overrides", "expected"),
    [
        (["ship"], {}, True),
        (["0"], {}, True),
        (["aircraft"], {}, False),
        (["ship", "platform"], {}, False),
        (["ship"], {"model": "fcos"}, False),
        (["ship"], {"recipe": "paper"}, False),
    ],
)
def test_fine_tuning_requires_the_same_detector_and_objects(classes, overrides, expected, ships):
    assert is_fine_tuning(ships.record, Settings(**overrides), classes) == expected


@pytest.mark.parametrize(("pixel_size", "expected"), [(None, (10, 256)), (11, (11, 256)), (20, (20, 512))])
def test_fine_tuning_preserves_the_metres_per_canvas_pixel(pixel_size, expected, ships):
    defaults = get_fine_tuning_defaults(ships.record, TrainingStatistics(10, 256, 50, 80, 120), pixel_size)
    assert (defaults["pixel_size"], defaults["image_size"]) == expected


def test_threshold_changes_only_for_a_significant_gain_on_enough_objects():
    assert is_better_threshold(0.95, 0.8, 100) and is_better_threshold(0.83, 0.8, 2000)
    assert not is_better_threshold(1, 0.5, 10) and not is_better_threshold(0.83, 0.8, 100)
