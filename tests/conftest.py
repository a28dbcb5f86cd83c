import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # each core already runs a worker

import sarprep
import sartrain
from sarprep.datasets.demo import write_demo_dataset
from tests.support import make_dataset

DATA_DIRECTORY = Path(os.environ["SAR_DATA"]).resolve() if os.environ.get("SAR_DATA") else None


@pytest.fixture(scope="session", autouse=True)
def isolate_output_digests(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SAR_DATA", raising=False)


@pytest.fixture(scope="session")
def create_once(tmp_path_factory):
    """Return a function that calls `create(directory)` in one xdist worker, and returns the directory in all.

    If SAR_TEST_FIXTURES names a directory, the results are kept there for later pytest runs.
    """
    base = tmp_path_factory.getbasetemp()
    default_root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "fixtures"
    root = Path(os.environ.get("SAR_TEST_FIXTURES", default_root))

    def create_directory(name, create):
        directory, marker = root / name, root / f"{name}.complete"
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                create(directory)
                marker.touch()
        return directory

    return create_directory


@pytest.fixture(scope="session")
def real_data():
    if DATA_DIRECTORY is None or not (DATA_DIRECTORY / "ssdd").is_dir():
        pytest.skip("SAR_DATA does not name a directory of real data")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def ssdd_cache(real_data, create_once):
    def create(directory):
        sarprep.build("ssdd", real_data / "ssdd", directory / "ssdd.zarr", features="none")

    return sarprep.open_cache(create_once("ssdd", create) / "ssdd.zarr")


@pytest.fixture
def source(tmp_path):
    return make_dataset(tmp_path / "source")


@pytest.fixture
def build_cache(tmp_path):
    def build(source, name="out", **options):
        return sarprep.build(source=source, cache=tmp_path / f"{name}.zarr", **{"features": "none"} | options)

    return build


@pytest.fixture(scope="session")
def demo_cache(create_once):
    def create(directory):
        write_demo_dataset(directory / "source", image_count=60)
        sarprep.build(source=directory / "source", cache=directory / "demo.zarr", features="gre,hog")

    return sarprep.open_cache(create_once("demo", create) / "demo.zarr")


@pytest.fixture(scope="session")
def tiny_settings():
    """Settings of a model that trains in seconds."""
    network = {"backbone": "test_resnet", "weights": "none", "width": 32, "regions": 16, "refiner_width": 16}
    return network | {"chips": 4, "batch_size": 4, "crop": 96}


@pytest.fixture(scope="session")
def fit_once(demo_cache, tiny_settings, create_once):
    def fit(name, **overrides):
        settings = tiny_settings | {"learning_rate": 0.005} | overrides
        directory = create_once(name, lambda directory: sartrain.fit(demo_cache, directory / name, **settings))
        return sartrain.open_run(directory / name)

    return fit


@pytest.fixture(scope="session")
def trained_run(fit_once):
    """A sarnet run that reads a prior and a feature."""
    return fit_once("trained", attention="bdam", features="gre", epochs=30, validations=2)


@pytest.fixture(scope="session")
def oriented_run(fit_once):
    """An exportable sarnet run with oriented boxes, whose images are resized."""
    return fit_once("oriented", boxes="oriented", steps=200, validations=1, image_size=176, turns=False)
