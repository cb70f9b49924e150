"""Rows as the cells of a spreadsheet."""

import json
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from tasks.store.slides import all_slides
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS

# A list of numbers, such as a centreline, is no use in one cell.
CELL_COLUMNS = {
    name: [column.name for column in schema if column.type != pa.list_(pa.float32())]
    for name, schema in SCHEMAS.items()
}


def sheet_headings(store: Store, ours: Collection[str]) -> dict[str, str]:
    """Name a column for each heading of the slides' sample sheets. One may be `flags`, say."""
    typed = sorted({name for slide in all_slides(store) for name in slide.metadata})
    if "sample_id" in ours:
        typed = [heading for heading in typed if heading != "sample_id"]
    taken, names = {name.casefold() for name in ours}, {}
    for heading in typed:
        name = heading
        while name.casefold() in taken:
            name = f"sheet_{name}"
        taken.add(name.casefold())
        names[heading] = name
    return names


def as_cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return " ".join(value) if isinstance(value, list) else value


def as_csv_cell(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    value = as_cell(value)
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value
