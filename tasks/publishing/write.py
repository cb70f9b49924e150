"""Writing and deleting one slide's result in an analysis, with all that is derived from it."""

from collections.abc import Mapping

import pyarrow as pa

from sperm_core.base.errors import InputError
from tasks.publishing.problems import note_failed_fields, problem_files
from tasks.publishing.read import has_our_columns
from tasks.publishing.samples import join_sample, leave_sample, refresh_sample
from tasks.storage.parquet import Row, encode_rows, encode_table
from tasks.store import layout
from tasks.store.layout import table_path
from tasks.store.slides import SlideRecord, read_slide, save_slide
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS, TABLES


def write_tables(
    store: Store, record: SlideRecord, tables: Mapping[str, list[Row] | pa.Table]
) -> bool:
    """Publish a slide. Give False if another did so meanwhile, so that the tables may be mixed.

    `upgrade` must have been called on the store.
    """
    if not has_our_columns(store):
        raise InputError("The analysis was deleted meanwhile. Run the same command again.")
    files = {
        name: encode_rows(rows, SCHEMAS[name]) if isinstance(rows, list) else encode_table(rows)
        for name, rows in tables.items()
    }
    key = store.key(record.slide_id)
    before = read_slide(store, key)
    # Without its sizes the record says "not published", however the next lines end.
    record.table_sizes = {}
    record.leaving = sorted({before.sample, *before.leaving} - {record.sample}) if before else []
    save_slide(store, record)
    join_sample(store, record)
    for table in TABLES:
        store.publish(table_path(table, key), files[table])
    for sample_id in record.leaving:
        leave_sample(store, sample_id, record.slide_id)
    refresh_sample(store, record.sample)
    note_failed_fields(store, record)
    now = read_slide(store, key)
    if now and now.result_id != record.result_id:
        return False
    record.table_sizes, record.leaving = {name: len(data) for name, data in files.items()}, []
    save_slide(store, record)
    return True


def files_of(store: Store, slide_key: str) -> list[str]:
    """List a slide's files in one analysis, but for its record, in the order of deleting."""
    return [
        # In the reverse order of writing, so that `slides` never has a row without the rest.
        *(table_path(table, slide_key) for table in reversed(TABLES)),
        *problem_files(slide_key),
        layout.record_path(layout.KNOWN_FAILURES, slide_key),
        *store.sizes(layout.report_folder(slide_key)),
        *store.sizes(layout.SAMPLE_PAGES),
        layout.REPORT_INDEX,
    ]


def withdraw(store: Store, slide_key: str) -> None:
    """Take a slide out of one analysis. The record goes last, so that this can be done again."""
    record = read_slide(store, slide_key)
    for path in files_of(store, slide_key):
        store.delete(path)
    if record:
        for sample_id in {record.sample, *record.leaving}:
            leave_sample(store, sample_id, record.slide_id)
        store.delete(layout.slide_path(slide_key))
