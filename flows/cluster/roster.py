"""Which of a cluster's workers may do what. For use on the client's event loop."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Client

from flows.cluster import remote
from flows.cluster.checks import check_model, check_store, load_stages, try_gpu
from flows.cluster.worker import ROLES, Role, Worker, WorkerLostError
from tasks.stages.work import Job
from tasks.store.artifacts import Failure

RETURN_S = 60
"""How long a GPU worker that has left, or any that has paused, is waited for."""
_CHECK_TIMEOUT_S = 3600
"""A check may have to download the weights."""
_ANSWER_S = 30


class Roster:
    """Every worker is checked before its first field, whenever it joins."""

    def __init__(
        self, client: Client, job: Job, note: Callable[[str], None], on_change: Callable[[], None]
    ) -> None:
        self.refusals: list[str] = []
        self.n_lost_checks = 0
        """Workers that died while being checked, since the last that loaded the model."""
        self._client, self._job, self._note, self._on_change = client, job, note, on_change
        self._workers: dict[tuple[str, str], Worker] = {}
        self._checks: set[asyncio.Task[None]] = set()
        self._gpu_expected_until: float | None = None

    def __len__(self) -> int:
        return len(self._workers)

    def able(self, role: Role) -> list[Worker]:
        return [worker for worker in self.candidates(role) if worker.verdicts.get(role)]

    def candidates(self, role: Role) -> list[Worker]:
        """List the workers for a call. Those with a GPU segment, but either kind can do all."""
        usable = [
            worker for worker in self._workers.values() if worker.verdicts.get(role) is not False
        ]
        if self._job.device == "cpu":
            return usable
        with_gpu = [worker for worker in usable if worker.n_gpus]
        others = [worker for worker in usable if not worker.n_gpus]
        if role == "other":
            return others or with_gpu
        return with_gpu or ([] if self._gpu_expected_until else others)

    async def refresh(self) -> None:
        found, now = await self._ask_scheduler(), time.monotonic()
        for identity, about in (found or {}).items():
            is_running = about["status"] == "running"
            if is_running and identity not in self._workers:
                n_gpus = about["resources"].get("GPU", 0)
                worker = Worker(self._client, identity[0], about["nthreads"], n_gpus, now)
                self._workers[identity] = worker
            if known := self._workers.get(identity):
                known.is_running = is_running
                known.last_running = now if is_running else known.last_running
        for identity, worker in list(self._workers.items()):
            has_left = found is not None and identity not in found
            if has_left or now - worker.last_running > RETURN_S:
                self._workers.pop(identity).gone.set_result(None)
        self._expect_gpu(now)
        for role in ROLES:
            for worker in self.candidates(role):
                if role not in worker.verdicts:
                    worker.verdicts[role] = None
                    check = asyncio.create_task(self._check(worker, role))
                    self._checks.add(check)
                    check.add_done_callback(self._checks.discard)

    def close(self) -> None:
        for check in self._checks:
            check.cancel()

    async def _ask_scheduler(self) -> dict[tuple[str, str], Any] | None:
        """None if it is silent. A restarted worker may keep its address, but not its folder."""
        if self._client.scheduler:
            with suppress(OSError, RuntimeError):
                async with asyncio.timeout(_ANSWER_S):
                    workers = (await self._client.scheduler.identity(n_workers=-1))["workers"]
                return {(at, about["local_directory"]): about for at, about in workers.items()}
        return None

    def _expect_gpu(self, now: float) -> None:
        """Wait for a GPU worker's restart, or every other worker would have to load the model."""
        if self._job.device != "cpu" and any(worker.n_gpus for worker in self.able("segment")):
            self._gpu_expected_until = now + RETURN_S
        elif self._gpu_expected_until and now > self._gpu_expected_until:
            self._gpu_expected_until = None
            self._note("The GPU workers left during the run.")

    async def _check(self, worker: Worker, role: Role) -> None:
        try:
            objection = await self._objection(worker, role)
        except WorkerLostError:
            self.n_lost_checks += 1
            del worker.verdicts[role]
            return
        worker.verdicts[role] = objection is None
        if objection is None and role == "segment":
            self.n_lost_checks = 0
        if objection and (text := f"{worker.address}: {objection}") not in self.refusals:
            self.refusals.append(text)
            self._note(f"Refused the Dask worker {text}")
        self._on_change()

    async def _objection(self, worker: Worker, role: Role) -> str | None:
        ours = remote.installation()
        try:
            theirs = await worker.call("check", "other", remote.installation)
        except WorkerLostError:
            raise
        except Exception as error:
            return f"It or the scheduler lacks {ours} ({type(error).__name__}). Install that."
        if theirs != ours:
            return f"It has {theirs}, and this run {ours}. Install the same, and restart it."
        checks: list[Callable[[Job], bool | None]] = [check_store]
        checks.append(check_model if role == "segment" else load_stages)
        if role == "segment" and worker.n_gpus and self._job.device != "cpu":
            checks.append(try_gpu)
        for check in checks:
            sealed = remote.seal(check, self._job, _CHECK_TIMEOUT_S)
            outcome = await worker.call("check", "other", remote.run_sealed, sealed)
            if isinstance(outcome, Failure):
                return outcome.message
            if outcome is False:
                self._note(
                    f"The Dask worker {worker.address} has a GPU resource, but its PyTorch finds "
                    "no GPU. It segments on one CPU core, slowly. Check its driver."
                )
        return None
