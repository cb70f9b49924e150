"""The rows of a sheet by their headings, wherever its header is and however it is spelt."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from unicodedata import normalize

from sperm_core.base.errors import InputError
from tasks.inputs.sheet_cells import UNCLOSED_QUOTE, Table, possible_tables
from tasks.storage.locations import Location, cause

_MOST_FAULTS = 200

Row = dict[str, str]


@dataclass(frozen=True)
class SheetKind:
    name: str
    lists: str
    """What its rows are, in the plural."""
    headings: Mapping[str, str]
    """Our name for each known heading, by the heading as `squeezed` gives it."""
    required: tuple[str, ...]


def sheet_rows(sheet: Location, kind: SheetKind) -> list[tuple[int, Row]]:
    """Read the rows, numbered as a spreadsheet shows them, and without their empty cells."""
    try:
        found = [
            rows
            for table in possible_tables(sheet)
            if (rows := _below_header(table, sheet, kind)) is not None
        ]
    except OSError as error:
        raise InputError(f"Cannot read {sheet}: {cause(error)}. Check its permissions.") from error
    if not found:
        raise InputError(
            f"{sheet} has no header row with the columns {' and '.join(kind.required)}. A "
            f"{kind.name} needs {'both' if len(kind.required) == 2 else 'that'}."
        )
    if sum(map(bool, found)) > 1:
        raise InputError(f"Several worksheets of {sheet} list {kind.lists}. Put them all on one.")
    return max(found, key=len)


def stray_cells(row: Row) -> list[str]:
    """Take the cells under no heading out of a row, and word that as a fault."""
    if stray := row.pop("", None):
        return [f"'{stray}' is under no heading. Name its column, or quote a cell with commas"]
    return []


def refuse_faults(sheet: Location, faults: list[tuple[int, str]]) -> None:
    """Report all of a sheet's faults together, each with its row's number."""
    if faults:
        lines = [f"  row {number}: {fault}." for number, fault in faults[:_MOST_FAULTS]]
        if len(faults) > _MOST_FAULTS:
            lines.append(f"  and {len(faults) - _MOST_FAULTS} more.")
        raise InputError("\n".join([f"Correct {sheet}:", *lines]))


def squeezed(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold().replace("μ", "u"))


def _below_header(table: Table, sheet: Location, kind: SheetKind) -> list[tuple[int, Row]] | None:
    for number, cells in enumerate(table, 1):
        header = [kind.headings.get(squeezed(cell), cell.strip()) for cell in cells]
        if set(kind.required) <= set(header):
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise InputError(f"Row {number} of {sheet} has '{twice[0]}' twice. Rename one.")
            if table[-1] == [UNCLOSED_QUOTE]:
                raise InputError(f'Row {len(table)} of {sheet} opens a " and never closes it.')
            _refuse_misspelt(header, sheet, kind)
            # A heading may be merged over two rows, or be repeated further down.
            below = (row for row in enumerate(table[number:], number + 1) if row[1] != cells)
            return [(at, row) for at, values in below if (row := _named(header, values))]
    return None


def _refuse_misspelt(header: list[str], sheet: Location, kind: SheetKind) -> None:
    """Refuse a heading that would pass for the user's own, and so be ignored."""
    missing = [key for key, name in kind.headings.items() if name not in header]
    for name in header:
        near = get_close_matches(squeezed(name), missing, 1, cutoff=0.75)
        if near and name not in kind.headings.values():
            raise InputError(
                f"The column '{name}' of {sheet} looks like {kind.headings[near[0]]}. Give it that "
                "name, or one less like it."
            )


def _named(header: list[str], cells: list[str]) -> Row:
    """Put cells under no heading under the empty name."""
    names = header + [""] * (len(cells) - len(header))
    plain = (normalize("NFC", cell).replace("\xa0", " ").strip() for cell in cells)
    return {name: cell for name, cell in zip(names, plain, strict=False) if cell}
