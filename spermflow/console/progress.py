"""The progress bar of a run."""

from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from spermflow.console.terminal import messages, warn
from tasks.runner.progress import Watcher


class ProgressBar(Watcher):
    """Use it in a `with`. It appears only on a terminal, and only if there is work."""

    def __enter__(self) -> Self:
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
        self._shown = Progress(
            *columns,
            TimeElapsedColumn(),
            console=messages,
            refresh_per_second=2,
            disable=not messages.is_terminal,
        )
        self._bar = self._shown.add_task("", total=100)
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown.live.is_started:
            self._shown.stop()

    def waiting(self, reason: str) -> None:
        warn(reason)

    def working(self, what: str, percent: float) -> None:
        self._shown.update(self._bar, description=what, completed=percent)
        self._shown.start()
