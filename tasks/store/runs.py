"""The record of each run: what it was asked, with what software, and how it went."""

import os
import platform
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from sperm_core.base.errors import InputError
from tasks.storage.digests import digest_of
from tasks.store import layout
from tasks.store.analyses import CURRENT, is_history, name_of, view
from tasks.store.analysis import Analysis
from tasks.store.layout import record_path, run_path
from tasks.store.slides import SlideRecord, all_slides
from tasks.store.store import Store

INTERRUPTED = "Interrupted."
REMOVED = "(a removed slide)"
WATCH = "-watch"
"""Ends the id of a run that takes only some folders of its input, and may begin again."""

LEASE_S = 60
"""A run that has not saved its record for this long is dead."""

Outcome = Literal["computed", "cached", "failed"]
_PACKAGES = (
    *("spermflow", "onnxruntime", "torch", "numpy", "scipy", "scikit-image", "scikit-learn"),
    *("pillow", "pyarrow", "prefect", "distributed"),
)


class Problem(BaseModel):
    """Something that was not done. Without a field, it is the whole slide."""

    slide_id: str
    field_id: str | None = None
    slide_key: str
    """The slide's name in Prefect and Dask."""
    stage: str = ""
    message: str
    retry_helps: bool = False
    is_new: bool = True
    """No earlier run has finished with this failure, of these same files."""

    def describe(self) -> str:
        field = f", field {self.field_id}" if self.field_id else ""
        retry = " Running again may help." if self.retry_helps else ""
        return f"{self.slide_id}{field}: {self.message}{retry}"


def now() -> str:
    return datetime.now(UTC).isoformat("T", "seconds")


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        # PyTorch is optional.
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def process_table() -> str | None:
    """Give what is the same for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest_of(platform.node(), boot, str(Path("/proc/self/ns/pid").readlink()))
    except OSError:
        return None


class RunRecord(BaseModel):
    run_id: str = Field(default_factory=new_run_id)
    state: Literal["running", "finished", "aborted", "refused"] = "running"
    exit_code: int | None = None
    started_at: str = Field(default_factory=now)
    duration_s: float = 0
    lease_until: float = 0
    pid: int = Field(default_factory=os.getpid)
    process_table: str | None = Field(default_factory=lambda: process_table())
    source: str | None = None
    """A deployment's name for the input. Unlike `input`, Prefect may see it."""
    prefix_key: str | None = None
    """Stands for `--prefix`, by which `health` knows the source of other runs."""
    input: str
    um_per_px: float | None
    n_slides: int
    last_delivery: str | None = None
    """When a file of the input last changed."""
    progress: str | None = None
    """Slides done, rate and time left, in words."""
    analysis_name: str = CURRENT
    analysis_id: str | None = None
    analysis: Analysis | None = None
    versions: dict[str, str] = Field(default_factory=lambda: dict(_versions()))
    stages: dict[str, dict[Outcome, int]] = {}
    """How many slides had each outcome in each stage."""
    problems: list[Problem] = []
    notes: list[str] = []
    published: list[str] = []
    """The slides whose tables this run wrote."""
    waiting: list[str] = []
    """The slides that were still being copied."""
    n_removed: int = 0
    """Slides passed over, because `prune --slide` had removed them."""
    about: dict[str, list[str]] = {}
    """For a note or a `slide_id` above, the keys of the ids and folders that it tells of."""

    @property
    def was_interrupted(self) -> bool:
        return INTERRUPTED in self.notes

    @property
    def n_written(self) -> int:
        return self.stages["publish"]["computed"]

    @property
    def n_unchanged(self) -> int:
        return self.stages["publish"]["cached"]

    @property
    def new_problems(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.is_new]


def save_run(store: Store, record: RunRecord) -> None:
    record.lease_until = time.time() + LEASE_S
    store.save(run_path(record.run_id), record)


def run_ids(store: Store) -> list[str]:
    """List the runs, oldest first."""
    return sorted(store.record_keys(layout.RUNS))


def all_runs(store: Store, newest_first: bool = False) -> Iterator[RunRecord]:
    paths = map(run_path, sorted(run_ids(store), reverse=newest_first))
    return store.load_all(paths, RunRecord)


def last_run_id(store: Store) -> str:
    """Find the last run that wrote to the analysis that the store shows."""
    for run in all_runs(store, newest_first=True):
        if is_history(store):
            if run.analysis_id == store.analysis.partition("-")[0]:
                return run.run_id
        elif run.analysis_name == name_of(store):
            return run.run_id
    raise InputError(f"No run has written to the analysis {name_of(store)}.")


def find_run_of(store: Store, slide: SlideRecord) -> RunRecord | None:
    """Find a run with the slide's analysis, for its settings, weights and versions."""
    if slide.run_id and (own := store.load(run_path(slide.run_id), RunRecord)):
        return own
    return next((run for run in all_runs(store) if run.analysis_id == slide.analysis_id), None)


def read_run(store: Store, run_id: str | None = None) -> RunRecord:
    """Read the last run, unless one is named."""
    known = run_ids(store)
    if not known:
        raise InputError("The store has had no run yet.")
    if run_id is not None and run_id not in known:
        raise InputError(f"The store has no run '{run_id}'. The latest: {', '.join(known[-5:])}.")
    record = store.load(run_path(run_id or known[-1]), RunRecord)
    assert record is not None
    if record.state == "running" and _has_died(record):
        # It may have saved for the last time since we read it.
        record = store.load(run_path(record.run_id), RunRecord) or record
        if record.state == "running" and _has_died(record):
            record.state = "aborted"
    return record


def add_unsaved(store: Store, record: RunRecord) -> None:
    """Add the slides that a killed run published after it last saved its record."""
    if record.state == "aborted" and record.exit_code is None:
        store = view(store, record.analysis_name)
        written = (slide.slide_id for slide in all_slides(store) if slide.run_id == record.run_id)
        record.published = sorted({*record.published, *written})
        record.stages["publish"]["computed"] = len(record.published)


def _has_died(record: RunRecord) -> bool:
    return is_gone(record.pid, record.process_table) or record.lease_until < time.time()


def is_gone(pid: int, its_process_table: str | None) -> bool:
    """Tell whether a process is known to have ended. One on another machine never is."""
    if its_process_table and its_process_table == process_table():
        try:
            os.kill(pid, 0)  # Signal 0 only asks whether it exists.
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return False


class _Known(BaseModel):
    digests: list[str] = []


def failure_digest(field_id: str | None, message: str, state_of_files: object) -> str:
    return digest_of(field_id, message, state_of_files)


def read_known_failures(store: Store, slide_key: str) -> set[str]:
    """Read the digests of the failures that finished runs have reported."""
    known = store.load_disposable(record_path(layout.KNOWN_FAILURES, slide_key), _Known)
    return set(known.digests if known else ())


def save_known_failures(
    store: Store, failures: Mapping[str, set[str]], slide_keys_done: Collection[str]
) -> None:
    """Save them by slide key. A failure that has passed is forgotten, and is new if it returns."""
    for key, digests in failures.items():
        if digests != read_known_failures(store, key):
            store.save(record_path(layout.KNOWN_FAILURES, key), _Known(digests=sorted(digests)))
    for key in list(store.record_keys(layout.KNOWN_FAILURES)):
        if key in slide_keys_done and key not in failures:
            store.delete(record_path(layout.KNOWN_FAILURES, key))
