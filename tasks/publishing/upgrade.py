"""Bringing a store up to this spermflow's format and columns, before it is written to.

Each step can be done again, and an analysis is declared up to date last. So a killed upgrade is
finished by the next one.
"""

from collections.abc import Callable
from functools import partial

from tasks.publishing.problems import start_problems
from tasks.publishing.read import (
    declare_our_columns,
    has_our_columns,
    is_one_result,
    read_table,
    table_keys,
)
from tasks.publishing.samples import join_sample, refresh_sample
from tasks.storage.parquet import encode_table
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.analyses import all_analyses
from tasks.store.layout import table_path
from tasks.store.leases import Say, without_runs
from tasks.store.slides import all_slides, read_slide, save_slide
from tasks.store.store import FORMAT_VERSION, Store, format_of, raise_format
from tasks.store.tables import TABLES


def upgrade(store: Store, on_wait: Say = lambda _: None) -> None:
    """Make the store ready for writing to this analysis. It waits for runs, so no run may call it.

    For a named analysis, the current one's tables are left as they are.
    """
    others = [shown for shown in all_analyses(store) if shown.analysis and shown != store]
    outdated = [shown for shown in (store, *others) if not has_our_columns(shown)]
    filled = [shown for shown in outdated if any(shown.records(layout.SLIDES))]
    if filled or format_of(store) < FORMAT_VERSION:
        on_wait("Upgrading the store. This is done once.")
        with without_runs(store, on_wait) as check:
            # First, since an older spermflow must not write or prune from here on.
            raise_format(store)
            for shown in outdated:
                _upgrade_tables(shown, check)
    else:
        for shown in outdated:
            start_problems(shown)
            declare_our_columns(shown)


def _upgrade_tables(store: Store, check: Callable[[], None]) -> None:
    # Readers take the columns of the first file, and all others must have those. So it goes last.
    keys = sorted({key for table in TABLES for key in table_keys(store, table)}, reverse=True)
    first = {key for table in TABLES for key in table_keys(store, table)[:1]}
    for group in ([key for key in keys if key not in first], sorted(first, reverse=True)):
        for _ in overlapped(store.root, partial(_widen_slide, store), group):
            check()
    samples = {slide.sample for slide in all_slides(store)}
    for _ in overlapped(store.root, partial(refresh_sample, store), samples):
        check()
    start_problems(store)
    declare_our_columns(store)


def _widen_slide(store: Store, key: str) -> None:
    tables, sizes = {}, {}
    for name in TABLES:
        if (table := read_table(store, name, key)) is not None:
            data = encode_table(table)
            store.publish(table_path(name, key), data)
            tables[name], sizes[name] = table, len(data)
    if record := read_slide(store, key):
        join_sample(store, record)
        # The old sizes cannot tell, since a killed upgrade may have rewritten the files.
        if record.table_sizes and len(tables) == len(TABLES) and is_one_result(tables):
            record.table_sizes = sizes
            save_slide(store, record)
