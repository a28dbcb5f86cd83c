"""Real Dask workers and a real S3 server, started by the tests on loopback."""

import json
import socket

import fsspec
import psutil
import pytest

import sarprep
import sartrain
from tests.support import (
    LOOPBACK,
    create_speckled_image,
    find_free_port,
    hash_files,
    make_dataset,
    read_cache_content,
    start_command,
    wait_until,
    write_file,
)

pytest_plugins = ["tests.servers"]


def test_cluster_that_loses_a_worker_builds_the_same_cache_on_disk_and_s3(bucket, start_server, build_cache, tmp_path):
    source = make_dataset(tmp_path / "set", count=24)
    for seed in range(8):  # several packs
        write_file(source / f"images/im{seed}.png", create_speckled_image(seed, int(60 * 1.4**seed), 200)[0])
    local = build_cache(source, features="gre,wst")
    address, dashboard_options = (
        f"tcp://{LOOPBACK}:{find_free_port()}",
        ("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"),
    )
    start_server("dask", "scheduler", "--host", address, *dashboard_options)
    workers = [
        start_server("dask", "worker", address, "--host", LOOPBACK, "--nthreads=1", "--no-nanny", *dashboard_options)
        for _ in range(2)
    ]

    options = "--source", source, "--features", "gre,wst", "--scheduler", address
    build_process = start_command("sarprep", "build", *options, "--cache", "cluster.zarr")
    wait_until(lambda: any(tmp_path.glob("cluster.zarr/prior-*/*/c.0*")) or build_process.poll() is not None)
    workers[0].kill()
    was_running, stderr = build_process.poll() is None, build_process.communicate()[1]
    assert was_running and build_process.returncode == 0, stderr
    assert hash_files("cluster.zarr") == hash_files(local.url)

    sarprep.build(source=source, cache=f"{bucket}/set.zarr", features="gre,wst", scheduler=address)
    assert read_cache_content(f"{bucket}/set.zarr") == read_cache_content(local)


def test_s3_cache_is_locked_repaired_and_trained_from(bucket, source, build_cache, tiny_settings):
    url, s3 = f"{bucket}/set.zarr", fsspec.filesystem("s3", use_listings_cache=False)
    expected = read_cache_content(build_cache(source))
    assert read_cache_content(sarprep.build(source=source, cache=url, features="none")) == expected

    s3.rm(s3.glob(f"{url}/prior-*/*/c.0*")[0])
    assert not sarprep.verify(url)["ok"]
    claim = [socket.gethostname(), psutil.Process().pid, psutil.boot_time() + 1e9]
    s3.pipe_file(f"{url}/tables/writer.lock", json.dumps(claim).encode())
    with pytest.raises(sarprep.UserError, match="Another command"):
        sarprep.build(cache=url)
    s3.pipe_file(f"{url}/tables/writer.lock", json.dumps(["elsewhere", 1, 0]).encode())  # expired
    assert read_cache_content(sarprep.build(cache=url)) == expected

    run = sartrain.fit(url, epochs=1, attention="bdam", **tiny_settings)
    assert sartrain.evaluate(run)["cache"] == url
