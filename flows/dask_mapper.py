"""Working on a slide's fields in parallel on Dask."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker

from tasks.mapper import attempt
from tasks.store.artifacts import Failure
from tasks.work import Result


class StoppedError(Exception):
    """The user ended the run."""


@dataclass(frozen=True, repr=False)
class _Call:
    """Opaque to Dask, which would otherwise look inside arguments and print them."""

    function: Callable[[Any], Any]
    item: Any


def _run(call: _Call) -> Any:
    return attempt(call.function, call.item)


@dataclass(frozen=True)
class DaskMapper:
    client: Client
    name: str
    """Of the futures. It holds keys only."""
    most_in_flight: int
    stop: threading.Event
    on_field: Callable[[], None]

    def __call__(
        self, function: Callable[[Any], Result], items: Sequence[Any]
    ) -> Iterator[Result | Failure]:
        futures: deque[Future] = deque()
        for item in items:
            key = f"{self.name}-{secrets.token_hex(8)}"
            futures.append(self.client.submit(_run, _Call(function, item), key=key, pure=False))
            if len(futures) >= self.most_in_flight:
                yield self._outcome(futures.popleft())
        while futures:
            yield self._outcome(futures.popleft())

    def _outcome(self, future: Future) -> Any:
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        while not ended.wait(0.2):
            if self.stop.is_set():
                raise StoppedError
        try:
            outcome = future.result()
        except KilledWorker:
            outcome = Failure(message="Its worker died, perhaps for lack of memory.", passing=True)
        self.on_field()
        return outcome
