"""The documentation of the public API, and the process state that a library call must preserve."""

import inspect
import warnings

import pytest
import torch

import sarprep
import sartrain
from sarprep.utils import memory
from tests.support import ROOT


@pytest.mark.parametrize("package", [sarprep, sartrain])
def test_public_api_is_documented(package):
    page = (ROOT / "docs/python.md").read_text()
    for name in package.__all__:
        member = getattr(package, name)
        assert f"{package.__name__}.{name}" in page and member.__doc__
        if inspect.isfunction(member):
            assert [
                parameter for parameter in inspect.signature(member).parameters if parameter not in member.__doc__
            ] == []


def test_library_calls_preserve_process_state(source, tiny_settings, monkeypatch, capsys):
    def call_library(name):
        cache = sarprep.build(source=source, cache=f"{name}.zarr", features="gre")
        run = sartrain.fit(cache, steps=2, attention="bdam", **tiny_settings)
        sartrain.evaluate(run), sartrain.predict(run, [cache[0].image.astype("u2")] * 3)

    def get_process_state():
        seeds = torch.initial_seed(), torch.get_rng_state().tolist()
        return seeds, torch.get_num_threads(), torch.backends.cudnn.benchmark, list(warnings.filters)

    call_library("first")  # other libraries add filters as they are imported
    memory.keep_freed_memory.cache_clear()
    monkeypatch.setattr(memory, "ctypes", None)
    torch.manual_seed(123)
    before = get_process_state()
    call_library("second")
    assert get_process_state() == before and "%|" not in capsys.readouterr().err
