"""How far a run has come."""

import threading
from collections import defaultdict

from sperm_core.base.wording import counted
from tasks.stages.table import STAGES, Stage


class Watcher:
    """Hears what a run is doing. This one shows nothing."""

    def waiting(self, reason: str) -> None:
        """Hear that the run is held up."""

    def working(self, what: str, percent: float) -> None:
        """Hear how far it is. Any thread may call this."""


class RunProgress:
    """Counts fields, each stage by its share of their time. Safe to use from several threads."""

    def __init__(
        self, n_slides: int, n_fields: int, watcher: Watcher, has_scans: bool = False
    ) -> None:
        self.n_slides, self.n_slides_ended, self.percent = n_slides, 0, 0.0
        self._n_fields, self._watcher = n_fields, watcher
        self._done: dict[str, dict[Stage, float]] = defaultdict(lambda: defaultdict(float))
        self._what = counted(n_slides, "slide") if has_scans else counted(n_fields, "field")
        self._lock = threading.Lock()

    def passed(self, slide_key: str, n_in_slide: int, stage: Stage, n_fields: float) -> None:
        """Count so many more of a slide's fields as past a stage. A retry counts none twice."""
        with self._lock:
            gain = min(n_fields, n_in_slide - self._done[slide_key][stage])
            self._done[slide_key][stage] += gain
            self.percent += 100 * gain * stage.share_of_time / self._n_fields
        self._watcher.working(f"Analysing {self._what}", self.percent)

    def slide_ended(self, slide_key: str, n_in_slide: int) -> None:
        for stage in STAGES:
            self.passed(slide_key, n_in_slide, stage, n_in_slide)
        with self._lock:
            del self._done[slide_key]
            self.n_slides_ended += 1
