"""Running with a progress bar."""

import threading
from typing import TYPE_CHECKING, Self

from flows.run import run_on_servers
from spermflow.console.terminal import messages, warn
from tasks.runner.progress import Watcher
from tasks.runner.recorder import Recorder
from tasks.runner.request import Request
from tasks.runner.run import run_directly

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBar(Watcher):
    """Use it in a `with`. It appears only on a terminal, and only if there is work."""

    def __enter__(self) -> Self:
        self._shown: Progress | None = None
        self._lock, self._has_ended = threading.Lock(), False
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended = True
        if self._shown:
            self._shown.stop()

    def waiting(self, reason: str) -> None:
        warn(reason)

    def working(self, what: str, percent: float) -> None:
        if messages.is_terminal and not self._has_ended:
            with self._lock:
                self._shown = self._shown or _started_bar()
            self._shown.update(self._shown.task_ids[0], description=what, completed=percent)


def _started_bar() -> "Progress":
    # A run with nothing to do is spared this import.
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, TimeElapsedColumn(), console=messages, refresh_per_second=2)
    bar.add_task("", total=100)
    bar.start()
    return bar


def run_with_bar(request: Request, direct: bool = False) -> Recorder:
    with ProgressBar() as bar:
        return run_directly(request, bar) if direct else run_on_servers(request, bar)
