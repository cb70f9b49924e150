"""Giving a published slide another name, or other metadata, without its images."""

from tasks.publishing.history import keep_tables, redescribed, tables_of
from tasks.publishing.read import is_one_result
from tasks.publishing.write import withdraw, write_tables
from tasks.store.analyses import all_analyses
from tasks.store.slides import SlideRecord, read_slide
from tasks.store.store import Store


def add_metadata(
    store: Store, slide_id: str, metadata: dict[str, str], sample_id: str | None
) -> bool | None:
    """Give whether the rows had to be written, or None if the analysis has no whole result."""
    if (stored := read_slide(store, store.key(slide_id))) is None:
        return None
    changes = {"metadata": stored.metadata | metadata, "sample_id": sample_id or stored.sample_id}
    if stored.table_sizes and stored.model_copy(update=changes) == stored:
        return False
    tables = tables_of(store, stored)
    if not is_one_result(tables):
        return None
    return write_tables(store, *redescribed(stored, tables, **changes)) or None


def move_slide(store: Store, earlier: SlideRecord, new_id: str) -> None:
    """Move a slide to the id that a run has just published it under, in history too.

    The run's own record of it goes last, so that a killed run does this again.
    """
    old_key, new_key = store.key(earlier.slide_id), store.key(new_id)
    for shown in [*(other for other in all_analyses(store) if other != store), store]:
        record = read_slide(shown, old_key)
        # History may hold another patient's result under the old name.
        if record is None or not record.good_digests & earlier.good_digests:
            continue
        record, tables = redescribed(record, tables_of(shown, record), slide_id=new_id)
        there = read_slide(shown, new_key)
        if there is None or not there.table_sizes:
            write_tables(shown, record, tables)
        elif not there.has_grades_of(record):
            keep_tables(shown, record, tables, is_replaced=there.analysis_id != record.analysis_id)
        withdraw(shown, old_key)
