"""On a server that outlives runs, the next run closes the flow runs that a killed one left."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel

from flows.servers.prefect_server import use_given_server
from sperm_core.base.errors import InputError
from tasks.store import layout
from tasks.store.layout import record_path
from tasks.store.runs import read_run
from tasks.store.store import Store

_RECORDING_LAG_S = 60


class _Open(BaseModel):
    """Exists for as long as a run may have unfinished flow runs."""

    run_id: str
    parent_id: str | None
    closed_at: float | None = None
    """The server records tasks late, so one that it had not heard of then may still appear."""


@contextmanager
def flow_runs_open(store: Store, run_id: str, parent_id: str | None) -> Iterator[None]:
    """Note in the store that flow runs are open. Any exception leaves the note there."""
    path = record_path(_folder(store), run_id)
    store.save(path, _Open(run_id=run_id, parent_id=parent_id))
    yield
    store.delete(path)


def close_abandoned(store: Store) -> None:
    """Close what killed runs left open. Prefect is imported only if there is any."""
    if not os.environ.get("PREFECT_API_URL"):
        return
    for path in store.sizes(_folder(store)):
        with suppress(InputError):
            if path.endswith(".json") and (note := store.load(path, _Open)):
                record, now = read_run(store, note.run_id), time.time()
                if record.state == "running" or not _close(note, record.exit_code is None):
                    continue
                if note.closed_at is None:
                    store.save(path, _Open(run_id=note.run_id, parent_id=None, closed_at=now))
                elif now > note.closed_at + _RECORDING_LAG_S:
                    store.delete(path)


def _close(note: _Open, was_killed: bool) -> bool:
    use_given_server()
    import httpx
    from prefect import get_client
    from prefect.runtime import flow_run

    from flows.servers.flow_runs import mark_crashed, named, with_id

    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        mark_crashed(client, named(note.run_id))
        # A parent that was tried again keeps its id, and may be the flow run that we are in.
        if was_killed and note.parent_id not in (None, flow_run.id):
            mark_crashed(client, with_id(note.parent_id or ""))
        return True
    return False


def _folder(store: Store) -> str:
    return f"{layout.OPEN_FLOW_RUNS}/{store.key(os.environ['PREFECT_API_URL'])}"
