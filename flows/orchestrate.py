"""Starting Prefect and Dask, running the flow on them, and stopping them again."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, nullcontext, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import TYPE_CHECKING

import httpx

from flows.cluster.local import connect, own_cluster
from flows.cluster.needs import model_of
from flows.progress import RunProgress
from flows.servers.abandoned import flow_runs_open
from flows.servers.prefect_server import check_given_server, own_server, use_given_server
from flows.servers.processes import workspace
from tasks.admission.admission import Admission
from tasks.errors import ServiceError
from tasks.inputs.sources import SlideSource
from tasks.runner.recorder import Recorder
from tasks.stages.work import Job

if TYPE_CHECKING:
    from flows.run import Request
    from flows.session import Session

_WIND_DOWN_S = 5


def orchestrate(
    job: Job, admission: Admission, todo: list[SlideSource], recorder: Recorder, request: "Request"
) -> None:
    has_own_server = not os.environ.get("PREFECT_API_URL")
    with ExitStack() as stack:
        progress = stack.enter_context(RunProgress(sum(len(source.fields) for source in todo)))
        where = cache(lambda: stack.enter_context(workspace()))
        # Both start first, so that the workers load the model while the server and Prefect load.
        if has_own_server:
            wait_for_server = stack.enter_context(own_server(where()))
        else:
            use_given_server()
            wait_for_server = check_given_server
        if request.scheduler is None:
            model = model_of(job.analysis.engine, job.settings.segment)
            cluster = own_cluster(where(), model, request.workers, job.device)
            connect_to_cluster = stack.enter_context(cluster)
        else:
            connect_to_cluster = partial(connect, request.scheduler)
        from flows.cluster.pool import Pool
        from flows.session import SESSIONS, Session

        # What goes wrong reaches the user through the summary, without tracebacks.
        logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
        client = stack.enter_context(connect_to_cluster())
        pool = stack.enter_context(closing(Pool(client, job, recorder.note)))
        import flows.pipeline  # noqa: F401

        session = Session(
            job, admission, recorder, progress, pool, request.field_timeout_s, len(todo)
        )
        SESSIONS[recorder.record.run_id] = session
        stack.callback(SESSIONS.pop, recorder.record.run_id)
        try:
            wait_for_server()
            pool.wait_until_ready()
            _interruptible(partial(_run_flows, session, todo, has_own_server), session.stop)
        except httpx.HTTPError as error:
            raise ServiceError(f"The Prefect server failed ({type(error).__name__}).") from error


def _run_flows(session: "Session", todo: list[SlideSource], has_own_server: bool) -> None:
    from prefect.context import SyncClientContext
    from prefect.runtime import flow_run

    from flows.pipeline import SLIDES_PER_FLOW_RUN, analyse_slides
    from flows.servers.flow_runs import send_remaining_events, settle_tasks
    from flows.session import SlideRun

    store, run_id = session.job.store, session.recorder.record.run_id
    with (
        nullcontext() if has_own_server else flow_runs_open(store, run_id, flow_run.id),
        SyncClientContext.get_or_create() as context,
    ):
        # Each flow run is settled after the next, by when the server has long caught up.
        unsettled: list[Callable[[], None]] = []
        for first in range(0, len(todo), SLIDES_PER_FLOW_RUN):
            if session.stop.is_set():
                break
            batch = enumerate(todo[first : first + SLIDES_PER_FLOW_RUN])
            slides = [SlideRun(store.key(source.slide_id), source, rank) for rank, source in batch]
            session.slides, session.task_states = {run.key: run for run in slides}, {}
            session.content_locks.clear()
            # This client waits for a server that is restarting. A subflow's new one would not.
            context.client.hello()
            state = analyse_slides(run_id, list(session.slides), return_state=True)
            if state.is_crashed() or state.name == "Failed":
                raise ServiceError(f"The flow run ended as {state.name}: {state.message}")
            while unsettled:
                unsettled.pop()()
            flow_run_id = state.state_details.flow_run_id
            assert flow_run_id is not None
            unsettled = [partial(settle_tasks, context.client, flow_run_id, session.task_states)]
        send_remaining_events(run_id)
        while unsettled:
            unsettled.pop()()


def _interruptible(work: Callable[[], None], stop: threading.Event) -> None:
    """Work in a thread, so that Ctrl-C or SIGTERM lands here and not somewhere inside Prefect."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    # With the caller's context, the flow runs are subflows of the caller's.
    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    try:
        outcome.result()
    except BaseException:
        stop.set()
        with suppress(Exception):
            outcome.result(_WIND_DOWN_S)
        raise
