"""The Prefect flow: one task per slide and stage, each of which hands its fields to Dask."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import SyncClientContext
from prefect.runtime import flow_run, task_run
from prefect.settings import PREFECT_FLOWS_HEARTBEAT_FREQUENCY, temporary_settings
from prefect.states import Cancelled, Completed, Failed, State

from flows.cluster.mapper import DaskMapper, timeout_s
from flows.cluster.pool import Pool
from flows.operators import showing_progress, state_for, write_summary
from flows.servers.abandoned import flow_runs_open
from flows.servers.flow_runs import Ending, send_remaining_events, settle_tasks
from sperm_core.base.wording import counted
from tasks.errors import ServiceError, StoppedError
from tasks.inputs.sources import SlideSource
from tasks.runner.request import Run
from tasks.runner.slides import (
    MOST_SLIDES_AT_ONCE,
    NOT_RETRIED,
    RETRY_DELAYS_S,
    Runner,
    SlideRun,
    in_groups,
)
from tasks.stages.table import INGEST, STAGES, Stage, stage_named
from tasks.storage.locations import cause

HEARTBEAT_S = 30
"""A server may take silence for a crash. Prefect's own default is 180."""

_FIELDS_FAILED = "FieldsFailed"
_RUNNERS: dict[str, "FlowRunner"] = {}
"""By the run's id. The flow and its tasks look theirs up, because Prefect may see only keys."""

# The state says as much, and a log line costs the server more than the state does.
logging.getLogger("prefect.task_runs").addFilter(
    lambda line: line.levelno > logging.INFO or not str(line.msg).startswith("Finished in state")
)


class StageError(Exception):
    """Says only what kind of error it stands for. The details, with names, are in the store."""


class FlowRunner(Runner):
    """Each group of slides is a flow run."""

    def __init__(self, run: Run, todo: Sequence[SlideSource], pool: Pool) -> None:
        super().__init__(run, todo)
        self.slides: dict[str, SlideRun] = {}
        """Those of the current flow run, by key."""
        self.errors: dict[str, Exception] = {}
        """The real errors behind the nameless ones that Prefect was given, by slide key."""
        self.n_problems_shown = 0
        self._pool, self._run_id = pool, run.recorder.record.run_id
        self._had_gpu: dict[str, bool] = {}
        self._task_states: dict[str, Ending] = {}

    def n_slides_at_once(self) -> int:
        """Take enough slides to keep the workers busy, and no more."""
        n_threads = self._pool.n_threads
        n_busy = n_threads["other"] + (n_threads["segment"] if self._pool.has_gpu else 0)
        return min(n_busy + 1, MOST_SLIDES_AT_ONCE)

    def mapper(self, slide: SlideRun, stage: Stage, is_retry: bool) -> DaskMapper:
        return DaskMapper(
            self._pool,
            f"{stage.name}-{slide.key}",
            stage=stage,
            # As the cluster was when the slide's analysis began.
            has_gpu=stage is not INGEST and self._had_gpu.setdefault(slide.key, self._pool.has_gpu),
            rank=slide.rank,
            is_retry=is_retry,
            timeout_s=partial(timeout_s, self.run.job, self.run.request.field_timeout_s),
            stop=self.stop,
        )

    def run_stage(self, slide: SlideRun, stage: Stage) -> Exception | None:
        state = _TASKS[stage](self._run_id, slide.key, stage.name, return_state=True)
        self._task_states[f"{stage.name}-{slide.key}"] = Ending.of(state)
        error = self.errors.pop(slide.key, StageError("Prefect gave up"))
        return None if state.is_completed() or state.name == _FIELDS_FAILED else error

    def run_flows(
        self, todo: Sequence[SlideSource], begun: SlideRun, server_outlives_us: bool
    ) -> None:
        """Run every slide. `begun` is the first, which may have had a head start."""
        with ExitStack() as stack:
            _RUNNERS[self._run_id] = self
            stack.callback(_RUNNERS.pop, self._run_id)
            stack.enter_context(
                temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT_S})
            )
            if server_outlives_us:
                stack.enter_context(flow_runs_open(self.run.job.store, self._run_id, flow_run.id))
            client = stack.enter_context(SyncClientContext.get_or_create()).client
            # Each flow run is settled after the next, by when the server has long caught up.
            unsettled: list[Callable[[], None]] = []
            for sources in in_groups(todo):
                if self.stop.is_set():
                    break
                group = self.group(sources)
                if sources[0] is todo[0]:
                    group[0] = begun
                self.slides = {slide.key: slide for slide in group}
                self._had_gpu, self._task_states = {}, {}
                # This client waits for a server that is restarting. A subflow's new one would not.
                client.hello()
                state = analyse_slides(self._run_id, list(self.slides), return_state=True)
                if state.is_crashed() or state.name == "Failed":
                    raise ServiceError(f"The flow run ended as {state.name}: {state.message}")
                while unsettled:
                    unsettled.pop()()
                flow_run_id = state.state_details.flow_run_id
                assert flow_run_id is not None
                unsettled = [partial(settle_tasks, client, flow_run_id, self._task_states)]
            send_remaining_events(self._run_id)
            while unsettled:
                unsettled.pop()()


@flow(name="analyse-slides", flow_run_name="{run_id}", persist_result=False)
def analyse_slides(run_id: str, slide_keys: list[str]) -> State:
    """Each task is one stage of one slide. `spermflow status STORE --run NAME` names the slides."""
    runner = _RUNNERS[run_id]
    with showing_progress(runner) as was_cancelled:
        try:
            runner.analyse([runner.slides[key] for key in slide_keys])
        except Exception as error:
            # Prefect would log it, and its text or its causes may hold a name.
            runner.abort(ServiceError(f"Stopped by {type(error).__name__}: {cause(error)}."))
    record = runner.recorder.record
    write_summary([record], key="spermflow-run")
    if was_cancelled.is_set():
        return Cancelled()
    # The first flow run also answers for what failed before it began.
    problems = record.problems[runner.n_problems_shown :]
    runner.n_problems_shown = len(record.problems)
    return state_for(problems, [runner.recorder.exit_status])


def _is_worth_retrying(_task: Any, _run: Any, state: State) -> bool:
    lasting = {kind.__name__ for kind in NOT_RETRIED}
    return state.name != _FIELDS_FAILED and str(state.data) not in lasting


@task(
    task_run_name="{stage}-{slide_key}",
    retries=len(RETRY_DELAYS_S),
    retry_delay_seconds=RETRY_DELAYS_S,
    retry_condition_fn=_is_worth_retrying,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def run_stage(run_id: str, slide_key: str, stage: str) -> State:
    runner, n_try = _RUNNERS[run_id], task_run.run_count
    try:
        computed, n_failed = runner.try_stage(runner.slides[slide_key], stage_named(stage), n_try)
    except Exception as error:
        runner.errors[slide_key] = error
        if isinstance(error, ServiceError):
            runner.abort(error)
        kind = StoppedError if runner.stop.is_set() else type(error)
    else:
        if n_failed:
            message = f"{counted(n_failed, 'field')} failed. The slide goes on with the rest."
            return Failed(name=_FIELDS_FAILED, message=message)
        return Completed(name="Retried" if n_try > 1 else "Completed" if computed else "Cached")
    # Raised outside the handler, so that no traceback leads back to the real error.
    raise StageError(kind.__name__)


_TASKS = {stage: run_stage.with_options(name=stage.name) for stage in STAGES}
