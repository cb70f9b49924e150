"""One stage's pass over one slide, with its fields worked on in parallel.

A worker that has decoded a field takes it through the next stages as well. Their results wait in
`Slide.unsaved` for those stages' turns. Whatever fails on the way is left to its own stage.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from sperm_core.engines.registry import ENGINES
from tasks.stages.mapper import Mapper, attempt
from tasks.stages.work import FieldWork, Slide
from tasks.store.artifacts import Failure, Files

_MOST_PER_CALL = 4
_CALLS_PER_WORKER = 4
"""For each slide, so that all workers finish it at about the same time."""
_MOST_PER_GPU_CALL = 32
_MOST_PIXELS_PER_CALL = 64_000_000


@dataclass(frozen=True, repr=False)
class Batch:
    works: Sequence[FieldWork]
    stages: Sequence[str]
    is_for_gpu: bool = False

    @property
    def n_pixels(self) -> int:
        return sum(work.n_pixels for work in self.works)


def run_batch(batch: Batch) -> list[list[Any]]:
    """For each field, the outcome of each stage up to the first Failure."""
    if batch.is_for_gpu:
        futures = import_module("tasks.stages.segment").run_together(batch.works)
        return [[attempt(Future.result, future)] for future in futures]
    return [_run_stages(replace(work, in_hand={}), batch.stages) for work in batch.works]


def _run_stages(work: FieldWork, stages: Sequence[str]) -> list[Any]:
    outcomes = []
    for stage in stages:
        outcomes.append(attempt(import_module(f"tasks.stages.{stage}").run_field, work))
        if isinstance(outcomes[-1], Failure):
            break
    return outcomes


@dataclass(frozen=True, repr=False)
class WholeSlide:
    slide: Slide

    @property
    def n_pixels(self) -> int:
        return sum(self.slide.n_pixels.get(image.file, 0) for image in self.slide.images)


def grade_whole_slide(whole: WholeSlide) -> Files:
    return import_module("tasks.stages.grade").run(whole.slide)


def run_fields(
    slide: Slide, stages: Sequence[str], indices: Sequence[int], mapper: Mapper
) -> dict[int, Failure]:
    """Put these images' results of `stages[0]` in `slide.unsaved`, or say why there are none."""
    images, done = slide.images, slide.unsaved.setdefault(stages[0], {})
    todo = [slide.work(index, images[index]) for index in indices if index not in done]
    failures: dict[int, Failure] = {}

    def run(batches: list[Batch]) -> None:
        for batch, outcomes in zip(batches, mapper(run_batch, batches), strict=True):
            if not isinstance(outcomes, Failure):
                for work, of_field in zip(batch.works, outcomes, strict=True):
                    for stage, outcome in zip(stages, of_field, strict=False):
                        if not isinstance(outcome, Failure):
                            slide.unsaved.setdefault(stage, {})[work.index] = outcome
                        elif stage == stages[0]:
                            failures[work.index] = outcome
                continue
            slide.suspects.update(work.index for work in batch.works)
            if len(batch.works) == len(batch.stages) == 1:
                failures[batch.works[0].index] = outcomes

    run(_batches([work for work in todo if work.index not in slide.suspects], stages, mapper))
    # When a worker is lost, only taking them apart shows which field and stage were at fault.
    left = [work for work in todo if work.index not in done and work.index not in failures]
    run([Batch([work], stages[:1]) for work in left])
    return failures


def _batches(works: list[FieldWork], stages: Sequence[str], mapper: Mapper) -> list[Batch]:
    is_for_gpu = mapper.has_gpu and stages[0] == "segment"
    # A call's time-out is the sum of its fields', so a large one must be worth it.
    if is_for_gpu and works and ENGINES[works[0].job.analysis.engine].takes_batches:
        size = min(-(-len(works) // mapper.n_workers), _MOST_PER_GPU_CALL)
    else:
        size = min(len(works) // (_CALLS_PER_WORKER * mapper.n_workers), _MOST_PER_CALL)
    largest = max((work.n_pixels for work in works), default=0)
    size = max(1, min(size, _MOST_PIXELS_PER_CALL // max(largest, 1)))
    return [Batch(works[i : i + size], stages, is_for_gpu) for i in range(0, len(works), size)]
