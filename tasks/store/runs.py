"""The record of each run: what it was asked, with what software, and how it went."""

import platform
import secrets
import time
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

from pydantic import BaseModel, Field

from sperm_core.errors import InputError
from tasks.store.analysis import STAGES, Analysis
from tasks.store.store import Store

LEASE_S = 60
"""A run that has not saved its record for this long is dead."""

Outcome = Literal["computed", "cached", "failed"]
_PACKAGES = (
    *("spermflow", "torch", "numpy", "scipy", "scikit-image", "scikit-learn", "pillow"),
    *("pyarrow", "zarr", "prefect", "distributed"),
)


class Problem(BaseModel):
    """Something that was not done. Without a field, it is the whole slide."""

    slide_id: str
    field_id: str | None = None
    slide_key: str
    """The slide's name in Prefect and Dask."""
    message: str
    retry_helps: bool = False


def _new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


class RunRecord(BaseModel):
    run_id: str = Field(default_factory=_new_id)
    state: Literal["running", "finished", "aborted"] = "running"
    exit_code: int | None = None
    started_at: str = Field(default_factory=lambda: datetime.now(UTC).isoformat("T", "seconds"))
    duration_s: float = 0
    lease_until: float = 0
    input: str
    um_per_px: float | None
    n_slides: int
    analysis_id: str
    analysis: Analysis
    versions: dict[str, str] = Field(default_factory=_versions)
    stages: dict[str, dict[Outcome, int]] = {
        stage: {"computed": 0, "cached": 0, "failed": 0} for stage in STAGES
    }
    problems: list[Problem] = []
    notes: list[str] = []


def save_run(store: Store, record: RunRecord) -> None:
    record.lease_until = time.time() + LEASE_S
    store.save(f"runs/{record.run_id}.json", record)


def run_ids(store: Store) -> list[str]:
    """Oldest first."""
    names = (path.removeprefix("runs/") for path in store.sizes("runs"))
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))


def read_run(store: Store, run_id: str | None = None) -> RunRecord:
    """The last run, unless one is named."""
    known = run_ids(store)
    if not known:
        raise InputError("The store has had no run yet.")
    if run_id is not None and run_id not in known:
        raise InputError(f"The store has no run '{run_id}'. The latest: {', '.join(known[-5:])}.")
    record = store.load(f"runs/{run_id or known[-1]}.json", RunRecord)
    assert record is not None
    if record.state == "running" and record.lease_until < time.time():
        record.state = "aborted"
    return record
