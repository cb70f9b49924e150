"""The two flows that a Prefect worker runs. Nothing that they tell Prefect holds a path."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from prefect import flow, get_run_logger
from prefect.states import Failed, State
from pydantic import Field

from deployments.batches import KEY_PATTERN, delete_batch, load_batch
from deployments.sources_file import VARIABLE, SourcesFile, read_sources_file
from flows.in_flow import run_in_flow
from sperm_core.base.errors import InputError
from tasks.storage.locations import STORAGE_ERRORS
from tasks.store.store import open_store

_ASK = "On the worker, `spermflow-deploy check` says why."


@flow(name="sweep", persist_result=False)
def sweep(
    sources: list[str] | None = None,
    settle_minutes: Annotated[float, Field(ge=0)] | None = None,
    replace: bool = False,
) -> State:
    """Analyse what is new or has changed in the configured sources.

    Args:
        sources: Only these sources. By default all.
        settle_minutes: A slide with a newer file waits. By default as in the sources file.
        replace: Let other settings, a newer spermflow or other images replace published results.
    """
    if (file := _sources_file()) is None:
        return _refused(f"The sources file cannot be used. {_ASK}")
    names = list(dict.fromkeys(sources or file.common.sources))
    minutes = file.common.settle_minutes if settle_minutes is None else settle_minutes
    options = {"settle_s": 60 * minutes, "replace": replace, "scheduler": _scheduler()}
    requests = [
        file.request(file.sources[name], source=name, **options)
        for name in names
        if name in file.sources
    ]
    if not (left_out := [name for name in names if name not in file.sources]):
        return run_in_flow(requests)
    message = f"Wrong or missing in the sources file: {', '.join(left_out)}. {_ASK}"
    get_run_logger().error(message)
    of_the_others = run_in_flow(requests).message if requests else None
    return _refused(" ".join(filter(None, [message, of_the_others])))


@flow(name="batch", persist_result=False)
def batch(request: Annotated[str, Field(pattern=KEY_PATTERN)]) -> State:
    """Analyse one folder or sample sheet. Start it with `spermflow-deploy submit`.

    Args:
        request: The key of a request in the store.
    """
    if (file := _sources_file()) is None:
        return _refused(f"The sources file cannot be used. {_ASK}")
    try:
        store = open_store(file.common.store)
        asked = load_batch(store, request)
    except (InputError, *STORAGE_ERRORS):
        return _refused("The store cannot be read. On the worker, `spermflow status` says why.")
    if asked is None:
        return _refused("The store has no such request: it was finished, or pruned.")
    state = run_in_flow([file.request(asked.source, replace=asked.replace, scheduler=_scheduler())])
    # Otherwise it stays, so that the run can be retried.
    if state.is_completed():
        with suppress(*STORAGE_ERRORS):
            delete_batch(store, request)
    return state


def _sources_file() -> SourcesFile | None:
    """Why it is None may hold a path."""
    try:
        return read_sources_file(Path(os.environ[VARIABLE]))
    except (KeyError, InputError):
        return None


def _scheduler() -> str | None:
    """Give Dask's address. Without one, the run starts its own workers."""
    return os.environ.get("DASK_SCHEDULER_ADDRESS")


def _refused(message: str) -> State:
    return Failed(name="Refused", message=message)
