"""Ending a worker's process when its work hangs, since a thread cannot be stopped."""

import faulthandler
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
_deadlines: list[float] = []
_lock = threading.Lock()
_this_thread = threading.local()


@contextmanager
def ending_if_hung(seconds: float) -> Iterator[None]:
    """Set a limit, and let those inside it count. Only for a worker that will be restarted."""
    _this_thread.has_limits = True
    try:
        with time_limit(seconds):
            yield
    finally:
        _this_thread.has_limits = False


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    if not getattr(_this_thread, "has_limits", False):
        yield
        return
    deadline = time.monotonic() + seconds
    with _lock:
        _deadlines.append(deadline)
        _set_timer()
    try:
        yield
    finally:
        with _lock:
            _deadlines.remove(deadline)
            _set_timer()


def _set_timer() -> None:
    """faulthandler's one timer fires even if the hang holds the GIL, and logs where it was."""
    if _deadlines:
        seconds = max(min(_deadlines) - time.monotonic(), 0.001)
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
    else:
        faulthandler.cancel_dump_traceback_later()
