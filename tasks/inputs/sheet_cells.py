"""A sample sheet's cells as the text that Excel shows, whatever the file's form."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from itertools import chain
from typing import Any

import charset_normalizer

from sperm_core.base.errors import InputError
from tasks.storage.locations import Location

SHEET_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
MAX_SHEET_MB = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb2312"]

UNCLOSED_QUOTE, _END = "\ue000", "\ue001"
"""The first stands for the rest of a table, from a row whose quote is never closed."""

Table = list[list[str]]


def possible_tables(sheet: Location) -> Iterator[Table]:
    """Each worksheet, or the text split by each delimiter. The header shows which is meant."""
    with sheet.open("rb") as file:
        if file.seek(0, io.SEEK_END) > MAX_SHEET_MB * 1e6:
            raise InputError(f"{sheet} is over {MAX_SHEET_MB} MB, the limit for a sample sheet.")
        file.seek(0)
        data = file.read()
    if sheet.suffix.lower() == ".xlsx":
        yield from _worksheets(data, sheet)
        return
    decoded = charset_normalizer.from_bytes(data, threshold=1, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise InputError(f"{sheet} is not text. Save it as CSV UTF-8, or as xlsx.")
    yield from (_split(str(decoded), delimiter) for delimiter in ",;\t|")


def _split(text: str, delimiter: str) -> Table:
    table: Table = []
    # The reader takes all that follows an unclosed quote for one cell. A last line shows that.
    lines = chain(io.StringIO(text, newline=""), ["\n", _END])
    with suppress(csv.Error):
        table.extend(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"))
    return table[:-1] if table[-1:] == [[_END]] else [*table[:-1], [UNCLOSED_QUOTE]]


def _worksheets(data: bytes, sheet: Location) -> list[Table]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):
            book, typed = (
                openpyxl.load_workbook(io.BytesIO(data), data_only=x) for x in (True, False)
            )
    except Exception as error:
        raise InputError(f"{sheet} is not a readable xlsx file. Save it again as xlsx.") from error
    pages = [page for page in book.worksheets if page.sheet_state == "visible"]
    for cell in (cell for page in pages for row in page.iter_rows() for cell in row):
        # A formula that was never calculated must not pass for an empty cell.
        formula = typed[cell.parent.title][cell.coordinate].value
        if formula and cell.value is None and cell.data_type == "n":
            cell.value = str(formula)
    return [[[_shown(cell) for cell in row] for row in page.iter_rows()] for page in pages]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        # Excel keeps 007 as the number 7, with the format 000.
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
        return f"{int(value):0{digits}d}"
    return "" if value is None else str(value)
