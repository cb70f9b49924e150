import _thread
import threading
import time

import pytest

from tasks.storage.threads import in_threads


def test_ctrl_c_ends_a_wait_that_it_does_not_wake():
    """Like Ctrl-C on Windows, `interrupt_main` only leaves word for the main thread."""
    may_end, has_ended = threading.Event(), threading.Event()

    def work(_):
        time.sleep(0.1)
        _thread.interrupt_main()
        may_end.wait(30)
        has_ended.set()

    with pytest.raises(KeyboardInterrupt):
        list(in_threads(1, work, [1]))
    assert not has_ended.is_set()
    may_end.set()
