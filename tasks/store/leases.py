"""Keeping runs apart from pruning, and from other work on a whole store.

Each side first writes its lease, and then looks for the other's, so at least one sees the other.
A prune that sees a run steps back. A run that sees a prune waits.
"""

import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from pydantic import BaseModel

from tasks.storage.locations import STORAGE_ERRORS
from tasks.storage.s3 import PATIENCE_S
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.layout import record_path, run_path
from tasks.store.runs import LEASE_S, WATCH, is_gone, process_table, read_run, run_ids
from tasks.store.store import Store

PRUNE_LEASE_S = LEASE_S + PATIENCE_S
"""It outlasts a request to delete that is sent at the last moment, and is tried again and again."""
_POLL_S = 0.5
_LATELY_S = 600

Say = Callable[[str], None]


class _Lease(BaseModel):
    """Also the part of a run's record that matters here."""

    lease_until: float
    state: str = "running"
    pid: int = 0
    process_table: str | None = None

    @property
    def is_held(self) -> bool:
        return self.lease_until > time.time() and not is_gone(self.pid, self.process_table)


def wait_for_pruning(store: Store, on_wait: Say) -> None:
    """Wait for any prune. A run calls it after saving its record, before using the store."""

    def is_pruning() -> bool:
        return any(lease.is_held for lease in store.load_all(store.records(layout.LEASES), _Lease))

    if is_pruning():
        on_wait("Waiting for `spermflow prune` or other work on the whole store to end.")
        while is_pruning():
            time.sleep(_POLL_S)


@contextmanager
def without_runs(
    store: Store, on_wait: Say, make_room: Callable[[], bool] = bool
) -> Iterator[Callable[[], None]]:
    """Wait for live runs, and keep new ones waiting. Call what it yields before each deletion.

    While the disk is too full for the lease, `make_room` is called. It tells if it freed any.
    """
    ended: set[str] = set()
    while True:
        for run_id in _live_runs(store, ended):
            on_wait(f"Waiting for run {run_id} to end.")
            while _is_live(store, run_id):
                time.sleep(_POLL_S)
            ended.update(_for_good([run_id]))
        with ExitStack() as stack:
            try:
                check = stack.enter_context(_held(store))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) and make_room():
                    continue
                raise
            if not _live_runs(store, ended):
                yield check
                return


def _live_runs(store: Store, ended: set[str]) -> list[str]:
    unknown = [run_id for run_id in run_ids(store) if run_id not in ended]
    states = overlapped(store.root, lambda run_id: _is_live(store, run_id), unknown)
    live = [run_id for run_id, is_live in zip(unknown, states, strict=True) if is_live]
    ended.update(_for_good(set(unknown) - set(live)))
    return live


def _for_good(ended: Iterable[str]) -> Iterator[str]:
    return (run_id for run_id in ended if not run_id.endswith(WATCH))


def _is_live(store: Store, run_id: str) -> bool:
    lease = store.load(run_path(run_id), _Lease)
    if lease is None or lease.state != "running":
        return False
    if 0 < time.time() - lease.lease_until < _LATELY_S:
        # The storage may just have been down. A run that outlived that renews its lease at once.
        time.sleep(LEASE_S / 6)
    return read_run(store, run_id).state == "running"


@contextmanager
def _held(store: Store) -> Iterator[Callable[[], None]]:
    path, is_over = record_path(layout.LEASES, f"prune-{secrets.token_hex(6)}"), threading.Event()
    renewed_at = time.time()

    def save(at: float) -> None:
        until = at + PRUNE_LEASE_S
        store.save(path, _Lease(lease_until=until, pid=os.getpid(), process_table=process_table()))

    save(renewed_at)

    def check() -> None:
        if time.time() - renewed_at > LEASE_S:
            raise OSError("the work was held up, and a run may have begun. Give the command again")

    def renew() -> None:
        nonlocal renewed_at
        while not is_over.wait(LEASE_S / 12):
            with suppress(*STORAGE_ERRORS):
                now = time.time()
                save(now)
                check()
                renewed_at = now

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        is_over.set()
        renewer.join()
        store.delete(path)
