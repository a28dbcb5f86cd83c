import os
from pathlib import Path

import pytest

import sartrain
from sarprep import UserError
from sartrain.experiments.pipeline import read_pipeline
from sartrain.training import forecast
from tests.sartrain.support import MINIMAL_SETTINGS
from tests.support import ROOT, create_speckled_image, format_voc, make_dataset, write_file


@pytest.mark.parametrize("path", sorted(ROOT.glob("pipelines/*.toml")), ids=lambda path: path.stem)
def test_shipped_pipelines_are_valid(path):
    pipeline, jobs, _ = read_pipeline(path, {})
    assert {name for job in jobs for name in (*job.caches, job.scored_on)} == set(pipeline.caches)


def test_pipeline_writes_its_table_and_skips_finished_fits():
    make_dataset(Path("dataset"))
    text = (ROOT / "pipelines/demo.toml").read_text().replace('dataset = "demo"', 'source = "dataset"')
    arguments, settings = (write_file(Path("demo.toml"), text), "out"), MINIMAL_SETTINGS | {"steps": 1}
    result = sartrain.run_pipeline(*arguments, **settings)
    assert [(row["name"], len(row["runs"])) for row in result["rows"]] == [("sarnet", 2), ("sarnet + bdam", 2)]
    assert "sarnet + bdam" in Path("out/table.md").read_text()
    assert sartrain.run_pipeline(*arguments, dry_run=True, **settings)["seconds"] == 0
    mtimes = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.safetensors")}
    assert sartrain.run_pipeline(*arguments, **settings) == result
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}

    table = write_file(Path("out/table.tex"), "edited")
    with pytest.raises(UserError, match=r"table\.tex exists and was edited"):
        sartrain.run_pipeline(*arguments, **settings)
    assert table.read_text() == "edited"
    sartrain.run_pipeline(*arguments, overwrite=True, **settings)
    assert "sarnet + bdam" in table.read_text()


def test_invalid_pipeline_is_rejected_before_any_cache_is_built():
    make_dataset(Path("dataset"))
    text = '[caches.a]\nsource = "dataset"\n[[fits]]\nname = "x"\ncache = "a"\nepoch = 3\n'
    with pytest.raises(UserError, match=r"a\.toml.*no setting 'epoch'"):
        sartrain.run_pipeline(write_file(Path("a.toml"), text))
    assert not os.path.exists("cache")


def test_three_stage_chain_records_its_lineage_and_new_classes(caplog):
    for index in range(10):
        image, objects = create_speckled_image(index)
        for stem in (f"ssdd/{index:06d}", f"hrsid/P{index:04d}_1", f"sardet100k/{index}"):
            labels = objects if "sardet" in stem else [("ship", box) for _, box in objects]
            write_file(Path(f"data/{stem}.png"), image)
            write_file(Path(f"data/{stem}.xml"), format_voc(labels))
    result = sartrain.run_pipeline(ROOT / "pipelines/mft-chain.toml", steps=1, **MINIMAL_SETTINGS)
    record = sartrain.open_run(result["rows"][2]["runs"][0]).record
    assert [stage for stage, _ in record.lineage] == ["ssdd", "hrsid"]
    assert record.not_carried == ["new classes, which start untrained: harbor"] and record.not_carried[0] in caplog.text


def test_dry_run_estimates_durations_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(forecast, "TIMED_SECONDS", 0.1)
    make_dataset(Path("dataset"))
    fits = '[[fits]]\nname = "x"\ncache = "a"\ngrid.steps = [1000, 3000]\n[[fits]]\nname = "y"\ncache = ["a", "b"]\n'
    write_file(Path("a.toml"), f'[caches.a]\nsource = "dataset"\n[caches.b]\ndataset = "ssdd"\n{fits}')
    result = sartrain.run_pipeline("a.toml", dry_run=True, **MINIMAL_SETTINGS)
    short, long, unknown = (fit["seconds"] for fit in result["fits"])
    assert long == pytest.approx(3 * short, rel=0.02) and result["seconds"] == short + long
    assert unknown is None and "data/ssdd" in result["notes"][0] and sorted(os.listdir()) == ["a.toml", "dataset"]
