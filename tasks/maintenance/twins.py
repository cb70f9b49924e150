"""When a slide is removed, one that had the same images is no longer a duplicate."""

from functools import partial

from sperm_core.grade.results import SlideFlag
from tasks.admission.pointers import point
from tasks.publishing.history import tables_of
from tasks.publishing.read import is_one_result, read_rows
from tasks.publishing.write import write_tables
from tasks.storage.parquet import rows_of
from tasks.store import layout
from tasks.store.analyses import live_analyses
from tasks.store.slides import read_slide
from tasks.store.store import Store
from tasks.verdicts.lock import in_turn


def promote_twin(store: Store, content: str, slide_ids: list[str]) -> None:
    """Make one of these slides the original of that content. It can be done again after a kill."""
    analyses = live_analyses(store)
    twins = [
        (_is_flagged(shown, key), slide_id)
        for slide_id, key in zip(slide_ids, map(store.key, slide_ids), strict=True)
        for shown in analyses
        if (record := read_slide(shown, key)) and record.content == content
    ]
    if not twins:
        return
    # If the removed slide was itself a copy, the original comes first and stays as it is.
    key = store.key(min(twins)[1])
    point(store, layout.record_path(layout.CONTENT_INDEX, content), key)
    for shown in analyses:
        in_turn(store, key, partial(_unflag, shown, key, content))


def _is_flagged(store: Store, key: str) -> bool:
    return any(SlideFlag.DUPLICATE_SLIDE in row["flags"] for row in read_rows(store, "slides", key))


def _unflag(store: Store, key: str, content: str) -> None:
    record = read_slide(store, key)
    if not record or record.content != content:
        return
    tables = tables_of(store, record)
    if is_one_result(tables) and (_is_flagged(store, key) or not record.table_sizes):
        (summary,) = rows_of(tables["slides"])
        summary["flags"] = [flag for flag in summary["flags"] if flag != SlideFlag.DUPLICATE_SLIDE]
        write_tables(store, record, {**tables, "slides": [summary]})
