"""Measure: one row per sperm."""

from collections import defaultdict
from collections.abc import Iterator
from operator import methodcaller

import pyarrow as pa

from sperm_core.base.sperm import ENGINE, numbered
from sperm_core.measure.measurements import Measurements
from tasks.stages.preprocess import image_of, preprocessed_of
from tasks.stages.untangle import sperm_of
from tasks.stages.work import FieldWork
from tasks.storage.parquet import Row, decode_table, each_row, encode_rows, schema_of
from tasks.storage.threads import overlapped
from tasks.store.artifacts import Artifacts, Files, Place
from tasks.store.store import Store

NAME = "measure"
_FILE = "measurements.parquet"
_OF_MASK = [
    ("index", pa.int64()),
    ("sperm_id", pa.int64()),
    ("mask_source", pa.string()),
    ("confidence", pa.float64()),
]


def run_field(work: FieldWork) -> list[Row]:
    from sperm_core.measure.measure import measure_field

    sperm = sperm_of(work)
    measured = measure_field(
        sperm, preprocessed_of(work), image_of(work), work.um_per_px, work.job.settings.measure
    )
    return [
        {
            "index": work.index,
            "sperm_id": sperm_id,
            "mask_source": cell.source,
            "confidence": float(cell.confidence) if cell.source == ENGINE else None,
            **vars(measurements),
        }
        for (sperm_id, cell), measurements in zip(numbered(sperm), measured, strict=True)
    ]


def files(fields: dict[int, list[Row]], _um_per_px: float) -> Files:
    rows = [row for index in sorted(fields) for row in fields[index]]
    schema = pa.schema([*_OF_MASK, *schema_of(Measurements)])
    return {_FILE: encode_rows(rows, schema)}


def read_measured(store: Store, artifacts: Artifacts) -> Iterator[Row]:
    """Give the rows in the order of their images, as they are read."""
    artifact = artifacts[NAME]
    if artifact.folder:
        yield from each_row(decode_table(artifact.read(store, _FILE)))
        return
    parts = enumerate(overlapped(store.root, methodcaller("read", store, _FILE), artifact.parts))
    unread: dict[Place, list[Row]] = defaultdict(list)
    last_read = -1
    for index in range(len(artifact.places or artifact.parts)):
        place = artifact.place_of(index)
        while last_read < place[0]:
            last_read, file = next(parts)
            for row in each_row(decode_table(file)):
                unread[last_read, row["index"]].append(row)
        yield from (row | {"index": index} for row in unread.pop(place, ()))
