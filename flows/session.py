"""What the flow and its tasks look up by a run's id, because Prefect may see only keys."""

import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from distributed import Client

from flows.dask_mapper import DaskMapper
from flows.progress import RunProgress
from flows.tally import Tally
from tasks.admission import Admission
from tasks.ingest import Ingested
from tasks.sources import SlideSource
from tasks.work import Job, Slide


@dataclass(repr=False)
class Session:
    """The dictionaries are by slide key."""

    job: Job
    admission: Admission
    tally: Tally
    progress: RunProgress
    client: Client
    n_workers: int
    sources: dict[str, SlideSource]
    ingested: dict[str, dict[str, Ingested]] = field(default_factory=dict)
    slides: dict[str, Slide] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    """The real error behind the nameless one that Prefect was given."""
    task_runs: list[str] = field(default_factory=list)
    stop: threading.Event = field(default_factory=threading.Event)
    content_locks: dict[str, threading.Lock] = field(
        default_factory=lambda: defaultdict(threading.Lock)
    )

    def mapper(self, slide_key: str, stage: str) -> DaskMapper:
        done = itertools.count(1)
        return DaskMapper(
            self.client,
            f"{stage}-{slide_key}",
            most_in_flight=2 * self.n_workers,
            stop=self.stop,
            on_field=lambda: self.progress.reached(slide_key, stage, next(done)),
        )


SESSIONS: dict[str, Session] = {}
