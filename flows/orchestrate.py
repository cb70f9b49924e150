"""Starting Prefect and Dask, running the flow on them, and stopping them again."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import httpx

from flows.progress import RunProgress
from flows.services.dask_cluster import dask_cluster, default_workers
from flows.services.owned import ServiceError, workspace
from flows.services.prefect_server import prefect_server
from flows.session import SESSIONS, Session
from flows.tally import Tally
from tasks.admission import Admission
from tasks.sources import SlideSource
from tasks.work import Job

_DRAIN_S = 10
_WIND_DOWN_S = 5


def orchestrate(
    job: Job,
    admission: Admission,
    todo: list[SlideSource],
    tally: Tally,
    workers: int | None,
    scheduler: str | None,
) -> None:
    n_fields = sum(len(source.fields) for source in todo)
    # What goes wrong reaches the user through the summary, without tracebacks.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    with (
        RunProgress(n_fields) as progress,
        workspace() as where,
        prefect_server(where) as wait_for_server,
        dask_cluster(where, workers or default_workers(), scheduler) as connect,
    ):
        from flows.pipeline import SLIDES_PER_FLOW_RUN, analyse_slides

        client = connect()
        wait_for_server()
        n_workers = sum(client.nthreads().values())
        if not n_workers:
            raise ServiceError(f"The Dask scheduler at {scheduler} has no workers.")
        sources = {job.store.key(source.slide_id): source for source in todo}
        session = Session(job, admission, tally, progress, client, n_workers, sources)
        run_id, keys = tally.record.run_id, list(sources)

        def run_flows() -> None:
            for first in range(0, len(keys), SLIDES_PER_FLOW_RUN):
                if session.stop.is_set():
                    return
                batch = keys[first : first + SLIDES_PER_FLOW_RUN]
                state = analyse_slides(run_id, batch, return_state=True)
                if not state.is_completed() and state.name not in ("DoneExcept", "Interrupted"):
                    raise ServiceError(f"The flow run ended as {state.name}: {state.message}")
            _drain(run_id)

        SESSIONS[run_id] = session
        try:
            _interruptible(run_flows, session.stop)
        except httpx.HTTPError as error:
            raise ServiceError(f"The Prefect server failed ({type(error).__name__}).") from error


def _interruptible(work: Callable[[], None], stop: threading.Event) -> None:
    """Work in a thread, so that Ctrl-C lands here and not somewhere inside Prefect."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        outcome.result()
    except KeyboardInterrupt:
        stop.set()
        with suppress(Exception):
            outcome.result(_WIND_DOWN_S)
        raise


def _drain(run_id: str) -> None:
    """Task states reach the server late, as events. Wait until it has recorded them all."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterName
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=_DRAIN_S)
    APILogWorker.drain_all(timeout=_DRAIN_S)
    ours = FlowRunFilter(name=FlowRunFilterName(any_=[run_id])).model_dump(mode="json")
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
    deadline = time.monotonic() + _DRAIN_S
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            query = {"flow_runs": ours, "task_runs": ended}
            recorded = client.request("POST", "/task_runs/count", json=query).json()
            if recorded >= len(SESSIONS[run_id].task_runs):
                return
            time.sleep(0.2)
