"""Choosing a worker for each call.

Dask would choose too, but it would use workers that were refused, and blame a crash on every call
that was queued on that worker.
"""

import asyncio
import bisect
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from distributed import Client

from flows.cluster import remote
from flows.cluster.roster import RETURN_S, Roster
from flows.cluster.worker import ROLES, Role, Worker, WorkerLostError
from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from tasks.errors import ServiceError
from tasks.stages.work import Job
from tasks.store.artifacts import Failure

_LOOK_S, _FIRST_LOOK_S = 0.5, 0.1
_FIRST_WORKER_S = 30
_NEXT_WORKER_S = RETURN_S + 30
_SPARE_LOST_CHECKS = 2


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    name: str
    role: Role
    sealed: remote.Sealed
    rank: int
    """Lower goes first."""
    is_alone: bool
    """It gets a worker to itself, so that a crash is its own."""


class Pool:
    """Its public methods are for any thread. All else runs on the client's event loop."""

    def __init__(self, client: Client, job: Job, note: Callable[[str], None]) -> None:
        self.n_threads = dict.fromkeys(ROLES, 1)
        """Of the workers that take each role."""
        self.has_gpu = False
        assert client.loop is not None
        self._loop = client.loop.asyncio_loop  # type: ignore[attr-defined]
        self._roster = Roster(client, job, note, self._dispatch)
        self._device = job.device
        self._waiting: list[tuple[Call, asyncio.Future[Worker]]] = []
        self._ready: Future[None] = Future()
        self._error: Exception | None = None
        self._watching = self._start(self._watch())

    def wait_until_ready(self) -> None:
        """Wait. Raise InputError if all workers are refused, and ServiceError if there are none."""
        self._ready.result()

    def submit(self, call: Call) -> Future[Any]:
        return self._start(self._perform(call))

    def close(self) -> None:
        self._watching.cancel()
        self._loop.call_soon_threadsafe(self._roster.close)

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _perform(self, call: Call) -> Any:
        if self._error:
            raise self._error
        assigned: asyncio.Future[Worker] = asyncio.Future()
        bisect.insort(self._waiting, (call, assigned), key=lambda entry: entry[0].rank)
        self._dispatch()
        try:
            worker = await assigned
            began = time.monotonic()
            return await worker.call(call.name, call.role, remote.run_sealed, call.sealed)
        except WorkerLostError:
            message = "Its worker died, perhaps for lack of memory."
            if time.monotonic() - began >= call.sealed.timeout_s:
                message = (
                    f"It took over {call.sealed.timeout_s:.0f} s, so its worker was restarted. "
                    "If the machine is that slow, raise --field-timeout."
                )
            return Failure(message=message, transient=True)
        finally:
            # The call may be cancelled between getting a worker and hearing of it.
            if assigned.done() and not assigned.cancelled() and not assigned.exception():
                assigned.result().n_calls -= 1
                assigned.result().is_reserved = False
                self._dispatch()

    def _dispatch(self) -> None:
        able = {role: self._roster.able(role) for role in ROLES}
        free = {worker for workers in able.values() for worker in workers if worker.has_room}
        for call, assigned in self._waiting:
            if not free:
                break
            choices = [worker for worker in able[call.role] if worker in free]
            if assigned.done() or not choices:
                continue
            worker = min(choices, key=lambda choice: choice.n_calls / choice.n_threads)
            if call.is_alone and worker.n_calls:
                # Later calls pass this worker by, so that it runs empty.
                free.remove(worker)
                continue
            worker.n_calls += 1
            worker.is_reserved = call.is_alone
            assigned.set_result(worker)
            if not worker.has_room:
                free.remove(worker)
        self._waiting = [entry for entry in self._waiting if not entry[1].done()]

    async def _watch(self) -> None:
        roster, deadline = self._roster, time.monotonic() + _FIRST_WORKER_S
        try:
            while True:
                await roster.refresh()
                self._take_stock()
                self._dispatch()
                if roster.n_lost_checks > len(ROLES) * (len(roster) + _SPARE_LOST_CHECKS):
                    raise ServiceError("The Dask workers keep dying, perhaps for lack of memory.")
                if all(roster.candidates(role) for role in ROLES):
                    deadline = time.monotonic() + _NEXT_WORKER_S
                elif roster.refusals and not self._ready.done():
                    raise InputError(f"No Dask worker can be used. {listed(roster.refusals, 1)}")
                elif time.monotonic() > deadline:
                    raise ServiceError("The Dask scheduler is gone, or has no usable workers.")
                await asyncio.sleep(_LOOK_S if self._ready.done() else _FIRST_LOOK_S)
        except Exception as error:
            self._error = error
            if not self._ready.done():
                self._ready.set_exception(error)
            for _, assigned in self._waiting:
                if not assigned.done():
                    assigned.set_exception(error)

    def _take_stock(self) -> None:
        candidates = {role: self._roster.candidates(role) for role in ROLES}
        self.n_threads = {
            role: max(1, sum(worker.n_threads for worker in workers))
            for role, workers in candidates.items()
        }
        with_gpu = any(worker.n_gpus for worker in candidates["segment"])
        if candidates["segment"]:
            self.has_gpu = with_gpu and self._device != "cpu"
        if not self._ready.done() and all(self._roster.able(role) for role in ROLES):
            self._ready.set_result(None)
