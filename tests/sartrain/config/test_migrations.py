import json
import shutil
from pathlib import Path

import pytest

import sartrain
from sartrain.config.maritime import infer_maritime
from sartrain.config.sections import SECTIONS
from sartrain.runs.record import read_record
from tests.support import ROOT

FORMATS_DIRECTORY = ROOT / "tests/formats"


@pytest.mark.parametrize("version", ["1", "2"])
def test_upgrade_keeps_every_stored_value_and_saves_nested_settings(version, tmp_path):
    stored = json.loads((FORMATS_DIRECTORY / version / "run/run.json").read_text())
    record = read_record(FORMATS_DIRECTORY / version / "run")
    record.save(tmp_path)

    saved = json.loads(Path("run.json").read_text())
    assert saved["format_version"] == 3 and list(saved["settings"]) == list(SECTIONS)
    assert saved["settings"]["augmentation"]["crop"] == 64 and read_record(tmp_path) == record
    assert stored["settings"].items() <= record.settings.model_dump(mode="json").items()
    assert {name: saved["fitted"][name] for name in stored["fitted"]} == stored["fitted"]


def test_format_1_keeps_its_behaviour_instead_of_the_current_defaults():
    run = sartrain.open_run(FORMATS_DIRECTORY / "1/run")
    settings = run.settings
    assert (settings.refiner_width, settings.finest_stride, settings.skip, settings.degrade) == (0, 4, False, 0)
    assert {image.split for image in run.read_training_images()} == {None}


def test_format_2_graph_stays_valid_until_its_record_changes():
    run_directory = Path(shutil.copytree(FORMATS_DIRECTORY / "2/run", "run"))
    assert sartrain.open_run(run_directory).onnx_backend is not None
    record_path = run_directory / "run.json"
    record_path.write_text(record_path.read_text().replace('"image_size": 96', '"image_size": 128'))
    assert sartrain.open_run(run_directory).onnx_backend is None


def test_pretrained_model_is_maritime_and_has_a_valid_graph():
    run = sartrain.open_run("ships")
    assert run.settings.maritime and run.onnx_backend is not None


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["ship"], True),
        (["Cargo_ship", "fishing boat", "货船"], True),
        (["ship", "non-vessel"], True),
        (["ship", "aircraft"], False),
        (["cargo plane"], False),
        (["shipyard"], False),
        (["0"], None),
        (["non-vessel", "class_1"], None),
    ],
)
def test_infer_maritime_uses_the_default_only_without_evidence(classes, expected):
    for default in (False, True):
        assert infer_maritime(classes, default) == (default if expected is None else expected)
