"""Reading the files of the tables, with today's columns whichever release wrote them.

All files of a table must have the same columns: pandas and DuckDB go by the first that they see.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain

import pyarrow as pa
from pydantic import BaseModel

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from tasks.storage.parquet import Row, decode_table, rows_of
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.slides import sample_in_old_sheet
from tasks.store.store import Store
from tasks.store.tables import SCHEMAS


class _Columns(BaseModel):
    tables: dict[str, list[str]]


_OURS = _Columns(tables={name: schema.names for name, schema in SCHEMAS.items()})


def has_derived_tables(store: Store) -> bool:
    """Tell whether `samples` and `problems` are stored. Format 1 had neither."""
    return store.size(layout.COLUMNS) is not None


def has_our_columns(store: Store) -> bool:
    """Raise InputError if the analysis has more, which writing to it would lose."""
    stored = store.load(layout.COLUMNS, _Columns) or _Columns(tables={})
    for table, names in stored.tables.items():
        if unknown := [name for name in names if name not in _OURS.tables.get(table, ())]:
            raise InputError(
                f"A newer spermflow has added {listed(unknown)} to the table `{table}` of this "
                "store. Upgrade spermflow."
            )
    return stored == _OURS


def declare_our_columns(store: Store) -> None:
    store.save(layout.COLUMNS, _OURS)


def read_table(store: Store, name: str, key: str) -> pa.Table | None:
    """Read one file with today's columns, or give None if it is gone or damaged."""
    with suppress(FileNotFoundError, pa.ArrowInvalid):
        return widened(name, decode_table(store.read(layout.table_path(name, key))))
    return None


def read_rows(store: Store, name: str, key: str) -> list[Row]:
    table = read_table(store, name, key)
    return [] if table is None else rows_of(table)


def read_all_rows(store: Store, name: str, keys: Iterable[str] | None = None) -> Iterator[Row]:
    """Read these files of a table, or all of them."""
    keys = table_keys(store, name) if keys is None else keys
    return chain.from_iterable(overlapped(store.root, partial(read_rows, store, name), keys))


def is_one_result(tables: Mapping[str, pa.Table]) -> bool:
    """Tell whether a slide's three tables belong together."""
    results = {value.as_py() for table in tables.values() for value in table["result_id"][:1]}
    # An empty `sperm` file has no result_id to tell its age by.
    n_sperm = sum(filter(None, tables["fields"]["n_sperm"].to_pylist()))
    return len(tables["slides"]) == len(results) == 1 and n_sperm == len(tables["sperm"])


def widened(name: str, table: pa.Table) -> pa.Table:
    """Add the columns that an older spermflow did not have, as nulls."""
    schema = SCHEMAS[name]
    if table.schema.names == schema.names:
        return table
    if name == "slides" and "sample_id" not in table.schema.names:
        samples = [
            sample_in_old_sheet(row["slide_id"], row["metadata"] or {}) or row["slide_id"]
            for row in rows_of(table)
        ]
        table = table.append_column("sample_id", pa.array(samples, pa.string()))
    present = set(table.schema.names)
    columns = [
        table[column.name] if column.name in present else pa.nulls(len(table), column.type)
        for column in schema
    ]
    return pa.table(columns, schema=schema)


def table_keys(store: Store, name: str) -> list[str]:
    """List the files of a table, without what a file manager may have added."""
    files = (path.rpartition("/")[2] for path, _ in store.walk(f"{layout.TABLES}/{name}"))
    return sorted(
        file.removesuffix(".parquet")
        for file in files
        if file.endswith(".parquet") and not file.startswith(".")
    )
