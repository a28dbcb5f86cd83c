"""Preparing the next inputs on threads while the model works."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


def prefetch_results(
    tasks: Iterable[Callable[[], Result]], pool: ThreadPoolExecutor, depth: int
) -> Generator[Result, None, None]:
    """Yield the results of `tasks` in order, with at most `depth` more pending."""
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])  # `pool` may outlive this generator


def iterate_in_background(items: Generator[Result, None, None], depth: int) -> Generator[Result, None, None]:
    """Iterate over `items` on one other thread, which also closes it: GDAL's handles belong to their thread."""
    sentinel: Any = object()
    with ThreadPoolExecutor(1) as pool:
        try:
            with closing(prefetch_results(itertools.repeat(partial(next, items, sentinel)), pool, depth)) as results:
                yield from itertools.takewhile(lambda item: item is not sentinel, results)
        finally:
            pool.submit(items.close)
