"""Running with a progress bar."""

from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from flows.run import run_on_servers
from spermflow.console.terminal import messages, warn
from tasks.runner.progress import Watcher
from tasks.runner.recorder import Recorder
from tasks.runner.request import Request
from tasks.runner.run import run_directly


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


def run_with_bar(request: Request, direct: bool = False) -> Recorder:
    with ProgressBar() as bar:
        return run_directly(request, bar) if direct else run_on_servers(request, bar)
