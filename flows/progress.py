"""The progress bar of a run."""

import threading
from collections import Counter, defaultdict

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from sperm_core.base.wording import counted

messages = Console(stderr=True)

_SHARE_OF_TIME = {
    "ingest": 0.02,
    "preprocess": 0.05,
    "segment": 0.48,
    "untangle": 0.3,
    "measure": 0.15,
    "grade": 0,
    "publish": 0,
}


class RunProgress(Progress):
    """Counts fields, each stage by its rough share of their time."""

    def __init__(self, n_fields: int) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
        super().__init__(
            *columns,
            TimeElapsedColumn(),
            console=messages,
            refresh_per_second=2,
            disable=not messages.is_terminal,
        )
        self._bar = self.add_task("Starting Prefect and Dask", total=n_fields)
        self._n_fields = n_fields
        self._done: dict[str, Counter[str]] = defaultdict(Counter)
        self._done_lock = threading.Lock()

    @property
    def percent(self) -> float:
        return self.tasks[0].percentage

    def passed(self, slide_key: str, stage: str, n_fields: int, of: int) -> None:
        """So many more of a slide's fields are past this stage. A retry adds none beyond `of`."""
        with self._done_lock:
            gain = min(n_fields, of - self._done[slide_key][stage])
            self._done[slide_key][stage] += gain
        text = f"Analysing {counted(self._n_fields, 'field')}"
        self.update(self._bar, advance=gain * _SHARE_OF_TIME[stage], description=text)

    def slide_ended(self, slide_key: str, n_fields: int) -> None:
        for stage in _SHARE_OF_TIME:
            self.passed(slide_key, stage, n_fields, of=n_fields)
        with self._done_lock:
            del self._done[slide_key]
