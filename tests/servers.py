"""Fixtures that start real servers on loopback. A test module lists this one in `pytest_plugins`."""

import subprocess
from contextlib import ExitStack

import fsspec
import psutil
import pytest

from tests.support import LOOPBACK, find_free_port, start_command, wait_until


def get_listening_addresses(process):
    return {
        connection.laddr.ip
        for connection in psutil.Process(process.pid).net_connections()
        if connection.status == "LISTEN"
    }


@pytest.fixture
def start_server():
    """Return a function that runs a command until the test ends, and waits until it listens."""
    with ExitStack() as stack:

        def start(*arguments):
            process = stack.enter_context(
                start_command(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            wait_until(lambda: get_listening_addresses(process))
            assert get_listening_addresses(process) == {LOOPBACK}
            return process

        yield start


@pytest.fixture
def bucket(start_server, monkeypatch):
    """The URL of an empty bucket on a local S3 server."""
    start_server("moto_server", "-H", LOOPBACK, "-p", port := find_free_port())
    # Explicit credentials and endpoint, so that the client contacts nothing else.
    settings = {"ENDPOINT_URL": f"http://{LOOPBACK}:{port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    fsspec.filesystem("s3").mkdir("bucket")
    return "s3://bucket"
