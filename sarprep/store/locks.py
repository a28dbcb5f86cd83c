"""Mutual exclusion of writers. A lock ends with its process, so a killed command never blocks the next."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from filelock import FileLock, Timeout

from sarprep.store.location import TABLES_DIRECTORY, Location
from sarprep.utils.errors import UserError

LOCK_FILE = f"{TABLES_DIRECTORY}/writer.lock"
RENEWAL_INTERVAL_S, LEASE_DURATION_S = 15, 120


@contextmanager
def lock_file(path: str | os.PathLike[str], resource_name: str) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise a `UserError` that names `resource_name`."""
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another command is writing {resource_name}. Wait for it to end, or stop it.") from None
    with lock:
        yield


def _is_expired(claim: bytes) -> bool:
    try:
        host, pid, renewal_time = json.loads(claim)
    except (ValueError, TypeError):
        return True
    is_owner_dead = host == socket.gethostname() and not psutil.pid_exists(pid)
    return is_owner_dead or time.time() - renewal_time > LEASE_DURATION_S


class _Lease:
    """A lock for object stores: the writer creates a file exclusively, and renews it periodically.

    A stalled writer can lose its lease to another. It then no longer writes the file, and cannot commit.
    """

    def __init__(self, location: Location) -> None:
        self._location, self._path = location, location.get_path(LOCK_FILE)
        self._sent_claims: set[bytes] = set()  # a write that reports a failure may still have arrived
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)

    def _write_claim(self, mode: str) -> None:
        claim = json.dumps([socket.gethostname(), os.getpid(), time.time()]).encode()
        self._sent_claims.add(claim)
        self._location.fs.pipe_file(self._path, claim, mode=mode)

    def _is_held(self) -> bool:
        try:
            return self._location.fs.cat_file(self._path) in self._sent_claims
        except FileNotFoundError:
            return False

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEWAL_INTERVAL_S):
            with suppress(Exception):  # during an outage; connection errors need not be an `OSError`
                if self._is_held():
                    self._write_claim("overwrite")

    def _try_acquire(self) -> bool:
        with suppress(FileNotFoundError):
            if _is_expired(self._location.fs.cat_file(self._path)):
                self._location.fs.rm_file(self._path)
        try:
            self._write_claim("create")
        except FileExistsError:
            return self._is_held()
        return True

    def acquire(self) -> None:
        if not self._location.call_with_retries(self._try_acquire):
            raise UserError(
                f"Another command is writing {self._location.url}. Wait for it to end; if it was killed on another "
                f"machine, its lease expires after {LEASE_DURATION_S} seconds."
            )
        self._renewal_thread.start()

    def require_held(self) -> None:
        if not self._location.call_with_retries(self._is_held):
            raise UserError(
                f"Another command took over {self._location.url} while this one was stalled. "
                "Wait for it to end, then run this one again."
            )

    def release(self) -> None:
        self._released.set()
        self._renewal_thread.join()
        with suppress(Exception):  # during an outage, the lease is left to expire
            if self._is_held():
                self._location.fs.rm_file(self._path)


@contextmanager
def lock_cache(location: Location) -> Iterator[Callable[[], None]]:
    """Hold the writer's lock of `location`. Yield a function that raises if the lock has been lost."""
    if location.is_local:
        with lock_file(location.get_path(LOCK_FILE), location.url):
            yield lambda: None
        return
    lease = _Lease(location)
    lease.acquire()
    try:
        yield lease.require_held
    finally:
        lease.release()
