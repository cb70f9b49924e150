"""Keeping a published result before another takes its place."""

import random
import time
from typing import Any

import pyarrow as pa

from tasks.publishing.problems import start_problems
from tasks.publishing.read import declare_our_columns, has_derived_tables, read_table
from tasks.publishing.write import write_tables
from tasks.store.analyses import earlier_versions, view
from tasks.store.slides import SlideRecord, is_published, read_slide
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS, TABLES

Tables = dict[str, pa.Table]


def keep_in_history(store: Store, record: SlideRecord, is_replaced: bool) -> None:
    """Copy a result under `analyses/`. It can be done again after a kill.

    What is replaced on purpose goes under its `analysis_id`, so that this folder shows the analysis
    as it last was. What merely gets a newer version, as by a correction, goes under a number.
    """
    keep_tables(store, record, tables_of(store, record), is_replaced)


def keep_tables(store: Store, record: SlideRecord, tables: Tables, is_replaced: bool) -> None:
    # A result whose writing was cut short was never published.
    if not len(tables["slides"]) and not (record.table_sizes and any(map(len, tables.values()))):
        return
    if not is_replaced:
        _keep_as_version(store, record, tables)
        return
    history = view(store, record.analysis_id)
    if (there := read_slide(history, store.key(record.slide_id))) and there.table_sizes:
        if there.result_id == record.result_id:
            return
        _keep_as_version(store, there, tables_of(history, there))
    _put(history, record, tables)


def tables_of(store: Store, record: SlideRecord) -> Tables:
    """Read what is left of this very result, even if a file was lost or overwritten."""
    import pyarrow.compute as pc

    key, tables = store.key(record.slide_id), {}
    for name in TABLES:
        table = read_table(store, name, key)
        if table is None:
            table = SCHEMAS[name].empty_table()
        tables[name] = table.filter(pc.starts_with(table["result_id"], record.engine_result_id))
    return tables


def redescribed(record: SlideRecord, tables: Tables, **changes: Any) -> tuple[SlideRecord, Tables]:
    """Give the same result another `slide_id`, `sample_id` or `metadata`."""
    record = record.model_copy(update=changes)
    values = {"slide_id": record.slide_id, "sample_id": record.sample}
    changed = {}
    for name, table in tables.items():
        for column, value in (values | {"metadata": record.metadata}).items():
            if (position := table.schema.get_field_index(column)) >= 0:
                cells = pa.array([value] * len(table), table[column].type)
                table = table.set_column(position, column, cells)
        changed[name] = table
    return record, changed


def _keep_as_version(store: Store, record: SlideRecord, tables: Tables) -> None:
    for place in earlier_versions(store, record.analysis_id):
        there = read_slide(place, store.key(record.slide_id))
        if there is None or not there.table_sizes:
            _put(place, record, tables)
            return
        if there.result_id == record.result_id and is_published(place, there):
            return


def _put(history: Store, record: SlideRecord, tables: Tables) -> None:
    if not has_derived_tables(history):
        start_problems(history)
        declare_our_columns(history)
    while not write_tables(history, record.model_copy(), tables):
        time.sleep(random.random())
