"""The Prefect flow: one task per slide and stage, each of which hands its fields to Dask."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Completed, Failed, State

from flows.dask_mapper import StoppedError
from flows.session import SESSIONS, Session
from sperm_core.errors import InputError
from tasks import ingest, stages
from tasks.admission import HeldBackError
from tasks.publish import publish
from tasks.store.analysis import STAGES
from tasks.store.slides import content_digest
from tasks.store.store import cause

SLIDES_PER_FLOW_RUN = 200
_RETRY_DELAYS_S: list[float] = [1, 4]


class StageError(Exception):
    """Says only what kind of error it stands for. The details, with names, are in the store."""


@flow(name="analyse-slides", flow_run_name="{run_id}", persist_result=False)
def analyse_slides(run_id: str, slide_keys: list[str]) -> State:
    session = SESSIONS[run_id]
    problems_before = len(session.tally.record.problems)
    _in_parallel(session, partial(_run_stages, run_id, STAGES[:1]), slide_keys)
    admitted = [key for key in slide_keys if key in session.ingested and _admit(session, key)]
    _in_parallel(session, partial(_analyse, run_id), admitted)
    if session.stop.is_set():
        return Failed(name="Interrupted", message="The user ended the run.")
    if n_problems := len(session.tally.record.problems) - problems_before:
        return Failed(name="DoneExcept", message=f"{n_problems} not done. See `spermflow status`.")
    return Completed()


def _may_pass(_task: Any, _run: Any, state: State) -> bool:
    return str(state.data) not in {kind.__name__ for kind in (HeldBackError, StoppedError)}


@task(
    task_run_name="{stage}-{slide_key}",
    retries=len(_RETRY_DELAYS_S),
    retry_delay_seconds=_RETRY_DELAYS_S,
    retry_condition_fn=_may_pass,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def run_stage(run_id: str, slide_key: str, stage: str) -> State:
    session = SESSIONS[run_id]
    try:
        computed = _work(session, slide_key, stage, task_run.run_count > len(_RETRY_DELAYS_S))
    except Exception as error:
        session.errors[slide_key] = error
        kind = StoppedError if session.stop.is_set() else type(error)
    else:
        session.errors.pop(slide_key, None)
        session.tally.count(stage, "computed" if computed else "cached")
        session.progress.reached(slide_key, stage, len(session.sources[slide_key].fields))
        return Completed() if computed else Completed(name="Cached")
    # Raised outside the handler, so that no traceback leads back to the real error.
    raise StageError(kind.__name__)


_TASKS = {stage: run_stage.with_options(name=stage) for stage in STAGES}


def _work(session: Session, key: str, stage: str, is_last_try: bool) -> bool:
    """Whether anything had to be computed."""
    job, source, mapper = session.job, session.sources[key], session.mapper(key, stage)
    if stage == "ingest":
        is_known = len(ingest.remembered(job, source)) == len(source.fields)
        session.ingested[key] = ingest.ingest(job, source, mapper, is_last_try)
        return not is_known
    slide = session.slides[key]
    if stage == "publish":
        result, written = publish(slide)
        session.tally.slide_done(source.slide_id, slide, result)
        return written
    cached = stages.find_cached(slide, stage)
    slide.artifacts[stage] = cached or stages.compute(slide, stage, mapper, is_last_try)
    return cached is None


def _admit(session: Session, key: str) -> bool:
    try:
        session.slides[key] = session.admission.admit(
            session.sources[key], session.ingested.pop(key)
        )
    except Exception as error:
        _report(session, key, "publish", error)
    return key in session.slides


def _analyse(run_id: str, key: str) -> None:
    session = SESSIONS[run_id]
    # Slides with the same images take turns, so that the second finds the first's artifacts.
    with session.content_locks[content_digest([one.digest for one in session.slides[key].fields])]:
        _run_stages(run_id, STAGES[1:], key)
    del session.slides[key]


def _run_stages(run_id: str, names: tuple[str, ...], key: str) -> None:
    session = SESSIONS[run_id]
    for stage in names:
        if session.stop.is_set():
            return
        session.task_runs.append(f"{stage}-{key}")
        if not _TASKS[stage](run_id, key, stage, return_state=True).is_completed():
            _report(session, key, stage, session.errors.pop(key, StageError("Prefect gave up")))
            return


def _report(session: Session, key: str, stage: str, error: Exception) -> None:
    slide_id = session.sources[key].slide_id
    if isinstance(error, HeldBackError):
        session.tally.slide_failed(slide_id, stage, str(error), error.retry_helps)
    elif isinstance(error, InputError):
        session.tally.slide_failed(slide_id, stage, str(error))
    elif not session.stop.is_set():
        message = f"{stage} failed with {type(error).__name__}: {cause(error)}."
        session.tally.slide_failed(slide_id, stage, message, retry_helps=True)
        session.tally.cut_short()


def _in_parallel(session: Session, function: Callable[[str], None], keys: list[str]) -> None:
    """Enough slides are in flight to keep the workers busy, and no more."""
    with ThreadPoolExecutor(session.n_workers + 1) as threads:
        for future in [threads.submit(copy_context().run, function, key) for key in keys]:
            future.result()
