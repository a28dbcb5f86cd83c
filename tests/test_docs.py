import re
from pathlib import Path

import pytest

import sarprep
from sartrain.experiments.pipeline import read_pipeline
from tests.support import ROOT, write_file

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
PAGES += [*sorted(ROOT.glob("docs/*.md")), ROOT / "sartrain/pretrained/ships/README.md"]


def list_code_blocks(language):
    pattern = rf"```{language}\n(.*?)```"
    return [pytest.param(code, id=page.stem) for page in PAGES for code in re.findall(pattern, page.read_text(), re.S)]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory, tiny_settings):
    import sartrain

    directory = tmp_path_factory.mktemp("docs")
    sartrain.fit(
        sarprep.build("demo", cache=directory / "cache/demo.zarr"), directory / "runs/demo", epochs=1, **tiny_settings
    )
    return directory


@pytest.mark.parametrize("code", list_code_blocks("python"))
def test_python_examples_run(code, demo_directory, monkeypatch):
    monkeypatch.chdir(demo_directory)
    exec(compile(code, "the manual", "exec"), {"__name__": "manual"})  # it fails by raising, or by its own asserts


@pytest.mark.parametrize("code", list_code_blocks("toml"))
def test_pipeline_examples_are_valid(code):
    assert read_pipeline(write_file(Path("example.toml"), code), {})[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_markdown_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
