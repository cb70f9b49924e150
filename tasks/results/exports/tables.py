"""The three tables as one snapshot: in Parquet, CSV or a workbook."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from sperm_core.base.errors import InputError
from tasks.results.exports.target import Target
from tasks.results.published import published_tables
from tasks.storage.parquet import Row, rows_of, schema_of
from tasks.storage.threads import overlapped
from tasks.store.slides import SlideRecord
from tasks.store.store import Store
from tasks.store.tables import TABLES

Slides = Iterator[SlideRecord]

_NAMES = list(reversed(TABLES))
_SCHEMAS = {name: schema_of(*TABLES[name]) for name in _NAMES}
# A list of numbers, such as a centreline, is no use in one cell.
_HEADERS = {
    name: [column.name for column in schema if column.type != pa.list_(pa.float32())]
    for name, schema in _SCHEMAS.items()
}
_SLIDES_PER_GROUP = 100
_ROWS_PER_SHEET = 1_048_575
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def export_parquet(store: Store, slides: Slides, target: Target) -> None:
    with ExitStack() as stack:
        writers = {}
        for name, schema in _SCHEMAS.items():
            file = stack.enter_context(target.new_file(target.root / f"{name}.parquet"))
            writers[name] = stack.enter_context(pq.ParquetWriter(file, schema, compression="zstd"))
        snapshot = _snapshot(store, slides, target)
        while group := list(islice(snapshot, _SLIDES_PER_GROUP)):
            for name, schema in _SCHEMAS.items():
                # Rows from before an upgrade may lack a column.
                parts = [schema.empty_table(), *(tables[name] for tables in group)]
                joined = pa.concat_tables(parts, promote_options="default")
                writers[name].write_table(joined.select(schema.names).cast(schema))


def export_csv(store: Store, slides: Slides, target: Target) -> None:
    with ExitStack() as stack:
        writers = {}
        for name, header in _HEADERS.items():
            file = stack.enter_context(target.new_file(target.root / f"{name}.csv"))
            # Without the byte order mark Excel garbles accents.
            text = stack.enter_context(file.open("w", encoding="utf-8-sig", newline=""))
            writers[name] = csv.writer(text)
            writers[name].writerow(header)
        for name, row in _rows(store, slides, target):
            writers[name].writerow(_not_a_formula(_flat(row.get(key))) for key in _HEADERS[name])


def export_xlsx(store: Store, slides: Slides, target: Target) -> None:
    book = Workbook(write_only=True)

    def new_sheet(name: str, title: str) -> Any:
        sheet = book.create_sheet(title)
        sheet.freeze_panes = "B2"
        sheet.append(_HEADERS[name])
        return sheet

    sheets, counts = {name: new_sheet(name, name) for name in _NAMES}, dict.fromkeys(_NAMES, 0)
    for name, row in _rows(store, slides, target):
        if counts[name] and counts[name] % _ROWS_PER_SHEET == 0:
            sheets[name] = new_sheet(name, f"{name} {counts[name] // _ROWS_PER_SHEET + 1}")
        sheets[name].append([_cell(sheets[name], _flat(row.get(key))) for key in _HEADERS[name]])
        counts[name] += 1
    with target.new_file(target.root / "spermflow.xlsx") as file:
        book.save(file)


def _snapshot(store: Store, slides: Slides, target: Target) -> Iterator[dict[str, pa.Table]]:
    def read(slide: SlideRecord) -> dict[str, pa.Table] | None:
        try:
            return published_tables(store, slide)
        except InputError as error:
            target.skipped.append(str(error))
            return None

    return filter(None, overlapped(store.root, read, slides))


def _rows(store: Store, slides: Slides, target: Target) -> Iterator[tuple[str, Row]]:
    for tables in _snapshot(store, slides, target):
        yield from ((name, row) for name, table in tables.items() for row in rows_of(table))


def _flat(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return " ".join(value) if isinstance(value, list) else value


def _not_a_formula(value: Any) -> Any:
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value


def _cell(sheet: Any, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub("\ufffd", value))
    cell.data_type = "s"
    return cell
