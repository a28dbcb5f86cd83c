"""The shipped pipelines and `--recipe paper` resolve to the training settings that the two papers state."""

from pathlib import Path

import pytest

import sartrain
from sartrain.experiments.pipeline import read_pipeline
from sartrain.training.recipes import resolve_settings
from tests.sartrain.support import MINIMAL_SETTINGS
from tests.support import ROOT, create_speckled_image, format_voc, write_file

PIPELINE_DIRECTORY = ROOT / "pipelines"
MFT_FEATURES = ("gre", "gre-wst")


def resolve_paper_settings(overrides):
    assert overrides["recipe"] == "paper"  # this recipe reads no dataset statistics
    return resolve_settings(overrides, None, on_gpu=False)


def resolve_jobs(pipeline_name):
    """Return each job of a pipeline with its complete settings."""
    _, jobs, _ = read_pipeline(PIPELINE_DIRECTORY / f"{pipeline_name}.toml", {})
    return [(job, resolve_paper_settings(job.settings | ({"init": job.after} if job.after else {}))) for job in jobs]


@pytest.mark.parametrize("table_number", range(6, 12))
def test_bdam_pipelines_use_the_papers_settings(table_number):
    for _, settings in resolve_jobs(f"bdam-table{table_number}"):
        is_yolo = settings.model == "yolov4"
        assert (settings.optimizer, settings.momentum, settings.weight_decay) == ("sgd", 0.937, 1e-4)
        assert settings.clip_norm is None and settings.weights == "imagenet"
        assert settings.epochs == (200 if is_yolo else 25)
        assert settings.backbone.startswith("cspdarknet53" if is_yolo else "resnet50")
        assert bool(settings.mosaic) == bool(settings.mixup) == is_yolo and settings.mosaic_until == 0.7


@pytest.mark.parametrize(
    ("pipeline_name", "expected_epochs"),
    [
        ("mft-chain", {"ssdd": 12, "hrsid": 12, "sardet100k": 12}),
        ("mft-ablation", {"ssdd": 6, "hrsid": 6, "sardet100k": 6}),
        ("mft-comparison", {"ssdd": 100, "hrsid": 100, "sardet100k": 12}),
    ],
)
def test_mft_pipelines_use_the_papers_settings_for_every_model(pipeline_name, expected_epochs):
    for job, settings in resolve_jobs(pipeline_name):
        assert (settings.optimizer, settings.weight_decay) == ("adamw", 0.05)
        assert (settings.learning_rate, settings.backbone_rate, settings.clip_norm) == (1e-4, 1, 35)
        assert settings.weights == "none" and not settings.frozen_norm
        is_shortened = pipeline_name == "mft-comparison" and job.name.startswith("mft-hrsid")
        assert settings.epochs == (48 if is_shortened else expected_epochs[job.caches[0]])
        assert settings.features == (MFT_FEATURES if job.name.startswith("mft-") else ())


@pytest.mark.parametrize("model", ["cascade-rcnn", "reasoning-rcnn", "fcos", "yolox", "detr"])
def test_mft_recipe_uses_the_papers_optimizer(model):
    settings = resolve_paper_settings({"recipe": "paper", "model": model})

    assert (settings.optimizer, settings.weight_decay, settings.epochs) == ("adamw", 0.05, 12)
    assert settings.clip_norm is not None


@pytest.mark.parametrize(
    ("pipeline_name", "expected_rows"),
    [
        ("hrsid-bdam", [("none", (), []), ("bdam", (), [])]),
        ("hrsid-transfer", [("none", (), []), ("none", (), ["ssdd"]), ("none", MFT_FEATURES, ["ssdd"])]),
    ],
)
def test_hrsid_pipelines_compare_runs_on_the_validation_split(pipeline_name, expected_rows):
    for index in range(10):
        image, objects = create_speckled_image(index)
        for stem in (f"data/ssdd/{index:06d}", f"data/hrsid/P{index:04d}_1"):
            write_file(Path(f"{stem}.png"), image)
            write_file(Path(f"{stem}.xml"), format_voc([("ship", box) for _, box in objects]))

    result = sartrain.run_pipeline(PIPELINE_DIRECTORY / f"{pipeline_name}.toml", seeds=[0], steps=2, **MINIMAL_SETTINGS)

    runs = [sartrain.open_run(row["runs"][0]) for row in result["rows"]]
    rows = [(run.settings.attention, run.settings.features, [name for name, _ in run.record.lineage]) for run in runs]
    assert rows == expected_rows and {run.settings.steps for run in runs} == {2}
    assert {row["split"] for row in result["rows"]} == {"val"}
    assert all("ap" in row["difference"] for row in result["rows"][1:])
