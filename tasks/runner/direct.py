"""A run without servers. Threads do a little work, and processes of our own do more."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import psutil

from sperm_core.engines.device import choose_device, n_cores
from tasks.errors import StoppedError
from tasks.inputs.sources import SlideSource
from tasks.processes.child import Child, ChildLostError
from tasks.processes.quick_start import WORKER_ENVIRONMENT
from tasks.runner.request import Run, check_model, is_usual_model
from tasks.runner.slides import MOST_SLIDES_AT_ONCE, Runner, SlideRun, in_groups
from tasks.stages.mapper import Mapper, attempt
from tasks.stages.table import FieldStage, Stage
from tasks.stages.work import Job, Result
from tasks.storage.threads import in_threads
from tasks.store.artifacts import Failure

LEAST_FIELDS_FOR_PROCESSES = 24
"""Each takes a second to start. Threads wait for each other a quarter of the time."""
_SLOWER_START_ON_A_GPU = 5
_FIELDS_PER_SCAN = 200
_MOST_PROCESSES = 16
"""By default. This process writes all that they compute, and would not keep up with more."""
_WORKERS_PER_FEEDER, _MOST_FEEDERS = 3, 4
"""The work around a GPU's networks is a quarter of a field's, and a process does it on one core."""


def analyse_directly(run: Run, todo: list[SlideSource]) -> None:
    if not todo:
        return
    model = run.job.analysis.engine, run.job.settings.segment, run.job.device
    n_workers, n_feeders = count_processes(run.job, todo, run.request.workers)
    runner = ProcessRunner(run, todo, n_workers, n_feeders) if n_workers else Runner(run, todo)
    with closing(runner):
        if not is_usual_model(*model):
            check_model(*model)
        for sources in in_groups(todo):
            runner.analyse(runner.group(sources))


def count_processes(job: Job, todo: Sequence[SlideSource], asked: int | None) -> tuple[int, int]:
    """Give the number of workers and of processes that feed a GPU. Both are 0 if threads do."""
    needs = job.engine.needs(job.settings.segment)
    n_fitting = int(psutil.virtual_memory().total / 2 / needs.worker_bytes)
    n_workers = asked or min(n_cores(), n_fitting, _MOST_PROCESSES)
    n_fields = sum(_FIELDS_PER_SCAN if source.is_scan else len(source.fields) for source in todo)
    if n_fields < LEAST_FIELDS_FOR_PROCESSES or n_workers == 1:
        return 0, 0
    if choose_device(job.device) == "cpu":
        return (0, 0) if needs.gains_from_threads else (n_workers, 0)
    if n_fields < _SLOWER_START_ON_A_GPU * LEAST_FIELDS_FOR_PROCESSES:
        return 0, 0
    if not asked:
        n_workers = n_workers * _WORKERS_PER_FEEDER // (_WORKERS_PER_FEEDER + 1)
    most_feeders = _MOST_FEEDERS if job.engine.takes_batches else 1
    return n_workers, max(1, min(n_workers // _WORKERS_PER_FEEDER, most_feeders))


class ProcessRunner(Runner):
    """With a GPU, the feeders do nothing but segment. This process is one of them."""

    def __init__(
        self, run: Run, todo: Sequence[SlideSource], n_workers: int, n_feeders: int
    ) -> None:
        super().__init__(run, todo)
        job = run.job
        load_model = partial(check_model, job.analysis.engine, job.settings.segment, job.device)
        self._workers = _Team(n_workers, self.stop)
        self._feeders = _Team(n_feeders, self.stop, load_model) if n_feeders else None
        n_fields = sum(len(source.fields) for source in todo)
        # While one slide is finished and another begun, the rest have work for everyone.
        self._n_slides = 2 + 4 * (n_workers + n_feeders) * len(todo) // max(n_fields, 1)

    def n_slides_at_once(self) -> int:
        return min(self._n_slides, MOST_SLIDES_AT_ONCE)

    def mapper(self, slide: SlideRun, stage: Stage, is_retry: bool) -> Mapper:
        takes_whole_tiles = slide.source.is_scan and isinstance(stage, FieldStage)
        if self._feeders and (stage.runs_network or takes_whole_tiles):
            return _OnTeam(self._feeders, has_gpu=True)
        return _OnTeam(self._workers, has_gpu=self._feeders is not None)

    def close(self) -> None:
        super().close()
        for team in filter(None, (self._workers, self._feeders)):
            team.close()


class _Team:
    """Processes that each take one call at a time, so that a crash is that call's own."""

    def __init__(
        self, size: int, stop: threading.Event, load_model: Callable[[], None] | None = None
    ) -> None:
        self.size, self._stop = size, stop
        self._children: list[Child] = []
        self._idle: SimpleQueue[Child | None] = SimpleQueue()
        """None stands for this process."""
        if load_model is None:
            for _ in range(size):
                self._idle.put(self._start())
            return
        self._idle.put(None)
        for _ in range(size - 1):
            joining = self._start(), load_model
            threading.Thread(target=self._join_after, args=joining, daemon=True).start()

    def call(self, function: Callable[[Any], Result], item: Any) -> Result | Failure:
        child = self._idle.get()
        try:
            if self._stop.is_set():
                raise StoppedError
            return child.call(attempt, function, item) if child else attempt(function, item)
        except ChildLostError:
            if self._stop.is_set():
                raise StoppedError from None
            child = self._start()
            return Failure(message="Its worker died, perhaps for lack of memory.", transient=True)
        finally:
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.close()

    def _start(self) -> Child:
        self._children.append(child := Child(WORKER_ENVIRONMENT))
        return child

    def _join_after(self, child: Child, load_model: Callable[[], None]) -> None:
        # One that finds no room on the GPU stays out.
        with suppress(Exception):
            child.call(load_model)
            self._idle.put(child)


@dataclass(frozen=True)
class _OnTeam:
    team: _Team
    has_gpu: bool

    @property
    def n_workers(self) -> int:
        return self.team.size

    def __call__(
        self, function: Callable[[Any], Result], items: Iterable[Any]
    ) -> Iterator[Result | Failure]:
        return in_threads(self.team.size, partial(self.team.call, function), items)
