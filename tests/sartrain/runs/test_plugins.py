"""The manual's two plug-ins."""

import json
import pickle
import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sartrain
from sarprep import UserError
from sartrain.cli import app
from tests.sartrain.support import MINIMAL_SETTINGS, fit_until_step, format_set_options, hash_weights_and_logs
from tests.support import ROOT, make_dataset, write_file

SETTINGS = MINIMAL_SETTINGS | {"steps": 1}


@pytest.fixture(autouse=True)
def write_plugin_files():
    for code in re.findall(r"```python\n(# \w+\.py\n.*?)```", (ROOT / "docs/research.md").read_text(), re.S):
        write_file(Path(code.split()[1]), f"{code}\nopen('imported', 'w').close()\n")


def modify_gate_plugin():
    write_file(Path("gate.py"), Path("gate.py").read_text().replace("sigmoid", "tanh"))


def test_plugin_detector_learns_and_resumes(small_cache):
    settings = MINIMAL_SETTINGS | {"plugin": "centres.py", "batch_size": 4, "learning_rate": 0.005, "validations": 1}
    run = sartrain.fit(small_cache, steps=100, mosaic=0, **settings)
    assert run.folder.name == "small-centres" and sartrain.evaluate(run, split="train")["ap50"] > 0.3
    fit_until_step(3, small_cache, "interrupted", epochs=2, **settings)
    with pytest.raises(UserError, match="--plugin"):
        sartrain.fit(out="interrupted", resume=True)
    resumed = sartrain.fit(out="interrupted", resume=True, plugin="centres.py")
    assert hash_weights_and_logs(resumed) == hash_weights_and_logs(sartrain.fit(small_cache, epochs=2, **settings))


def test_run_imports_no_code_and_rejects_a_changed_plugin(small_cache):
    options = ["--cache", small_cache.url, "--plugin=gate.py", "--attention=priorgate", "--out=run"]
    CliRunner().invoke(app, ["fit", *options, *format_set_options(SETTINGS)], catch_exceptions=False)
    recorded = json.loads(Path("run/run.json").read_text())["settings"]["model"]["attention_plugin"]
    assert (recorded["name"], recorded["file"], len(recorded["digest"])) == ("priorgate", "gate.py", 20)
    Path("imported").unlink()
    for use_run in (
        sartrain.evaluate,
        lambda run: sartrain.predict(run, small_cache[0].image),
        lambda run: sartrain.fit(small_cache, init=run),
    ):
        with pytest.raises(UserError, match=r"'priorgate' of gate\.py.*--plugin"):
            use_run("run")
    assert not Path("imported").exists()
    assert sartrain.compare(["run"], plugin=["centres.py", "gate.py"])["rows"][0]["name"] == "sarnet + priorgate"
    assert sartrain.fit(small_cache, init="run", plugin="gate.py", **SETTINGS).settings.attention == "priorgate"
    reopened = pickle.loads(pickle.dumps(sartrain.open_run("run", "gate.py")))
    assert type(reopened.load_model().backbone.gates[0]).__name__ == "PriorGate"
    modify_gate_plugin()
    with pytest.raises(UserError, match=r"has changed since.*run/plugins/gate\.py"):
        sartrain.evaluate("run", plugin="gate.py")
    assert len(sartrain.predict("run", small_cache[0].image, plugin="run/plugins/gate.py")) == 1


def test_plugin_can_be_passed_as_a_class(small_cache):
    gate = runpy.run_path("gate.py")["PriorGate"]
    run = sartrain.fit(small_cache, attention=gate, **SETTINGS)
    assert run.settings.uses_prior
    assert isinstance(sartrain.open_run(run.folder, gate).load_model().backbone.gates[0], gate)


def test_pipeline_loads_plugins_and_rejects_changed_ones():
    fits = '[[fits]]\nname = "x"\ncache = "a"\nmodel = "centres"\ngrid.attention = ["none", "priorgate"]\n'
    text = f'plugin = ["../gate.py", "../centres.py"]\n[caches.a]\nsource = "{make_dataset(Path("dataset"))}"\n{fits}'
    rows = sartrain.run_pipeline(write_file(Path("paper/a.toml"), text), **SETTINGS)["rows"]
    assert [row["name"] for row in rows] == ["centres", "centres + priorgate"]
    modify_gate_plugin()
    with pytest.raises(UserError, match="has changed since"):
        sartrain.run_pipeline("paper/a.toml", **SETTINGS)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\n", "defines no subclass"),
        ("x = 1\ny = x / 0\n", "on line 2: ZeroDivisionError"),
        ("import sartrain\nclass Half(sartrain.Detector): pass\n", "lacks the methods candidates, forward, losses"),
        ("import sartrain\nclass BDAM(sartrain.Attention): pass\n", "'bdam' is a built-in name"),
        ("import sartrain\nclass A(sartrain.Attention): pass\nclass B(A): pass\n", "Choose one with --attention"),
    ],
)
def test_invalid_plugin_is_rejected(code, message, small_cache):
    with pytest.raises(UserError, match=message):
        sartrain.fit(small_cache, plugin=write_file(Path("invalid.py"), code))
