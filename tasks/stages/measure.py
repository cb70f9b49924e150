"""Measure: one row per sperm."""

from collections.abc import Iterator
from operator import methodcaller

import pyarrow as pa

from sperm_core.base.sperm import ENGINE, numbered
from sperm_core.measure.measurements import Measurements
from tasks.stages.preprocess import image_of, preprocessed_of
from tasks.stages.untangle import masks_of
from tasks.stages.work import FieldWork, Slide
from tasks.storage.parquet import Row, decode_table, each_row, encode_rows, schema_of
from tasks.storage.threads import overlapped
from tasks.store.artifacts import Artifacts, Files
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

    sperm, _ = masks_of(work)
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


def files(slide: Slide, fields: dict[int, list[Row]]) -> Files:
    rows = [row for index in sorted(fields) for row in fields[index]]
    schema = pa.schema([*_OF_MASK, *schema_of(Measurements)])
    return {_FILE: encode_rows(rows, schema)}


def read_measured(store: Store, artifacts: Artifacts) -> Iterator[Row]:
    """Give the rows in the order of their images, as they are read."""
    parts = artifacts[NAME].parts
    read = methodcaller("read", store, _FILE)
    files = overlapped(store.root, read, parts) if parts else [read(artifacts[NAME])]
    for index, file in enumerate(files):
        for row in each_row(decode_table(file)):
            yield row | {"index": index} if parts else row
