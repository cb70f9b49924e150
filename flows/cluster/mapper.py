"""Working on one slide's fields in parallel, for one try at one stage."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from flows.cluster.pool import Call, Pool
from flows.cluster.remote import seal
from flows.cluster.worker import Role
from tasks.errors import StoppedError
from tasks.runner.fields import Batch
from tasks.stages.work import Result
from tasks.store.artifacts import Failure


@dataclass(frozen=True)
class DaskMapper:
    pool: Pool
    name: str
    """Of the futures. It holds keys only."""
    stage: str
    has_gpu: bool
    rank: int
    is_retry: bool
    timeout_s: Callable[[Any], float]
    on_done: Callable[[Any], None]
    stop: threading.Event

    @property
    def n_workers(self) -> int:
        return self.pool.n_threads[_role([self.stage])]

    def __call__(
        self, function: Callable[[Any], Result], items: Sequence[Any]
    ) -> Iterator[Result | Failure]:
        sent: deque[tuple[Any, Future[Any]]] = deque()
        try:
            for item in items:
                sealed = seal(function, item, self.timeout_s(item))
                role = _role(item.stages if isinstance(item, Batch) else [self.stage])
                call = Call(self.name, role, sealed, self.rank, is_alone=self.is_retry)
                sent.append((item, self.pool.submit(call)))
                if len(sent) > 2 * self.n_workers:
                    yield self._outcome(*sent.popleft())
            while sent:
                yield self._outcome(*sent.popleft())
        finally:
            for _, future in sent:
                future.cancel()

    def _outcome(self, item: Any, future: Future[Any]) -> Any:
        while not wait([future], 0.5).done:
            if self.stop.is_set():
                future.cancel()
                raise StoppedError
        self.on_done(item)
        return future.result()


def _role(stages: Sequence[str]) -> Role:
    return "segment" if "segment" in stages else "other"
