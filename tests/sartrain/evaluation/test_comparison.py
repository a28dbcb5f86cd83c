import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sartrain
from sarprep import UserError
from sartrain.evaluation import cache_detections, comparison, profiling
from sartrain.evaluation.comparison import compute_ap_difference
from sartrain.evaluation.experiment_names import group_experiments, open_named_sources
from sartrain.evaluation.tables import format_comparison
from sartrain.runs.checkpoints import load_arrays, save_tensors
from tests.sartrain.evaluation.support import create_perfect_results, invoke_cli, write_json


@pytest.fixture(autouse=True)
def shorten_measurements(monkeypatch):
    monkeypatch.setattr(profiling, "MIN_TIMING_SECONDS", 0)
    monkeypatch.setattr(comparison, "BOOTSTRAP_SAMPLE_COUNT", 30)


def create_variant(run, **settings):
    """Return `run` as if it had been trained with other `settings`."""
    variant = sartrain.open_run(run.folder)
    variant.settings = run.settings.model_copy(update=settings)
    return variant


@pytest.mark.parametrize("is_paired", [False, True])
def test_interval_has_95_percent_coverage(is_paired, monkeypatch):
    monkeypatch.setattr(comparison, "BOOTSTRAP_SAMPLE_COUNT", 300)
    rng, intervals = np.random.default_rng(0), []
    for _ in range(1000):
        seed_effects = rng.normal(0, 0.05, 3) * is_paired
        aps = rng.normal(0.61 + rng.normal(0, 0.005), 0.01, 3) + seed_effects
        baseline_aps = rng.normal(0.6, 0.01, 3) + seed_effects
        by_seed = dict(enumerate(aps)), dict(enumerate(baseline_aps, 0 if is_paired else 3))
        difference = compute_ap_difference(*by_seed, rng.normal(0, 0.005, 300))
        intervals.append((difference["low"], difference["high"]))
    low, high = np.transpose(intervals)
    assert 925 < np.sum((low < 0.01) & (high > 0.01)) < 975 and np.mean(high - low) < 0.06
    assert compute_ap_difference({0: 0.7}, {0: 0.6}, rng.normal(0, 0.005, 300))["verdict"] == "needs more seeds"


def test_external_results_are_compared_with_runs(trained_run, demo_cache):
    rows = create_perfect_results(demo_cache)
    files = [write_json(f"yolo_50%-seed{seed}.json", rows[seed + 1 :]) for seed in (0, 1)]
    result = sartrain.compare([trained_run, *files], profile=True)
    run_row, external_row = result["rows"]
    assert (run_row["name"], external_row["name"], len(external_row["runs"])) == ("sarnet + bdam + gre", "yolo_50%", 2)
    assert external_row["difference"]["ap"] == pytest.approx(external_row["ap"]["mean"] - run_row["ap"]["mean"])
    assert external_row["f1"]["mean"] is external_row["errors"]["missed"]["mean"] is None
    assert external_row["error_ap50_costs"]["missed"]["mean"] > 0
    assert "flops" not in external_row and run_row["flops"] > 0 and run_row["images_per_second"] > 0
    table = format_comparison(result, "latex")
    assert r"yolo\_50\%" in table and table.isascii()
    assert len({line.count("&") for line in table.split(r"\\")[:-1]}) == 1


def test_users_name_and_group_their_runs(demo_cache):
    rows = create_perfect_results(demo_cache)
    for index, name in enumerate(("a.json", "b.json", "lr=1.json")):
        write_json(name, rows[index:])
    arguments = "compare", "--cache", demo_cache.url, "--threshold=0.5"
    table = invoke_cli(*arguments, "ours=a.json", "ours=b.json", "lr=1.json").splitlines()
    assert table[0].split()[-2:] == ["ours", "lr=1"]
    assert ["missed", "errors", "0.5", "±", "0.7", "2"] in [line.split() for line in table]
    result = json.loads(invoke_cli(*arguments, "--json", "x=1=a.json", "<b>=lr=1.json"))
    assert [(row["name"], row["runs"]) for row in result["rows"]] == [("x=1", ["a.json"]), ("<b>", ["lr=1.json"])]
    result = sartrain.compare({"=ours": ["a.json", "b.json"], "theirs": "lr=1.json"}, demo_cache)
    assert [(row["name"], len(row["runs"])) for row in result["rows"]] == [("=ours", 2), ("theirs", 1)]
    assert ",'=ours," in format_comparison(result, "csv")


def test_experiment_names_list_every_difference(oriented_run):
    base = {"model": "fcos", "boxes": "upright", "learning_rate": 0.001, "mosaic": 1.0}
    changes = {}, {"seed": 1}, {"learning_rate": 0.01, "mosaic": 0.0}, {"model": "ssd", "attention": "ca"}
    runs = [create_variant(oriented_run, **base | change) for change in changes]
    experiments = group_experiments(dict.fromkeys(runs))
    assert [set(name.split(", ")) for name, _ in experiments] == [
        {"fcos", "mosaic 1.0", "learning rate 0.001"},
        {"fcos", "mosaic 0.0", "learning rate 0.01"},
        {"ssd + ca"},
    ]
    assert group_experiments({runs[0]: None, runs[1]: "base"}) == [("base", runs[:2])]
    with pytest.raises(UserError, match="differ in more than their seed"):
        group_experiments(open_named_sources({"base": runs}, None, None))


def test_stored_detections_are_reused_until_the_weights_change(oriented_run, monkeypatch):
    directory = Path(shutil.copytree(oriented_run.folder, "run", ignore=shutil.ignore_patterns("scores")))
    metrics = sartrain.evaluate(directory)
    sartrain.evaluate(directory, dense=True)
    assert len(list(directory.glob("scores/*"))) == 2
    with monkeypatch.context() as patch:
        patch.setattr(cache_detections, "create_backend", None)
        (row,) = sartrain.compare([directory])["rows"]
    assert (row["ap"]["mean"], row["oriented_ap"]["mean"]) == (metrics["ap"], metrics["oriented_ap"])

    _, metadata = load_arrays(directory / "best.safetensors")
    weights = {
        name: tensor * 0 if name.endswith("bias") else tensor for name, tensor in oriented_run.load_weights().items()
    }
    save_tensors(directory / "best.safetensors", weights, metadata)
    (row,) = sartrain.compare([directory])["rows"]
    assert row["ap"]["mean"] == sartrain.evaluate(directory)["ap"] != metrics["ap"]
