"""Writing out `tables/` and `slides/`, which only show what a slide's history says."""

import json

from tasks.publishing.problems import note_failed_fields, problem_files, start_problems
from tasks.publishing.read import OUR_COLUMNS, has_our_columns, stored_columns
from tasks.publishing.samples import refresh_sample
from tasks.storage.parquet import encode_table, table_of
from tasks.store import layout
from tasks.store.analyses import live_analyses, view
from tasks.store.history.versions import History, Tables
from tasks.store.layout import table_path
from tasks.store.people.verdicts import read_verdicts
from tasks.store.slides import SlideRecord
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS, TABLES, with_values
from tasks.verdicts.overrule import judged


def tables_of(history: History, result: SlideRecord) -> Tables:
    tables = history.rows(result) | {"slides": table_of([result.summary], SCHEMAS["slides"])}
    if result.verdicts is not None:
        ids = set(result.verdicts)
        said = read_verdicts(history.store, "overruling", result.good_digests if ids else set())
        tables["sperm"], _ = judged(result, tables["sperm"], [one for one in said if one.id in ids])
    names = {"slide_id": result.slide_id, "slide_key": history.key, "result_id": result.result_id}
    return {name: with_values(table, **names) for name, table in tables.items()}


def write_out(history: History, analyses: list[str]) -> None:
    """Write the slide in these analyses, and its samples wherever it may be missed."""
    store, version = history.store, history.version
    places = [view(store, analysis) for analysis in analyses]
    for shown in places:
        if not (result := history.shown(shown.analysis)):
            for path in files_of(shown, history.key):
                shown.delete(path)
            continue
        if shown.analysis and stored_columns(shown) is None:
            start_tables(shown)
        # Otherwise a named analysis is being run, and the current one's upgrade will write it.
        if has_our_columns(shown):
            _write_result(shown, history, result)
    if not analyses or set(version.samples) - {history.key}:
        places += live_analyses(store)
    for shown in filter(has_our_columns, set(places)):
        for sample_key in version.samples:
            refresh_sample(shown, sample_key)


def start_tables(store: Store) -> None:
    start_problems(store)
    store.save(layout.COLUMNS, OUR_COLUMNS)


def files_of(store: Store, slide_key: str) -> list[str]:
    """List a slide's files in one analysis, in the order of deleting."""
    return [
        layout.slide_path(slide_key),
        # In the reverse order of writing, so that `slides` never has a row without the rest.
        *(table_path(table, slide_key) for table in reversed(TABLES)),
        *problem_files(slide_key),
        layout.record_path(layout.KNOWN_FAILURES, slide_key),
        *store.sizes(layout.report_folder(slide_key)),
        *store.sizes(layout.SAMPLE_PAGES),
        layout.REPORT_INDEX,
    ]


def _write_result(store: Store, history: History, result: SlideRecord) -> None:
    files = {name: encode_table(table) for name, table in tables_of(history, result).items()}
    for name in TABLES:
        store.publish(table_path(name, history.key), files[name])
    copy = result.model_dump() | {"table_sizes": {name: len(data) for name, data in files.items()}}
    store.write(layout.slide_path(history.key), json.dumps(copy).encode())
    note_failed_fields(store, result)
