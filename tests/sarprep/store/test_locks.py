"""Leases and retries, on an in-memory object store."""

import itertools
import json
import time

import pytest
from botocore.exceptions import EndpointConnectionError
from fsspec.implementations.memory import MemoryFileSystem

import sarprep
from sarprep import UserError
from sarprep.store import location as location_module, locks
from sarprep.store.location import Location
from sarprep.store.writer import open_writer
from tests.support import read_cache_content, wait_until


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_INTERVAL_S", 0.01)
    monkeypatch.setattr(location_module, "RETRY_INTERVAL_S", 0)
    return f"memory://{tmp_path.name}/set.zarr"


def inject_connection_errors(patch, should_fail):
    """Make requests raise what s3fs raises for an unreachable endpoint, which is not an `OSError`."""

    def wrap(method):
        def send_request(*arguments, **options):
            if should_fail():
                raise EndpointConnectionError(endpoint_url="memory://")
            return method(*arguments, **options)

        return send_request

    for name in ("cat_file", "pipe_file", "put_file", "mv", "find"):
        patch.setattr(MemoryFileSystem, name, wrap(getattr(MemoryFileSystem, name)))


def test_lease_is_renewed_after_an_outage(url, monkeypatch):
    location, failures = Location(url), []
    with locks.lock_cache(location) as require_lock:
        with monkeypatch.context() as patch:
            inject_connection_errors(patch, lambda: not failures.append(None))
            wait_until(lambda: len(failures) > 2, timeout=10)
        claim = location.read_bytes(locks.LOCK_FILE)
        wait_until(lambda: location.read_bytes(locks.LOCK_FILE) != claim, timeout=10)
        require_lock()
    assert not location.exists(locks.LOCK_FILE)


def test_build_retries_failed_requests(url, source, build_cache, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_INTERVAL_S", 60)
    counter = itertools.count()
    inject_connection_errors(monkeypatch, lambda: next(counter) % 11 < 3)
    cache = sarprep.build(source=source, cache=url, features="none")
    assert read_cache_content(cache) == read_cache_content(build_cache(source)) and next(counter) > 100


def test_long_outage_raises_a_user_error(url, source, monkeypatch):
    monkeypatch.setattr(location_module, "OUTAGE_TIMEOUT_S", 0.02)
    inject_connection_errors(monkeypatch, lambda: True)
    with pytest.raises(UserError, match=r"set\.zarr was unreachable"):
        sarprep.build(source=source, cache=url, features="none")


def test_writer_that_lost_its_lease_does_not_renew_release_or_commit(url, source, monkeypatch):
    cache = sarprep.build(source=source, cache=url, features="none")
    location, other_claim = Location(url), json.dumps(["other-host", 1, time.time()]).encode()
    monkeypatch.setattr(locks, "RENEWAL_INTERVAL_S", 0.2)
    with open_writer(location) as writer:
        location.fs.pipe_file(location.get_path(locks.LOCK_FILE), other_claim)
        time.sleep(0.5)
        with pytest.raises(UserError, match="took over"):
            writer.commit(cache.manifest.model_copy(update={"classes": ["a", "b"]}))
    assert location.read_bytes(locks.LOCK_FILE) == other_claim and sarprep.open_cache(url).classes == cache.classes
