from pathlib import Path

import pytest

import sartrain
from sarprep import UserError
from tests.sartrain.evaluation.support import create_perfect_results, write_json
from tests.support import write_file


def test_every_kind_of_plot_labels_its_runs(trained_run, demo_cache):
    results = write_json("_peer$1$.json", create_perfect_results(demo_cache))
    image_name = demo_cache.names[demo_cache.get_split_indices("test")[0]]
    for kind, runs, expected_texts in (
        ("attention", trained_run, ["features", "gate", image_name]),
        ("training", f"ours={trained_run.folder}", ["ours", "validation AP"]),
        ("detections", [trained_run, results], ["sarnet + bdam + gre", "_peer$1$", image_name]),
        ("pr", [trained_run, results], ["sarnet + bdam + gre", "_peer$1$", "precision"]),
    ):
        svg = sartrain.plot(runs, kind, "a.svg", images=image_name).read_text()
        assert all(text in svg for text in expected_texts), kind


def test_plot_rejects_invalid_arguments(trained_run, demo_cache):
    results = write_json("a.json", create_perfect_results(demo_cache))
    with pytest.raises(UserError, match="requires a run"):
        sartrain.plot(results, "training", "a.png")
    with pytest.raises(UserError, match="--overwrite"):
        sartrain.plot(trained_run, "training", write_file(Path("drawing.pdf"), "the user's drawing"))
    assert sartrain.plot(trained_run, "training", "drawing.pdf", overwrite=True).read_bytes().startswith(b"%PDF")
