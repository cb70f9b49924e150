"""Working on one slide's fields in parallel, for one try at one stage."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from flows.cluster.pool import Call, Pool
from flows.cluster.remote import seal
from flows.cluster.worker import Role
from tasks.errors import StoppedError
from tasks.runner.cache import WholeSlide
from tasks.runner.fields import Batch
from tasks.runner.tiles import TileWork
from tasks.stages.table import Stage
from tasks.stages.work import Job, Result
from tasks.store.artifacts import Failure

_PLAIN_CALL_S, _PLAIN_FIELD_S = 900, 5
"""The time-out of what no engine changes: reading files of unknown size, and grading a slide."""
_USUAL_PIXELS, _USUAL_UM_PER_PX = 1280 * 1024, 0.053


@dataclass(frozen=True)
class DaskMapper:
    pool: Pool
    name: str
    """Of the futures. It holds keys only."""
    stage: Stage
    has_gpu: bool
    rank: int
    is_retry: bool
    timeout_s: Callable[[Any], float]
    stop: threading.Event

    @property
    def n_workers(self) -> int:
        return self.pool.n_threads[_role([self.stage])]

    def __call__(
        self, function: Callable[[Any], Result], items: Iterable[Any]
    ) -> Iterator[Result | Failure]:
        sent: deque[Future[Any]] = deque()
        try:
            for item in items:
                sealed = seal(function, item, self.timeout_s(item))
                role = _role(item.stages if isinstance(item, Batch | TileWork) else [self.stage])
                call = Call(self.name, role, sealed, self.rank, is_alone=self.is_retry)
                sent.append(self.pool.submit(call))
                if len(sent) > 2 * self.n_workers:
                    yield self._outcome(sent.popleft())
            while sent:
                yield self._outcome(sent.popleft())
        finally:
            for future in sent:
                future.cancel()

    def _outcome(self, future: Future[Any]) -> Any:
        while not wait([future], 0.5).done:
            if self.stop.is_set():
                future.cancel()
                raise StoppedError
        return future.result()


def _role(stages: Sequence[Stage]) -> Role:
    return "segment" if any(stage.runs_network for stage in stages) else "other"


def timeout_s(job: Job, field_timeout_s: float | None, call: object) -> float:
    """Say how long a call may take before it counts as hung."""
    if isinstance(call, Batch | TileWork):
        works = call.works if isinstance(call, Batch) else [call]
        size = sum(max(1, in_usual_fields(work.n_pixels, work.um_per_px)) for work in works)
        needs = job.engine.needs(job.settings.segment)
        return field_timeout_s * size if field_timeout_s else needs.call_s + needs.field_s * size
    n_fields = len(call.slide.images) if isinstance(call, WholeSlide) else 1
    return max(_PLAIN_CALL_S + _PLAIN_FIELD_S * n_fields, field_timeout_s or 0)


def in_usual_fields(n_pixels: int, um_per_px: float) -> float:
    """Size a field up. Decoding costs by the pixel, and the networks by the area of glass."""
    return n_pixels / _USUAL_PIXELS * max(1, (um_per_px / _USUAL_UM_PER_PX) ** 2)
