"""Hiding the wait for many small requests."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from tasks.errors import StoppedError
from tasks.storage.locations import Location, S3Path

Item = TypeVar("Item")
Result = TypeVar("Result")
_REQUESTS_AT_ONCE = 16


def overlapped(
    place: Location, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map a function that waits on this place. On a local disk threads would only cost."""
    if isinstance(place, S3Path):
        return in_threads(_REQUESTS_AT_ONCE, function, items)
    return map(function, items)


def in_threads(
    n_threads: int, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map in order, and never far ahead of the consumer, so that memory stays flat."""
    threads = ThreadPoolExecutor(n_threads)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(threads.submit(function, item))
            if len(waiting) > 2 * n_threads:
                yield result_of(waiting.popleft())
        while waiting:
            yield result_of(waiting.popleft())
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def result_of(future: Future[Result], stop: threading.Event | None = None) -> Result:
    """Wait in short spells, since on Windows Ctrl-C does not end one."""
    while not wait([future], 0.2).done:
        if stop and stop.is_set():
            raise StoppedError
    return future.result()
