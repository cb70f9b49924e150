"""How far a slide has come, and how far the whole run."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sperm_core.base.wording import counted
from tasks.stages.table import STAGES, Stage
from tasks.stages.work import Slide
from tasks.store.artifacts import Artifact


class Watcher:
    """Hears what a run is doing. This one shows nothing."""

    def waiting(self, reason: str) -> None:
        """Hear that the run is held up."""

    def working(self, what: str, percent: float) -> None:
        """Hear how far it is. Any thread may call this."""


@dataclass(repr=False)
class SlideProgress:
    """All that changes while a slide is analysed."""

    slide: Slide
    on_fields_done: Callable[[Stage, int], None] = lambda stage, n_fields: None
    artifacts: dict[str, Artifact] = field(default_factory=dict)
    unsaved: dict[Stage, dict[int, Any]] = field(default_factory=dict)
    """Results that are in no artifact yet, by the index of their image."""
    suspects: set[int] = field(default_factory=set)
    """The images that were on a worker when it died or hung."""


class RunProgress:
    """Counts fields, each stage by its share of their time. Safe to use from several threads."""

    def __init__(self, n_slides: int, n_fields: int, watcher: Watcher) -> None:
        self.n_slides, self.n_slides_ended, self.percent = n_slides, 0, 0.0
        self._n_fields, self._watcher = n_fields, watcher
        self._done: dict[str, Counter[Stage]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def passed(self, slide_key: str, n_in_slide: int, stage: Stage, n_fields: int) -> None:
        """Count so many more of a slide's fields as past a stage. A retry counts none twice."""
        with self._lock:
            gain = min(n_fields, n_in_slide - self._done[slide_key][stage])
            self._done[slide_key][stage] += gain
            self.percent += 100 * gain * stage.share_of_time / self._n_fields
        self._watcher.working(f"Analysing {counted(self._n_fields, 'field')}", self.percent)

    def slide_ended(self, slide_key: str, n_in_slide: int) -> None:
        for stage in STAGES:
            self.passed(slide_key, n_in_slide, stage, n_in_slide)
        with self._lock:
            del self._done[slide_key]
            self.n_slides_ended += 1
