"""A run on Prefect and Dask: starting them, running the flow on them, and stopping them again."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from functools import cache, partial

from flows.cluster.local import connect, own_cluster
from flows.servers.abandoned import close_abandoned
from flows.servers.prefect_server import check_given_server, own_server, use_given_server
from flows.servers.processes import workspace
from tasks.errors import ServiceError
from tasks.inputs.sources import SlideSource
from tasks.processes.child import call_in_child
from tasks.runner.progress import Watcher
from tasks.runner.recorder import Recorder
from tasks.runner.request import Request, Run, check_model, prepare
from tasks.runner.run import carry_out

_WIND_DOWN_S = 5


def run_on_servers(request: Request, watcher: Watcher) -> Recorder:
    """Run on Prefect and Dask. Raises InputError before any work.

    Outside a flow run this sets up the process for its Prefect server, so the process must be ours.
    """
    run = prepare_for_servers(request, watcher)
    carry_out(run, analyse_on_servers)
    return run.recorder


def prepare_for_servers(request: Request, watcher: Watcher) -> Run:
    # The model is tried elsewhere, so that this process keeps neither it nor a GPU's memory.
    return prepare(request, watcher, partial(call_in_child, check_model))


def analyse_on_servers(run: Run, todo: list[SlideSource]) -> None:
    close_abandoned(run.job.store)
    if todo:
        _orchestrate(run, todo)
        # The server has recorded our tasks, and so all that a killed run sent before them.
        close_abandoned(run.job.store)


def is_in_flow_run() -> bool:
    if "prefect" not in sys.modules:
        return False
    from prefect.runtime import flow_run

    return flow_run.id is not None


def _orchestrate(run: Run, todo: list[SlideSource]) -> None:
    import httpx

    job, request = run.job, run.request
    run.watcher.working("Starting Prefect and Dask", 0)
    with ExitStack() as stack:
        where = cache(lambda: stack.enter_context(workspace()))
        # Both start first, so that the workers load the model while the server and Prefect load.
        if os.environ.get("PREFECT_API_URL") or is_in_flow_run():
            use_given_server()
            wait_for_server = check_given_server
        else:
            wait_for_server = stack.enter_context(own_server(where(), n_slides=len(todo)))
        if request.scheduler is None:
            needs = job.engine.needs(job.settings.segment)
            cluster = own_cluster(where(), needs, request.workers, job.device)
            connect_to_cluster = stack.enter_context(cluster)
        else:
            connect_to_cluster = partial(connect, request.scheduler)
        # Prefect and Dask take seconds to import.
        from flows.cluster.pool import Pool

        # What goes wrong reaches the user through the summary, without tracebacks.
        logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
        client = stack.enter_context(connect_to_cluster())
        pool = stack.enter_context(closing(Pool(client, job, run.recorder.note)))
        from flows.pipeline import FlowRunner

        runner = FlowRunner(run, todo, pool)
        (first,) = runner.group(todo[:1])
        stack.callback(runner.close)
        try:
            if wait_for_server is not check_given_server:
                runner.head_start(first)
            # `publish` would import it at the very end, while all else waits.
            import sperm_core.grade.grade  # noqa: F401

            wait_for_server()
            pool.wait_until_ready()
            outlives_us = wait_for_server is check_given_server and "PREFECT_API_URL" in os.environ
            _interruptible(partial(runner.run_flows, todo, first, outlives_us), runner.stop)
        except httpx.HTTPError as error:
            raise ServiceError(f"The Prefect server failed ({type(error).__name__}).") from error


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
