"""A sheet's cells as the text that Excel shows, whatever the file's form."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from itertools import chain
from typing import Any

from sperm_core.base.errors import InputError
from tasks.storage.locations import Location

SHEET_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx"})
MAX_SHEET_MB = 50
_USUAL_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "gb18030"]
_OTHER_ENCODINGS = ["cp1250", "cp1251", "cp932", "big5hkscs", "mac-roman"]
_SURE = 0.13
"""A Russian word scores about 0.2 in its code page. No word of ours did above 0.12 in another."""

UNCLOSED_QUOTE, _END = "\ue000", "\ue001"
"""The first stands for the rest of a table, from a row whose quote is never closed."""

Table = list[list[str]]


def possible_tables(sheet: Location) -> Iterator[Table]:
    """Yield each worksheet, or the text split by each delimiter. The header shows the right one."""
    with sheet.open("rb") as file:
        if file.seek(0, io.SEEK_END) > MAX_SHEET_MB * 1e6:
            raise InputError(f"{sheet} is over {MAX_SHEET_MB} MB, the limit for a sheet.")
        file.seek(0)
        data = file.read()
    if sheet.suffix.lower() == ".xlsx":
        yield from _worksheets(data, sheet)
        return
    text = _decoded(data, sheet)
    yield from (_split(text, delimiter) for delimiter in ",;\t|")


def _decoded(data: bytes, sheet: Location) -> str:
    import chardet

    # Headings and paths are English in any lab's sheet, and would outvote its few names.
    words = [word for word in re.findall(rb"[@-\xff]+", data) if not word.isascii()]
    guess = chardet.detect(
        data if b"\0" in data else b" ".join([*dict.fromkeys(words), b""]),
        include_encodings=[*_USUAL_ENCODINGS, "utf-16-le", "utf-16-be", *_OTHER_ENCODINGS],
        no_match_encoding=None,
        compat_names=False,
    )
    with suppress(UnicodeDecodeError):
        if encoding := guess["encoding"]:
            text = data.decode(encoding)
            is_sure = encoding in _USUAL_ENCODINGS or guess["confidence"] > _SURE
            if is_sure or text == data.decode("cp1252"):
                return text
    raise InputError(
        f"The encoding of {sheet} is not certain, so names could be misread. Save it as CSV UTF-8, "
        "or as xlsx."
    )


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
    return [_worksheet(page) for page in pages]


def _worksheet(page: Any) -> Table:
    table = [[_shown(cell) for cell in row] for row in page.iter_rows()]
    # A merged cell shows its value in each of its rows, but only the first holds it.
    for merged in page.merged_cells.ranges:
        for row in table[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = table[merged.min_row - 1][merged.min_col - 1]
    return table


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        # Excel keeps 007 as the number 7, with the format 000.
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
        return f"{int(value):0{digits}d}"
    return "" if value is None else str(value)
