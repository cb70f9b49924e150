"""One stage's pass over one slide, with its fields worked on in parallel.

A worker that has decoded a field takes it through the next stages as well. Their results wait in
`SlideProgress.unsaved` for those stages' turns. Whatever fails on the way is left to its own stage.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from tasks.runner.progress import SlideProgress
from tasks.stages.mapper import Mapper, attempt
from tasks.stages.table import FieldStage
from tasks.stages.work import FieldWork, InMemory
from tasks.store.artifacts import Failure

_MOST_PER_CALL = 4
_CALLS_PER_WORKER = 4
"""For each slide, so that all workers finish it at about the same time."""
_MOST_PER_GPU_CALL = 32
_MOST_PIXELS_PER_CALL = 64_000_000

Stages = Sequence[FieldStage[Any]]


@dataclass(frozen=True, repr=False)
class Batch:
    """What a worker does in one call."""

    works: Sequence[FieldWork]
    stages: Stages
    is_for_gpu: bool = False


def run_fields(
    progress: SlideProgress, stages: Stages, indices: Sequence[int], mapper: Mapper
) -> dict[int, Failure]:
    """Put these images' results of `stages[0]` in `progress.unsaved`, or say why there are none."""
    done = progress.unsaved.setdefault(stages[0], {})
    todo = [progress.slide.work(i, progress.artifacts) for i in indices if i not in done]
    failures: dict[int, Failure] = {}

    def run(batches: list[Batch]) -> None:
        for batch, outcomes in zip(batches, mapper(run_batch, batches), strict=True):
            if isinstance(outcomes, Failure):
                progress.suspects.update(work.index for work in batch.works)
                if len(batch.works) == len(batch.stages) == 1:
                    failures[batch.works[0].index] = outcomes
                continue
            for work, of_field in zip(batch.works, outcomes, strict=True):
                for stage, outcome in zip(stages, of_field, strict=False):
                    if not isinstance(outcome, Failure):
                        progress.unsaved.setdefault(stage, {})[work.index] = outcome
                        progress.on_fields_done(stage, 1)
                    elif stage is stages[0]:
                        failures[work.index] = outcome

    run(_batches([work for work in todo if work.index not in progress.suspects], stages, mapper))
    # When a worker is lost, only taking them apart shows which field and stage were at fault.
    left = [work for work in todo if work.index not in done and work.index not in failures]
    run([Batch([work], stages[:1]) for work in left])
    return failures


def run_batch(batch: Batch) -> list[list[Any]]:
    """Give each field's outcome of each stage, up to the first Failure."""
    # Copies, so that no picture stays in memory once its field is done.
    works = (replace(work, in_memory=InMemory()) for work in batch.works)
    if batch.is_for_gpu and (run_together := batch.stages[0].run_together):
        return [[attempt(Future.result, future)] for future in run_together(list(works))]
    return [_run_stages(work, batch.stages) for work in works]


def _run_stages(work: FieldWork, stages: Stages) -> list[Any]:
    outcomes = []
    for stage in stages:
        outcomes.append(attempt(stage.run_field, work))
        if isinstance(outcomes[-1], Failure):
            break
    return outcomes


def _batches(works: list[FieldWork], stages: Stages, mapper: Mapper) -> list[Batch]:
    is_for_gpu = mapper.has_gpu and stages[0].runs_network
    # A call's time-out is the sum of its fields', so a large one must be worth it.
    if is_for_gpu and works and works[0].job.engine.takes_batches:
        size = min(-(-len(works) // mapper.n_workers), _MOST_PER_GPU_CALL)
    else:
        size = min(len(works) // (_CALLS_PER_WORKER * mapper.n_workers), _MOST_PER_CALL)
    largest = max((work.n_pixels for work in works), default=0)
    size = max(1, min(size, _MOST_PIXELS_PER_CALL // max(largest, 1)))
    # Each worker gets as many calls, of about one size, so that none waits long for the last.
    n_calls = min(-(-len(works) // (size * mapper.n_workers)) * mapper.n_workers, len(works))
    ends = [len(works) * (number + 1) // n_calls for number in range(n_calls)]
    return [Batch(works[start:end], stages, is_for_gpu) for start, end in pairwise([0, *ends])]
