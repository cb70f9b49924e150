"""Taking slides from ingest to publish. `flows` does the same, with Prefect's retries and Dask."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from sperm_core.base.errors import InputError
from sperm_core.engines.device import n_cores
from tasks.admission.renames import finish_rename
from tasks.errors import HeldBackError, RemovedError, ServiceError, StoppedError, TransientError
from tasks.inputs.scan_files import is_fetched
from tasks.inputs.sources import SlideSource
from tasks.runner.cache import find_or_compute, work_ahead
from tasks.runner.progress import RunProgress, SlideProgress
from tasks.runner.request import Run
from tasks.runner.sampling import sample_scan
from tasks.stages.ingest import Ingested, ingest, unchanged_files
from tasks.stages.mapper import InProcess, Mapper
from tasks.stages.publish import publish
from tasks.stages.table import INGEST, PUBLISH, STAGES, FieldStage, SlideStage, Stage
from tasks.stages.work import Job
from tasks.storage.copies import MOST_COPIES
from tasks.storage.locations import cause
from tasks.store.slides import content_digest

SLIDES_PER_GROUP = 200
"""A group is ingested, admitted and analysed before the next is begun."""
MOST_SLIDES_AT_ONCE = 16
RETRY_DELAYS_S: list[float] = [1, 4]
NOT_RETRIED = (HeldBackError, StoppedError)
_MOST_ABORTED_IN_A_ROW = 8
_MOST_THREADS = 4
"""A third of a field's work holds Python's lock, so more would gain nothing."""


@dataclass(repr=False)
class SlideRun:
    """One slide on its way. What a step needs is dropped when that step is over."""

    key: str
    source: SlideSource
    rank: int
    """Earlier slides get workers first, so that one is published while the next is computed."""
    ingested: dict[str, Ingested] | None = None
    """From ingest until admission."""
    progress: SlideProgress | None = None
    """From admission until publish."""
    early_ingest: "StageOutcome | None" = None
    """If a head start has ingested and admitted it."""
    ahead: threading.Thread | None = None
    """Works on its fields, from the head start until they are done."""


class StageOutcome(NamedTuple):
    was_computed: bool
    n_fields_failed: int


class Runner:
    """Works in this process. A subclass changes where, through the first three methods."""

    def __init__(self, run: Run, todo: Sequence[SlideSource]) -> None:
        self.run, self.recorder, self.stop = run, run.recorder, threading.Event()
        n_fields = sum(len(source.fields) for source in todo)
        has_scans = any(source.is_scan for source in todo)
        self.progress = RunProgress(len(todo), n_fields, run.watcher, has_scans)
        self._content_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._n_aborted_in_a_row = 0

    def n_slides_at_once(self) -> int:
        return 1

    def mapper(self, slide: SlideRun, stage: Stage, is_retry: bool) -> Mapper:
        n_threads = 1 if slide.source.is_scan else _default_threads(self.run.job)
        return InProcess(self.run.request.workers or n_threads)

    def run_stage(self, slide: SlideRun, stage: Stage) -> Exception | None:
        """Call `try_stage` until it succeeds, or give the error that ended the slide."""
        for n_try in count(1):
            try:
                self.try_stage(slide, stage, n_try)
                break
            except Exception as error:
                is_last = isinstance(error, NOT_RETRIED) or n_try > len(RETRY_DELAYS_S)
                if is_last or self.stop.wait(RETRY_DELAYS_S[n_try - 1]):
                    return error
        return None

    def group(self, sources: Sequence[SlideSource]) -> list[SlideRun]:
        key = self.run.job.store.key
        return [SlideRun(key(source.slide_id), source, rank) for rank, source in enumerate(sources)]

    def head_start(self, slide: SlideRun) -> None:
        """Admit the first slide and begin its fields. `analyse` meets any fault again."""

        def begin_fields(progress: SlideProgress) -> None:
            with suppress(Exception):
                work_ahead(progress, self.mapper(slide, STAGES[1], False))

        with suppress(Exception):
            outcome = self._ingest(slide, self.mapper(slide, INGEST, False), is_last_try=False)
            ingested, slide.ingested = slide.ingested, None
            assert ingested is not None
            slide.progress, slide.early_ingest = self._admitted(slide, ingested), outcome
            slide.ahead = threading.Thread(target=begin_fields, args=[slide.progress], daemon=True)
            slide.ahead.start()

    def analyse(self, group: list[SlideRun]) -> None:
        self._content_locks.clear()
        self._each(partial(self._run_stages, [INGEST]), group)
        # One by one and in order, so that the outcome is repeatable.
        admitted = [slide for slide in group if self._admit(slide)]
        self._each(self._analyse_admitted, admitted)

    def try_stage(self, slide: SlideRun, stage: Stage, n_try: int) -> StageOutcome:
        mapper, is_last_try = self.mapper(slide, stage, n_try > 1), n_try > len(RETRY_DELAYS_S)
        if slide.ahead and stage is not INGEST:
            slide.ahead.join()
        if stage is INGEST and slide.early_ingest:
            outcome = slide.early_ingest
        elif slide.progress is None:
            outcome = self._ingest(slide, mapper, is_last_try)
        elif slide.progress.slide.scan and isinstance(stage, FieldStage):
            is_first = not slide.progress.artifacts
            n_tiles_failed = sample_scan(slide.progress, mapper, is_last_try) if is_first else 0
            outcome = StageOutcome(stage.name in slide.progress.computed_for_tiles, n_tiles_failed)
        elif isinstance(stage, FieldStage | SlideStage):
            n_failed = find_or_compute(slide.progress, stage, mapper, is_last_try)
            outcome = StageOutcome(n_failed is not None, n_failed or 0)
        else:
            run_id = self.recorder.record.run_id
            result, was_written = publish(slide.progress.slide, slide.progress.artifacts, run_id)
            finish_rename(slide.progress.slide)
            self.recorder.slide_done(
                slide.source.slide_id, slide.progress.slide, result, was_written
            )
            outcome = StageOutcome(was_written, 0)
        n_fields = len(slide.source.fields)
        self.progress.passed(slide.key, n_fields, stage, n_fields)
        self.recorder.count(stage, "computed" if outcome.was_computed else "cached")
        return outcome

    def abort(self, error: ServiceError) -> None:
        self.recorder.cut_short(str(error))
        self.stop.set()

    def close(self) -> None:
        """Make all work end soon."""
        self.stop.set()

    def _ingest(self, slide: SlideRun, mapper: Mapper, is_last_try: bool) -> StageOutcome:
        known = unchanged_files(self.run.job, slide.source)
        slide.ingested = ingest(self.run.job, slide.source, mapper, is_last_try)
        read = [file for stem, file in slide.ingested.items() if stem not in known]
        failures = [field.failure or field.labels_failure for file in read for field in file.fields]
        return StageOutcome(bool(read), sum(map(bool, failures)))

    def _admit(self, slide: SlideRun) -> bool:
        ingested, slide.ingested = slide.ingested, None
        if ingested is not None and not self.stop.is_set():
            try:
                slide.progress = self._admitted(slide, ingested)
            except RemovedError:
                self.recorder.removed()
            except Exception as error:
                self._report(slide, PUBLISH, error)
        if slide.progress is None:
            self._end(slide)
        return slide.progress is not None

    def _admitted(self, slide: SlideRun, ingested: dict[str, Ingested]) -> SlideProgress:
        on_fields_done = partial(self.progress.passed, slide.key, len(slide.source.fields))
        return SlideProgress(self.run.admission.admit(slide.source, ingested), on_fields_done)

    def _analyse_admitted(self, slide: SlideRun) -> None:
        assert slide.progress is not None
        digests = [field.digest for field in slide.progress.slide.fields]
        # Slides with the same images take turns, so that the second finds the first's artifacts.
        with self._content_locks[content_digest(digests)]:
            self._run_stages(STAGES[1:], slide)
        self._end(slide)

    def _end(self, slide: SlideRun) -> None:
        slide.progress = None
        if not self.stop.is_set():
            self.progress.slide_ended(slide.key, len(slide.source.fields))

    def _run_stages(self, stages: Sequence[Stage], slide: SlideRun) -> None:
        for stage in stages:
            if self.stop.is_set():
                return
            if error := self.run_stage(slide, stage):
                self._report(slide, stage, error)
                return
        self._n_aborted_in_a_row = 0

    def _report(self, slide: SlideRun, stage: Stage, error: Exception) -> None:
        failed = partial(self.recorder.slide_failed, slide.source, stage)
        if isinstance(error, HeldBackError):
            failed(str(error), error.retry_helps)
        elif isinstance(error, InputError | TransientError):
            failed(str(error), isinstance(error, TransientError))
        elif not self.stop.is_set():
            failed(f"{stage.name} failed with {type(error).__name__}: {cause(error)}.", True)
            self.recorder.cut_short()
            self._n_aborted_in_a_row += 1
            if self._n_aborted_in_a_row >= _MOST_ABORTED_IN_A_ROW:
                self.abort(ServiceError("Slide after slide failed, so the rest were not tried."))

    def _each(self, function: Callable[[SlideRun], None], slides: list[SlideRun]) -> None:
        if (n_threads := self.n_slides_at_once()) == 1:
            # In this thread, where Ctrl-C lands.
            for slide in slides:
                function(slide)
            return
        with ThreadPoolExecutor(n_threads) as threads:
            try:
                futures = [threads.submit(copy_context().run, function, slide) for slide in slides]
                for future in futures:
                    future.result()
            except KeyboardInterrupt:
                self.close()
                raise


def in_groups(todo: Sequence[SlideSource]) -> Iterator[list[SlideSource]]:
    """A group has so few scans to fetch that their copies last from ingest to the last tile."""
    group: list[SlideSource] = []
    n_fetched = 0
    for source in todo:
        group.append(source)
        n_fetched += source.is_scan and is_fetched(source.location)
        if len(group) == SLIDES_PER_GROUP or n_fetched == MOST_COPIES:
            yield group
            group, n_fetched = [], 0
    if group:
        yield group


def _default_threads(job: Job) -> int:
    uses_all_cores = job.engine.needs(job.settings.segment).gains_from_threads
    return 1 if uses_all_cores else min(n_cores(), _MOST_THREADS)
