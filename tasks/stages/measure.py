"""Measure: one row per sperm."""

import pyarrow as pa

from sperm_core.base.sperm import ENGINE
from sperm_core.measure.measure import measure_sperm
from sperm_core.measure.measurements import Measurements
from tasks.stages.untangle import read_masks
from tasks.stages.work import FieldWork, Slide
from tasks.storage.parquet import Row, decode_rows, encode_rows, schema_of
from tasks.store.artifacts import Files
from tasks.store.tables import SpermRow

_FILE = "measurements.parquet"


def run_field(work: FieldWork) -> list[Row]:
    job, in_hand = work.job, work.in_hand.pop("untangle", None)
    sperm, shape = in_hand or read_masks(job.store, work.artifacts["untangle"], work.index)
    return [
        {
            "index": work.index,
            "sperm_id": sperm_id,
            "mask_source": cell.source,
            "confidence": float(cell.confidence) if cell.source == ENGINE else None,
            **vars(measure_sperm(cell, shape, work.um_per_px, job.settings.measure)),
        }
        for sperm_id, cell in enumerate(sperm, 1)
    ]


def files(slide: Slide, fields: dict[int, list[Row]]) -> Files:
    rows = [row for index in sorted(fields) for row in fields[index]]
    schema = schema_of(SpermRow, Measurements).insert(0, pa.field("index", pa.int64()))
    return {_FILE: encode_rows(rows, schema)}


def read_measured(slide: Slide) -> list[Row]:
    return decode_rows(slide.artifacts["measure"].read(slide.job.store, _FILE))
