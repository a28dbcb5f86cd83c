"""Inputs on an S3 server, and searches on Dask workers. The tests start both, on loopback only."""

import os
import shutil
from pathlib import Path

import fsspec
import pytest

from sarprep import UserError
from sartrain.monitoring.checkpoint import Checkpoint
from sartrain.monitoring.predictor import FailedInputsError
from tests.sartrain.monitoring.support import read_layer, write_ais, write_passes
from tests.support import LOOPBACK, find_free_port, write_file

pytest_plugins = ["tests.servers"]


def read_rows(path, name, prefix=""):
    """Return a layer's rows without the values that depend on the scenes' location, or `prefix` in their texts."""
    rows = read_layer(path, name)
    for row in rows:
        row |= {key: row[key].replace(prefix, "") for key in ("file", "error") if row.get(key)}
        row |= {"path": None, "scene_id": None if row.get("error") else row["scene_id"]}
    return rows


@pytest.fixture
def workers(bucket, start_server, tmp_path_factory, monkeypatch):
    """The scheduler's address, and two workers with another working directory than the test's."""
    address, flags = f"tcp://{LOOPBACK}:{find_free_port()}", ("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("workers"))
        start_server("dask", "scheduler", "--host", address, *flags)
        arguments = "dask", "worker", address, "--host", LOOPBACK, "--nthreads=1", "--no-nanny", *flags
        return address, [start_server(*arguments) for _ in range(2)]


def test_cluster_that_loses_a_worker_equals_a_local_run_on_disk_and_on_s3(
    predict, bucket, workers, searched_files, monkeypatch
):
    write_passes("in", range(6))
    write_file(Path("in/bad.tif"), "not an image")
    options = {"ais": write_ais("in/ais.csv", {211000001: (130, 140)}), "report": "a.html"}
    with pytest.raises(FailedInputsError):
        predict("in", "local.gpkg", **options)
    (address, processes), add_records = workers, Checkpoint.add_records
    searched_files.clear()

    monkeypatch.setattr(Checkpoint, "add_records", lambda *arguments: processes[0].kill() or add_records(*arguments))
    with pytest.raises(FailedInputsError, match=r"in/bad\.tif"):
        predict("in", "cluster.gpkg", scheduler=address, picture="pictures", **options)
    assert processes[0].poll() is not None and len(os.listdir("pictures")) == 6

    filesystem = fsspec.filesystem("s3")
    filesystem.put("in", f"{bucket}/in", recursive=True)
    with pytest.raises(FailedInputsError, match=r"s3://bucket/in/bad\.tif"):
        predict(f"{bucket}/in", "s3.gpkg", scheduler=address, **options)
    assert not searched_files
    for name in ("detections", "scenes"):
        assert (
            read_rows("local.gpkg", name) == read_rows("cluster.gpkg", name) == read_rows("s3.gpkg", name, f"{bucket}/")
        )

    # Without a scheduler: only the new object is downloaded and searched, with its sidecar files.
    shutil.rmtree("in")
    filesystem.put(str(write_passes("in", [1])[0]), f"{bucket}/in/copy/pass1.tif")
    filesystem.put(str(write_passes("in", [-1])[0]), f"{bucket}/in/bad.tif")
    (prediction,) = predict(f"{bucket}/in", "s3.gpkg", append=True)
    assert prediction.file == f"{bucket}/in/bad.tif" and len(searched_files) == 2
    assert [row["status"] for row in read_layer("s3.gpkg", "scenes")] == ["searched"] * 7
    assert len(predict(f"{bucket}/in/pass0.tif")) == 1
    with pytest.raises(UserError, match="no image or product at"):
        predict(f"{bucket}/nothing")
