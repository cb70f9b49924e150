"""What the flow and its tasks look up by a run's id, because Prefect may see only keys."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

from flows.flow_runs import Ending
from flows.progress import RunProgress
from flows.services.owned import ServiceError
from flows.tally import Tally
from flows.workers.mapper import DaskMapper
from flows.workers.needs import NEEDS, PLAIN_CALL_S, PLAIN_FIELD_S, in_usual_fields
from flows.workers.pool import Pool
from tasks.admission import Admission
from tasks.batch import Batch, WholeSlide
from tasks.ingest import Ingested
from tasks.sources import SlideSource
from tasks.work import Job, Slide


@dataclass(repr=False)
class SlideRun:
    """One slide on its way through a flow run."""

    key: str
    source: SlideSource
    rank: int
    """Earlier slides get workers first, so that one is published while the next is computed."""
    ingested: dict[str, Ingested] | None = None
    slide: Slide | None = None
    has_gpu: bool = False
    """As the cluster was when its analysis began."""
    error: Exception | None = None
    """The real error behind the nameless one that Prefect was given."""


@dataclass(repr=False)
class Session:
    job: Job
    admission: Admission
    tally: Tally
    progress: RunProgress
    pool: Pool
    field_timeout_s: float | None
    n_slides: int
    slides: dict[str, SlideRun] = field(default_factory=dict)
    """Those of the current flow run, by key."""
    content_locks: dict[str, threading.Lock] = field(
        default_factory=lambda: defaultdict(threading.Lock)
    )
    task_states: dict[str, Ending] = field(default_factory=dict)
    """By the task run's name, until the server has them."""
    n_slides_ended: int = 0
    n_problems_shown: int = 0
    n_aborted_in_a_row: int = 0
    stop: threading.Event = field(default_factory=threading.Event)

    def abort(self, error: ServiceError) -> None:
        self.tally.cut_short(str(error))
        self.stop.set()

    def mapper(self, one: SlideRun, stage: str, is_retry: bool) -> DaskMapper:
        def on_done(item: object) -> None:
            if isinstance(item, Batch):
                for done in item.stages:
                    self.progress.passed(one.key, done, len(item.works), of=len(one.source.fields))

        return DaskMapper(
            self.pool,
            f"{stage}-{one.key}",
            stage=stage,
            has_gpu=one.has_gpu,
            rank=one.rank,
            is_retry=is_retry,
            timeout_s=self._timeout_s,
            on_done=on_done,
            stop=self.stop,
        )

    def _timeout_s(self, item: object) -> float:
        if isinstance(item, Batch):
            size = sum(max(1, in_usual_fields(one.n_pixels, one.um_per_px)) for one in item.works)
            usual_s = NEEDS[self.job.analysis.engine].timeout_s(size)
            return self.field_timeout_s * size if self.field_timeout_s else usual_s
        n_fields = len(item.slide.images) if isinstance(item, WholeSlide) else 1
        return max(PLAIN_CALL_S + PLAIN_FIELD_S * n_fields, self.field_timeout_s or 0)


SESSIONS: dict[str, Session] = {}
