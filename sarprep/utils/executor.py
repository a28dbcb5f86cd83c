"""Execution of a stage's tasks with Dask, on local threads or on a cluster."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sarprep.utils.errors import UserError
from sarprep.utils.terminal import track_progress

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

T = TypeVar("T")
Graph = dict[str, tuple[Callable[[], Any]]]
ComputeGraph = Callable[[Graph, Callable[[str], None]], Sequence[Any]]
CONNECT_TIMEOUT_S = 10
_thread_state = threading.local()


def iterate_until_cancelled(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and raise `CancelledError` in a local task whose stage has failed or been interrupted."""
    for item in items:
        if hasattr(_thread_state, "cancelled") and _thread_state.cancelled.is_set():
            raise CancelledError
        yield item


class Executor:
    def __init__(self, compute_graph: ComputeGraph, is_local: bool) -> None:
        self._compute_graph, self.is_local = compute_graph, is_local

    def run_tasks(self, title: str, tasks: Sequence[tuple[float, Callable[[], T]]]) -> list[T]:
        """Return the results of `tasks`, which are (cost, function) pairs. They carry paths and boxes, never pixels."""
        if not tasks:
            return []
        stage_id = uuid.uuid4().hex
        # The costliest tasks start first, so that none runs alone at the end. Dask's threads start from the last key.
        order = sorted(range(len(tasks)), key=lambda index: tasks[index][0])
        ranks = {index: rank for rank, index in enumerate(order)}
        tasks_by_key = {f"{title}-{stage_id}{ranks[index]:06d}": task for index, task in enumerate(tasks)}
        with track_progress(title, sum(round(cost) for cost, _ in tasks)) as advance:
            graph: Graph = {key: (function,) for key, (_, function) in tasks_by_key.items()}
            return list(self._compute_graph(graph, lambda key: advance(round(tasks_by_key[key][0]))))


def _compute_on_threads(graph: Graph, on_task_done: Callable[[str], None]) -> Sequence[Any]:
    import dask.config
    import dask.threaded
    from dask.system import CPU_COUNT

    cancelled = threading.Event()
    thread_count = dask.config.get("num_workers", None) or CPU_COUNT
    with ThreadPoolExecutor(
        thread_count, initializer=setattr, initargs=(_thread_state, "cancelled", cancelled)
    ) as pool:
        try:
            # The fourth of Dask's five hooks is posttask. Its `Callback` class would apply to the whole process.
            callbacks = [(None, None, None, lambda key, *_: on_task_done(key), None)]
            return dask.threaded.get(graph, list(graph), pool=pool, callbacks=callbacks)
        finally:
            cancelled.set()


def _compute_on_cluster(client: "Client", graph: Graph, on_task_done: Callable[[str], None]) -> Sequence[Any]:
    from distributed import KilledWorker, as_completed

    results = {}
    for future in as_completed(client.get(graph, list(graph), sync=False), loop=client.loop):
        try:
            results[future.key] = future.result()
        except KilledWorker:
            raise UserError("One task has killed several workers. Give each more memory and build again.") from None
        on_task_done(future.key)
    return [results[key] for key in graph]


@contextmanager
def connect_client(address: str) -> Iterator["Client"]:
    """Yield a client of the dask.distributed scheduler at `address`."""
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`.") from None
    with client:
        if not client.nthreads():
            logger.info("Waiting for a worker to join %s.", address)
        yield client


@contextmanager
def open_executor(scheduler: str | None = None) -> Iterator[Executor]:
    """Yield an executor for the cluster at the address `scheduler`, or for local threads if that is None."""
    if scheduler is None:
        yield Executor(_compute_on_threads, is_local=True)
        return
    with connect_client(scheduler) as client:
        yield Executor(partial(_compute_on_cluster, client), is_local=False)
