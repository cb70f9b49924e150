"""The three tables as one snapshot: in Parquet, CSV or a workbook."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from sperm_core.errors import InputError
from tasks.exports.target import Target
from tasks.published import published_rows, published_slides
from tasks.store.parquet import Row, schema_of
from tasks.store.store import Store
from tasks.store.tables import TABLES

_NAMES = list(reversed(TABLES))
_SCHEMAS = {name: schema_of(*TABLES[name]) for name in _NAMES}
# A list of numbers, such as a centreline, is no use in one cell.
_HEADERS = {
    name: [column.name for column in schema if column.type != pa.list_(pa.float32())]
    for name, schema in _SCHEMAS.items()
}
_ROWS_PER_GROUP = 10_000
_ROWS_PER_SHEET = 1_048_575
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def export_parquet(store: Store, target: Target) -> None:
    with ExitStack() as stack:
        writers = {}
        for name, schema in _SCHEMAS.items():
            file = stack.enter_context(target.new_file(target.root / f"{name}.parquet"))
            writers[name] = stack.enter_context(pq.ParquetWriter(file, schema, compression="zstd"))
        waiting: dict[str, list[Row]] = {name: [] for name in _NAMES}

        def flush(name: str) -> None:
            writers[name].write_table(pa.Table.from_pylist(waiting[name], _SCHEMAS[name]))
            waiting[name].clear()

        for name, row in _snapshot(store, target):
            waiting[name].append(row)
            if len(waiting[name]) == _ROWS_PER_GROUP:
                flush(name)
        for name in _NAMES:
            flush(name)


def export_csv(store: Store, target: Target) -> None:
    with ExitStack() as stack:
        writers = {}
        for name, header in _HEADERS.items():
            file = stack.enter_context(target.new_file(target.root / f"{name}.csv"))
            # Without the byte order mark Excel garbles accents.
            text = stack.enter_context(file.open("w", encoding="utf-8-sig", newline=""))
            writers[name] = csv.writer(text)
            writers[name].writerow(header)
        for name, row in _snapshot(store, target):
            writers[name].writerow(_not_a_formula(_flat(row.get(key))) for key in _HEADERS[name])


def export_xlsx(store: Store, target: Target) -> None:
    book = Workbook(write_only=True)

    def new_sheet(name: str, title: str) -> Any:
        sheet = book.create_sheet(title)
        sheet.freeze_panes = "B2"
        sheet.append(_HEADERS[name])
        return sheet

    sheets, counts = {name: new_sheet(name, name) for name in _NAMES}, dict.fromkeys(_NAMES, 0)
    for name, row in _snapshot(store, target):
        if counts[name] and counts[name] % _ROWS_PER_SHEET == 0:
            sheets[name] = new_sheet(name, f"{name} {counts[name] // _ROWS_PER_SHEET + 1}")
        sheets[name].append([_cell(sheets[name], _flat(row.get(key))) for key in _HEADERS[name]])
        counts[name] += 1
    with target.new_file(target.root / "spermflow.xlsx") as file:
        book.save(file)


def _snapshot(store: Store, target: Target) -> Iterator[tuple[str, Row]]:
    for slide in published_slides(store):
        try:
            tables = published_rows(store, slide)
        except InputError as error:
            target.skipped.append(str(error))
            continue
        yield from ((name, row) for name, rows in tables.items() for row in rows)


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
