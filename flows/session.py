"""What the flow and its tasks look up by a run's id, because Prefect may see only keys."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

from flows.cluster.mapper import DaskMapper
from flows.cluster.needs import NEEDS, PLAIN_CALL_S, PLAIN_FIELD_S, in_usual_fields
from flows.cluster.pool import Pool
from flows.progress import RunProgress
from flows.servers.flow_runs import Ending
from tasks.admission.admission import Admission
from tasks.errors import ServiceError
from tasks.inputs.sources import SlideSource
from tasks.runner.fields import Batch, WholeSlide
from tasks.runner.recorder import Recorder
from tasks.stages.ingest import Ingested
from tasks.stages.work import Job, Slide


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
    recorder: Recorder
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
        self.recorder.cut_short(str(error))
        self.stop.set()

    def mapper(self, run: SlideRun, stage: str, is_retry: bool) -> DaskMapper:
        def on_done(item: object) -> None:
            if isinstance(item, Batch):
                for done in item.stages:
                    self.progress.passed(run.key, done, len(item.works), of=len(run.source.fields))

        return DaskMapper(
            self.pool,
            f"{stage}-{run.key}",
            stage=stage,
            has_gpu=run.has_gpu,
            rank=run.rank,
            is_retry=is_retry,
            timeout_s=self._timeout_s,
            on_done=on_done,
            stop=self.stop,
        )

    def _timeout_s(self, item: object) -> float:
        if isinstance(item, Batch):
            size = sum(
                max(1, in_usual_fields(work.n_pixels, work.um_per_px)) for work in item.works
            )
            usual_s = NEEDS[self.job.analysis.engine].timeout_s(size)
            return self.field_timeout_s * size if self.field_timeout_s else usual_s
        n_fields = len(item.slide.images) if isinstance(item, WholeSlide) else 1
        return max(PLAIN_CALL_S + PLAIN_FIELD_S * n_fields, self.field_timeout_s or 0)


SESSIONS: dict[str, Session] = {}
