"""A stage as a Prefect task. Prefect sees keys, and never a name, in parameters or in errors."""

import logging
from collections.abc import Sequence
from typing import Any, Self, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Completed, Failed, State
from pydantic import BaseModel

from sperm_core.base.wording import counted
from tasks.errors import StoppedError
from tasks.runner.slides import RETRY_DELAYS_S, Outcome, Runner, SlideRun
from tasks.stages.table import STAGES, Stage
from tasks.store.runs import Problem


def _is_worth_logging(line: logging.LogRecord) -> bool:
    """A task's state says how it ended, and a log line costs the server more than that does."""
    is_ours = any(getattr(line, "task_name", None) == stage.name for stage in STAGES)
    return not (is_ours and line.levelno <= logging.INFO and "Finished in state" in str(line.msg))


logging.getLogger("prefect.task_runs").addFilter(_is_worth_logging)


class StageError(Exception):
    """Says only what kind of error it stands for. The details, with names, are in the store."""

    is_final = True


class SlideRef(BaseModel):
    """A slide on its way through the stages. It is valid in the process that made it."""

    key: str
    _slide: SlideRun
    _run: "RunRef"


class RunRef(BaseModel):
    run_id: str
    _runner: Runner
    _n_problems_seen: int = 0
    _endings: dict[str, State] = {}

    @classmethod
    def of(cls, runner: Runner) -> Self:
        run = cls(run_id=runner.recorder.record.run_id)
        run._runner = runner
        return run

    @property
    def runner(self) -> Runner:
        return self._runner

    def refer_to(self, slides: Sequence[SlideRun]) -> list[SlideRef]:
        references = [SlideRef(key=slide.key) for slide in slides]
        for reference, slide in zip(references, slides, strict=True):
            reference._slide, reference._run = slide, self
        return references

    def unseen_problems(self) -> list[Problem]:
        """Give those that no flow run has answered for yet."""
        problems = self._runner.recorder.record.problems[self._n_problems_seen :]
        self._n_problems_seen += len(problems)
        return problems

    def take_endings(self) -> dict[str, State]:
        """Give the last state of each task since the last call, by the task's name."""
        endings, self._endings = self._endings, {}
        return endings


class StageTask(Task[[SlideRef], SlideRef]):
    def __call__(self, *arguments: Any, return_state: bool = False, **options: Any) -> Any:
        """Give the reference. Prefect would give the state, by which a task names its ending."""
        state = super().__call__(*arguments, return_state=True, **options)
        return state if return_state else state.result()


def stage_task(stage: Stage, description: str) -> StageTask:
    def run_stage(slide: SlideRef) -> State:
        runner, name, n_try = slide._run.runner, f"{stage.name}-{slide.key}", task_run.run_count
        try:
            state = _state_of(runner.try_stage(slide._slide, stage, n_try), n_try)
        except Exception as error:
            nameless = StageError((StoppedError if runner.stop.is_set() else type(error)).__name__)
            nameless.is_final = slide._slide.has_ended
        else:
            slide._run._endings[name] = state.model_copy()
            # A new one, so that Prefect can tell which task the next one follows.
            state.data = slide.model_copy()
            return state
        slide._run._endings[name] = Failed()
        # Raised outside the handler, so that no traceback leads back to the real error.
        raise nameless

    run_stage.__name__ = run_stage.__qualname__ = stage.name
    return StageTask(
        cast(Any, run_stage),
        description=description,
        task_run_name=f"{stage.name}-{{slide.key}}",
        retries=len(RETRY_DELAYS_S),
        retry_delay_seconds=RETRY_DELAYS_S,
        retry_condition_fn=lambda _task, _run, state: not getattr(state.data, "is_final", True),
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _state_of(outcome: Outcome, n_try: int) -> State:
    if outcome.n_fields_failed:
        message = f"{counted(outcome.n_fields_failed, 'field')} failed. The slide goes on."
        return Completed(name="FieldsFailed", message=message)
    message = f"Workers spent {outcome.seconds:.1f} s on it." if outcome.seconds else ""
    if n_try > 1 or outcome.was_repeated:
        return Completed(name="Retried", message=message)
    return Completed(name="Completed" if outcome.was_computed else "Cached", message=message)
