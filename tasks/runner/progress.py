"""How far a run has come."""

import threading
import time
from collections import defaultdict

from sperm_core.base.wording import counted
from tasks.stages.table import STAGES, Stage

_LEAST_S_FOR_A_RATE = 3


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
        self._has_scans, self._began = has_scans, time.monotonic()
        self._lock = threading.Lock()

    def describe(self) -> str:
        """Say the slides done and, once that is known, the rate and the time left."""
        text = f"{self.n_slides_ended} of {counted(self.n_slides, 'slide')}"
        seconds, share = time.monotonic() - self._began, self.percent / 100
        # Ingest runs ahead of the other stages, and says little of their speed.
        if seconds < _LEAST_S_FOR_A_RATE or not (self.n_slides_ended or share > 0.1):
            return text
        n_done, unit = (self.n_slides, "slides") if self._has_scans else (self._n_fields, "fields")
        per_minute = 60 * share * n_done / seconds
        text += f", {per_minute:,.{0 if per_minute >= 10 else 1}f} {unit} a minute"
        if self.n_slides_ended < self.n_slides:
            text += f", about {_roughly(seconds * (1 - share) / share)} left"
        return text

    def passed(self, slide_key: str, n_in_slide: int, stage: Stage, n_fields: float) -> None:
        """Count so many more of a slide's fields as past a stage. A retry counts none twice."""
        with self._lock:
            gain = min(n_fields, n_in_slide - self._done[slide_key][stage])
            self._done[slide_key][stage] += gain
            self.percent += 100 * gain * stage.share_of_time / self._n_fields
        self._watcher.working(self.describe(), self.percent)

    def slide_ended(self, slide_key: str, n_in_slide: int) -> None:
        for stage in STAGES:
            self.passed(slide_key, n_in_slide, stage, n_in_slide)
        with self._lock:
            del self._done[slide_key]
            self.n_slides_ended += 1
        self._watcher.working(self.describe(), self.percent)


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
