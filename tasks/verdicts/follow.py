"""Bringing the published tables up to date with the verdicts, with no stage run again."""

import time
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from tasks.publishing.read import widened
from tasks.publishing.upgrade import upgrade
from tasks.publishing.write import write_tables
from tasks.storage.locations import STORAGE_ERRORS, Location, cause
from tasks.storage.parquet import decode_table, rows_of
from tasks.storage.threads import overlapped
from tasks.store.analyses import find_analysis, live_analyses, view
from tasks.store.layout import table_path
from tasks.store.leases import Say
from tasks.store.people.tombstones import read_tombstone
from tasks.store.people.verdicts import is_written, pending, short
from tasks.store.slides import SlideRecord, all_slides, is_published, read_slide
from tasks.store.store import Store, open_store
from tasks.store.tables import TABLES
from tasks.verdicts.lock import slide_lock
from tasks.verdicts.overrule import overrule, read_said

_ABANDONED_AFTER_S = 3600


def open_up_to_date(typed: Location | str, warn: Say, analysis: str | None = None) -> Store:
    """Open a store to read its tables. They lag if a reviewer's program was killed."""
    store = open_store(typed)
    try:
        catch_up(store)
    except STORAGE_ERRORS as error:
        warn(f"The tables may lack the latest verdicts, and cannot be written: {cause(error)}.")
    return find_analysis(store, analysis)


def catch_up(store: Store) -> None:
    """Update every slide that has an image with a new verdict. Without one, this reads nothing."""
    marks = {mark: digest for mark, digest in pending(store).items() if _is_due(store, mark)}
    if not marks:
        return
    digests = set(marks.values())
    slide_keys = {
        store.key(record.slide_id)
        for shown in live_analyses(store)
        for record in all_slides(shown)
        if not digests.isdisjoint(map(short, {record.content, *record.digests}))
    }
    follow(store, slide_keys)
    list(overlapped(store.root, store.delete, marks))


def follow(store: Store, slide_keys: Iterable[str]) -> None:
    """Update these slides in each analysis. It may upgrade the store, so no run may call it."""
    upgrade(view(store))
    slide_keys = list(slide_keys)
    for shown in live_analyses(store):
        _follow_in(shown, slide_keys)


def _follow_in(store: Store, slide_keys: Iterable[str]) -> None:
    for slide_key in slide_keys:
        with slide_lock(store, slide_key) as renew:
            record = read_slide(store, slide_key)
            if record is None or read_tombstone(store, slide_key):
                continue
            said = read_said(store, record)
            if said.result_id(record) == record.result_id and is_published(store, record):
                continue
            if tables := _tables_of_one_run(store, record):
                sperm = tables.pop("sperm")
                rows = {name: rows_of(table) for name, table in tables.items()}
                renew()
                followed = overrule(record, sperm, rows, said)
                renew()
                write_tables(store, *followed)


def _is_due(store: Store, mark: str) -> bool:
    """Tell whether a mark's verdicts are written, or never will be."""
    if is_written(store, mark):
        return True
    with suppress(FileNotFoundError):
        marked_at = store.objects.head(mark)["last_modified"]
        return time.time() - marked_at.timestamp() > _ABANDONED_AFTER_S
    return False


def _tables_of_one_run(store: Store, record: SlideRecord) -> dict[str, pa.Table] | None:
    """Read the rows, which a kill may have left with different verdicts.

    Those of two runs are left alone: the run that mends them applies the verdicts.
    """
    key = store.key(record.slide_id)
    try:
        tables = {
            name: widened(name, decode_table(store.read(table_path(name, key)))) for name in TABLES
        }
    except (FileNotFoundError, ValueError):
        return None
    versions = {value.as_py() for table in tables.values() for value in table["result_id"][:1]}
    is_one_run = all(version.startswith(record.engine_result_id) for version in versions)
    n_sperm = sum(filter(None, tables["fields"]["n_sperm"].to_pylist()))
    return tables if is_one_run and n_sperm == len(tables["sperm"]) else None
