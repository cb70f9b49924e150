"""What a worker does in one call: a few fields, through one stage or several."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from tasks.mapper import attempt
from tasks.store.artifacts import Failure
from tasks.work import FieldWork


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
