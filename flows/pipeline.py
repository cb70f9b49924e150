"""The Prefect flow: one task per slide and stage, each of which hands its fields to Dask."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed, State

from flows.operators import showing_progress, state_for, write_summary
from flows.servers.flow_runs import Ending
from flows.session import SESSIONS, Session, SlideRun
from sperm_core.base.errors import InputError
from sperm_core.base.wording import counted
from tasks.errors import HeldBackError, RemovedError, ServiceError, StoppedError, TransientError
from tasks.runner import cache
from tasks.stages import ingest
from tasks.stages.publish import publish
from tasks.storage.locations import cause
from tasks.store.analysis import STAGES
from tasks.store.slides import content_digest

SLIDES_PER_FLOW_RUN = 200
_RETRY_DELAYS_S: list[float] = [1, 4]
_MOST_SLIDES_IN_FLIGHT = 16
_MOST_ABORTED_IN_A_ROW = 8
_FIELDS_FAILED = "FieldsFailed"

# The state says as much, and a log line costs the server more than the state does.
logging.getLogger("prefect.task_runs").addFilter(
    lambda line: line.levelno > logging.INFO or not str(line.msg).startswith("Finished in state")
)


class StageError(Exception):
    """Says only what kind of error it stands for. The details, with names, are in the store."""


@flow(name="analyse-slides", flow_run_name="{run_id}", persist_result=False)
def analyse_slides(run_id: str, slide_keys: list[str]) -> State:
    """Each task is one stage of one slide. `spermflow status STORE --run NAME` names the slides."""
    session = SESSIONS[run_id]
    slides = [session.slides[key] for key in slide_keys]
    with showing_progress(session) as was_cancelled:
        try:
            _in_parallel(session, partial(_run_stages, session, STAGES[:1]), slides)
            admitted = [run for run in slides if _admit(session, run)]
            _in_parallel(session, partial(_analyse, session), admitted)
        except Exception as error:
            # Prefect would log it, and its text or its causes may hold a name.
            session.abort(ServiceError(f"Stopped by {type(error).__name__}: {cause(error)}."))
    record = session.recorder.record
    write_summary([record], key="spermflow-run")
    if was_cancelled.is_set():
        return Cancelled()
    # The first flow run also answers for what failed before it began.
    problems = record.problems[session.n_problems_shown :]
    session.n_problems_shown = len(record.problems)
    return state_for(problems, [session.recorder.exit_status])


def _may_pass(_task: Any, _run: Any, state: State) -> bool:
    lasting = {kind.__name__ for kind in (HeldBackError, StoppedError)}
    return state.name != _FIELDS_FAILED and str(state.data) not in lasting


@task(
    task_run_name="{stage}-{slide_key}",
    retries=len(_RETRY_DELAYS_S),
    retry_delay_seconds=_RETRY_DELAYS_S,
    retry_condition_fn=_may_pass,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def run_stage(run_id: str, slide_key: str, stage: str) -> State:
    session, n_try = SESSIONS[run_id], task_run.run_count
    run = session.slides[slide_key]
    try:
        computed, n_failed = _work(session, run, stage, n_try)
    except Exception as error:
        run.error = error
        if isinstance(error, ServiceError):
            session.abort(error)
        kind = StoppedError if session.stop.is_set() else type(error)
    else:
        run.error = None
        n_fields = len(run.source.fields)
        session.progress.passed(slide_key, stage, n_fields, of=n_fields)
        session.recorder.count(stage, "computed" if computed else "cached")
        if n_failed:
            message = f"{counted(n_failed, 'field')} failed. The slide goes on with the rest."
            return Failed(name=_FIELDS_FAILED, message=message)
        return Completed(name="Retried" if n_try > 1 else "Completed" if computed else "Cached")
    # Raised outside the handler, so that no traceback leads back to the real error.
    raise StageError(kind.__name__)


_TASKS = {stage: run_stage.with_options(name=stage) for stage in STAGES}


def _work(session: Session, run: SlideRun, stage: str, n_try: int) -> tuple[bool, int]:
    """Whether anything had to be computed, and how many fields failed in that."""
    job, source, is_last_try = session.job, run.source, n_try > len(_RETRY_DELAYS_S)
    mapper = session.mapper(run, stage, is_retry=n_try > 1)
    if stage == "ingest":
        known = ingest.remembered(job, source)
        run.ingested = ingest.ingest(job, source, mapper, is_last_try)
        read = [file for stem, file in run.ingested.items() if stem not in known]
        fields = [field for file in read for field in file.fields]
        return bool(read), sum(bool(field.failure or field.labels_failure) for field in fields)
    assert run.slide is not None
    slide = run.slide
    if stage == "publish":
        result, was_written = publish(slide)
        session.recorder.slide_done(source.slide_id, slide, result, was_written)
        return was_written, 0
    if cached := cache.find_cached(slide, stage):
        slide.artifacts[stage] = cached
        return False, 0
    failed_before = {index for artifact in slide.artifacts.values() for index in artifact.failures}
    slide.artifacts[stage] = cache.compute(slide, stage, mapper, is_last_try)
    return True, len(slide.artifacts[stage].failures.keys() - failed_before)


def _admit(session: Session, run: SlideRun) -> bool:
    ingested, run.ingested = run.ingested, None
    if ingested is not None and not session.stop.is_set():
        try:
            run.slide = session.admission.admit(run.source, ingested)
        except RemovedError:
            session.recorder.removed()
        except Exception as error:
            _report(session, run, "publish", error)
    if run.slide is None:
        _end(session, run)
    return run.slide is not None


def _analyse(session: Session, run: SlideRun) -> None:
    assert run.slide is not None
    run.has_gpu = session.pool.has_gpu
    # Slides with the same images take turns, so that the second finds the first's artifacts.
    with session.content_locks[content_digest([field.digest for field in run.slide.fields])]:
        _run_stages(session, STAGES[1:], run)
    _end(session, run)


def _end(session: Session, run: SlideRun) -> None:
    run.slide = run.error = None
    if not session.stop.is_set():
        session.n_slides_ended += 1
        session.progress.slide_ended(run.key, len(run.source.fields))


def _run_stages(session: Session, names: tuple[str, ...], run: SlideRun) -> None:
    for stage in names:
        if session.stop.is_set():
            return
        state = _TASKS[stage](session.recorder.record.run_id, run.key, stage, return_state=True)
        session.task_states[f"{stage}-{run.key}"] = Ending.of(state)
        if not state.is_completed() and state.name != _FIELDS_FAILED:
            _report(session, run, stage, run.error or StageError("Prefect gave up"))
            return
    session.n_aborted_in_a_row = 0


def _report(session: Session, run: SlideRun, stage: str, error: Exception) -> None:
    if isinstance(error, HeldBackError):
        session.recorder.slide_failed(run.source, stage, str(error), error.retry_helps)
    elif isinstance(error, InputError):
        session.recorder.slide_failed(run.source, stage, str(error))
    elif isinstance(error, TransientError):
        session.recorder.slide_failed(run.source, stage, str(error), retry_helps=True)
    elif not session.stop.is_set():
        message = f"{stage} failed with {type(error).__name__}: {cause(error)}."
        session.recorder.slide_failed(run.source, stage, message, retry_helps=True)
        session.recorder.cut_short()
        session.n_aborted_in_a_row += 1
        if session.n_aborted_in_a_row >= _MOST_ABORTED_IN_A_ROW:
            session.abort(ServiceError("Slide after slide failed, so the rest were not tried."))


def _in_parallel(
    session: Session, function: Callable[[SlideRun], None], slides: list[SlideRun]
) -> None:
    """Enough slides are in flight to keep the workers busy, and no more."""
    n_threads = session.pool.n_threads
    n_busy = n_threads["other"] + n_threads["segment"] * session.pool.has_gpu
    with ThreadPoolExecutor(min(n_busy + 1, _MOST_SLIDES_IN_FLIGHT)) as threads:
        for future in [threads.submit(copy_context().run, function, run) for run in slides]:
            future.result()
