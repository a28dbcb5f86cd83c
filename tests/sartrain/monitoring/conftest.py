import shutil
from functools import partial

import pytest

import sartrain
from sartrain.monitoring import tasks
from tests.sartrain.scenes.support import open_ships

BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="session")
def ships_run():
    return open_ships()


@pytest.fixture
def predict(ships_run):
    """`sartrain.predict` with the pretrained model's weights loaded once, and without the cost of a land mask."""
    return partial(sartrain.predict, ships_run, land="none", device="cpu")


@pytest.fixture
def searched_files(monkeypatch):
    """The names of the scenes that this process has searched."""
    names, detect_scenes = [], tasks.detect_scenes

    def record_names(*arguments):
        for index, result in detect_scenes(*arguments):
            names.append(arguments[1][index].name)
            yield index, result

    monkeypatch.setattr(tasks, "detect_scenes", record_names)
    return names


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    """A page with empty storage. The test fails on a script error, and on a request for anything but the file."""
    problems = []
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.endswith(".html") or problems.append(request.url))
        yield page
    assert not problems
