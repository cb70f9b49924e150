"""The `problems` table: all that is wrong now, whichever run found it.

A slide may have two files. One lists the failed fields of its published result. The other says why
runs could not publish it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tasks.publishing.read import read_all_rows, read_rows, stored_columns, table_keys
from tasks.storage.locations import STORAGE_ERRORS, stored_location
from tasks.storage.names import as_text
from tasks.storage.parquet import Row, encode_rows
from tasks.store import layout
from tasks.store.layout import table_path
from tasks.store.runs import WATCH, Problem, RunRecord, all_runs, now
from tasks.store.slides import SlideRecord, all_slides
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS

_NAME = "problems"
_UNPUBLISHED = "-slide"
_EMPTY = "none"
"""A file without rows. DuckDB cannot read a table that has no file."""
_LAST_SENTENCE = re.compile(r"(.+\.) ([A-Z`].+)", re.DOTALL)


def read_problems(store: Store) -> list[Row]:
    if stored_columns(store):
        rows = list(read_all_rows(store, _NAME))
    else:
        rows = [row for file in _of_format_1(store).values() for row in file]
    return sorted(rows, key=lambda row: (row["slide_id"], row["field_id"] or ""))


def problem_files(slide_key: str) -> list[str]:
    return [table_path(_NAME, key) for key in (slide_key, slide_key + _UNPUBLISHED)]


def is_held_back(store: Store, slide: SlideRecord) -> bool:
    """Tell whether a run could not bring it up to date."""
    return store.size(table_path(_NAME, store.key(slide.slide_id) + _UNPUBLISHED)) is not None


def start_problems(store: Store) -> None:
    """Write the whole table, with today's columns."""
    if stored_columns(store):
        files = {key: read_rows(store, _NAME, key) for key in table_keys(store, _NAME)}
    else:
        files = _of_format_1(store)
    files[_EMPTY] = []
    for key, rows in files.items():
        store.publish(table_path(_NAME, key), encode_rows(rows, SCHEMAS[_NAME]))


def note_failed_fields(store: Store, slide: SlideRecord) -> None:
    key = store.key(slide.slide_id)
    _replace(store, key, read_rows(store, _NAME, key), list(_failed_fields(slide)))


def note_unpublished(
    store: Store, run: RunRecord, met: Mapping[str, str], done: set[str]
) -> list[str]:
    """Add the slides that a run could not publish, and drop those whose cause has gone.

    `met` has the place of each slide that the run found, by its key. `done` are the keys of those
    that it published, or found up to date. Gives the keys of those that came or went.
    """
    found = defaultdict(list)
    for problem in run.problems:
        if problem.field_id is None:
            found[problem.slide_key].append(_of_slide(problem, run, met[problem.slide_key]))
    places = set(map(as_text, met.values()))
    settled = {as_text(met[key]) for key in met.keys() & (done | found.keys())}

    def has_gone(row: Row, key: str) -> bool:
        if row["path"] in settled:
            return True
        if row["path"] is None:
            return key in done or key in found or (key not in met and _is_covered(row, run))
        if row["path"] in places:
            return False
        return _is_covered(row, run) or ((key in done or key in found) and not _exists(row["path"]))

    if _EMPTY not in (listed := table_keys(store, _NAME)):
        store.publish(table_path(_NAME, _EMPTY), encode_rows([], SCHEMAS[_NAME]))
    files = (file for file in listed if file.endswith(_UNPUBLISHED))
    changed = []
    for key in {file.removesuffix(_UNPUBLISHED) for file in files} | found.keys():
        before = read_rows(store, _NAME, key + _UNPUBLISHED)
        staying = [row for row in before if not has_gone(row, key)]
        _replace(store, key + _UNPUBLISHED, before, staying + found.get(key, []))
        changed += [key] if bool(before) != bool(staying or key in found) else []
    return changed


def edit_unpublished(store: Store, edit: Callable[[Row], Row | None]) -> None:
    """Change or drop each row about a whole slide."""
    for key in table_keys(store, _NAME):
        if key.endswith(_UNPUBLISHED):
            before = read_rows(store, _NAME, key)
            _replace(store, key, before, list(filter(None, map(edit, before))))


def _is_covered(row: Row, run: RunRecord) -> bool:
    """Tell whether the run would have found the slide, if it were still there."""
    if run.run_id.endswith(WATCH) and (not row["path"] or _exists(row["path"])):
        return False
    given = as_text(run.input)
    is_below = row["path"] and row["path"].startswith(f"{given.rstrip('/')}/")
    return run.state == "finished" and bool(is_below or row["input"] == given)


def _exists(path: str) -> bool:
    place = stored_location(path)
    with suppress(*STORAGE_ERRORS):
        if isinstance(place, Path):
            return place.exists()
        return any(place.entries()) or place.is_file()
    return True


def _replace(store: Store, key: str, before: list[Row], rows: list[Row]) -> None:
    """Keep the date of each problem that was there before."""
    since = {(row["field_id"], row["cause"]): row["since"] for row in before}
    rows = [
        row | {"since": since.get((row["field_id"], row["cause"]), row["since"])} for row in rows
    ]
    if rows and rows != before:
        store.publish(table_path(_NAME, key), encode_rows(rows, SCHEMAS[_NAME]))
    elif before and not rows:
        store.delete(table_path(_NAME, key))


def _failed_fields(slide: SlideRecord) -> Iterator[Row]:
    for field in slide.fields:
        if field.failure:
            yield {
                "slide_id": slide.slide_id,
                "field_id": field.field_id,
                **_cause_and_remedy(field.failure.message, field.failure.transient),
                "since": now(),
                "path": as_text(field.file),
                "input": None,
            }


def _of_slide(problem: Problem, run: RunRecord, place: str | None) -> Row:
    return {
        "slide_id": problem.slide_id,
        "field_id": None,
        **_cause_and_remedy(problem.message, problem.retry_helps),
        "since": run.started_at,
        "path": place and as_text(place),
        "input": as_text(run.input),
    }


def _cause_and_remedy(message: str, retry_helps: bool) -> Row:
    """Split a message. Where it has a remedy, that is its last sentence."""
    cause, remedy = as_text(message), "Mend this, and run again."
    if retry_helps:
        remedy = "Run the same command again."
    elif sentences := _LAST_SENTENCE.fullmatch(cause):
        cause, remedy = sentences.groups()
    return {"cause": cause, "remedy": remedy, "retry_helps": retry_helps}


def _of_format_1(store: Store) -> dict[str, list[Row]]:
    """Work out each file of the table from the records of slides and runs."""
    files = {
        store.key(slide.slide_id): rows
        for slide in all_slides(store)
        if (rows := list(_failed_fields(slide)))
    }
    failing = set(store.record_keys(layout.KNOWN_FAILURES))
    first_seen: dict[tuple[str, str | None, str], str] = {}
    for run in all_runs(store) if failing else ():
        done = {*map(store.key, run.published), *(p.slide_key for p in run.problems if p.field_id)}
        for key in done:
            files.pop(key + _UNPUBLISHED, None)
        for problem in run.problems:
            row = _of_slide(problem, run, None)
            first_seen.setdefault((problem.slide_id, problem.field_id, row["cause"]), row["since"])
            if problem.field_id is None and problem.slide_key in failing:
                files[problem.slide_key + _UNPUBLISHED] = [row]
    for rows in files.values():
        for row in rows:
            row["since"] = first_seen.get(
                (row["slide_id"], row["field_id"], row["cause"]), row["since"]
            )
    return files
