"""Keeping the server's picture true: all that ended has its state, and nothing runs for ever."""

import time
from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.states import Crashed, State

_DRAIN_S = 10
_PAGE = 200
_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED", "CANCELLING"]}}}
_FINISHED = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}}
_DIED = "The process that ran it ended, or lost this server. The next run does what is left."

Filter = dict[str, Any]


def named(run_id: str) -> Filter:
    return {"name": {"any_": [run_id]}}


def with_id(flow_run_id: UUID | str) -> Filter:
    return {"id": {"any_": [str(flow_run_id)]}}


def send_remaining_events(run_id: str) -> None:
    """Prefect starts new senders if there is more to send."""
    # After an outage, only another event makes the sender reconnect and repeat what it holds.
    emit_event("spermflow.run.ended", {"prefect.resource.id": f"spermflow.run.{run_id}"})
    EventsWorker.drain_all(timeout=_DRAIN_S)
    APILogWorker.drain_all(timeout=_DRAIN_S)


def settle_tasks(client: SyncPrefectClient, flow_run_id: UUID, states: Mapping[str, State]) -> None:
    """Task states reach the server late, as events, and a restart loses those that it held.

    Waits as long as they keep arriving, and then ends those that still run. `states` is by name.
    """
    ours = with_id(flow_run_id)
    n_before, deadline = -1, 0.0
    while True:
        query = {"flow_runs": ours, "task_runs": _FINISHED}
        n_recorded = client.request("POST", "/task_runs/count", json=query).json()
        if n_recorded >= len(states):
            return
        if n_recorded > n_before:
            n_before, deadline = n_recorded, time.monotonic() + _DRAIN_S
        elif time.monotonic() > deadline:
            break
        time.sleep(0.1)
    for task in list(_unfinished_tasks(client, ours)):
        client.set_task_run_state(UUID(task["id"]), states.get(task["name"], Crashed()), force=True)


def unfinished(client: SyncPrefectClient, which: Filter) -> list[UUID]:
    query = {"flow_runs": which | _UNFINISHED}
    return [UUID(flow_run["id"]) for flow_run in _pages(client, "/flow_runs/filter", query)]


def mark_crashed(client: SyncPrefectClient, which: Filter) -> None:
    """Mark as crashed those of these flow runs, and of their tasks, that have not ended."""
    for task in list(_unfinished_tasks(client, which)):
        client.set_task_run_state(UUID(task["id"]), Crashed(message=_DIED), force=True)
    for flow_run_id in unfinished(client, which):
        client.set_flow_run_state(flow_run_id, Crashed(message=_DIED), force=True)


def _unfinished_tasks(client: SyncPrefectClient, which: Filter) -> Iterator[dict[str, Any]]:
    return _pages(client, "/task_runs/filter", {"flow_runs": which, "task_runs": _UNFINISHED})


def _pages(client: SyncPrefectClient, path: Any, query: Filter) -> Iterator[dict[str, Any]]:
    offset = 0
    while True:
        page = client.request("POST", path, json=query | {"offset": offset, "limit": _PAGE}).json()
        yield from page
        if len(page) < _PAGE:
            return
        offset += _PAGE
