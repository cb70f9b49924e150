"""What a worker does in one call: some fields through some stages, some files, or a slide."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from tasks.mapper import Mapper, attempt
from tasks.store.artifacts import Failure, Files
from tasks.work import FieldWork, Result, Slide

_MOST_FILES_PER_CALL = 16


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
        futures = import_module("tasks.segment").run_together(batch.works)
        return [[attempt(Future.result, future)] for future in futures]
    return [_run_stages(replace(work, in_hand={}), batch.stages) for work in batch.works]


def _run_stages(work: FieldWork, stages: Sequence[str]) -> list[Any]:
    outcomes = []
    for stage in stages:
        outcomes.append(attempt(import_module(f"tasks.{stage}").run_field, work))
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
    return import_module("tasks.grade").run(whole.slide)


@dataclass(frozen=True, repr=False)
class _Sources:
    works: Sequence[Any]


def in_batches(
    mapper: Mapper, function: Callable[[Any], Result], files: Sequence[Any]
) -> Iterator[Result | Failure]:
    """As `mapper(function, files)`, for work that takes less time than a call to a worker."""
    size = max(1, min(len(files) // mapper.n_workers, _MOST_FILES_PER_CALL))
    batches = [_Sources(files[first : first + size]) for first in range(0, len(files), size)]
    for batch, outcomes in zip(batches, mapper(partial(_each, function), batches), strict=True):
        if not isinstance(outcomes, Failure):
            yield from outcomes
        elif len(batch.works) == 1:
            yield outcomes
        else:
            yield from mapper(function, batch.works)


def _each(function: Callable[[Any], Result], batch: _Sources) -> list[Result | Failure]:
    return [attempt(function, file) for file in batch.works]
