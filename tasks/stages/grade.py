"""Grade: the defects of each sperm that counts."""

import pyarrow as pa

from sperm_core.base.sperm import LABELS
from sperm_core.grade.eligibility import Origin
from sperm_core.grade.results import Grade
from sperm_core.measure.measurements import CENTRELINE_COLUMNS, Measurements
from tasks.stages.dedupe import Place, read_best_views
from tasks.stages.measure import read_measured
from tasks.stages.work import Slide
from tasks.storage.parquet import Row, as_record, decode_rows, encode_rows, schema_of
from tasks.store.artifacts import Artifacts, Files
from tasks.store.store import Store

NAME = "grade"
_FILE = "grades.parquet"


def run(slide: Slide, artifacts: Artifacts) -> Files:
    from sperm_core.grade.grade import grade_calibrated

    store = slide.job.store
    duplicates = read_best_views(store, artifacts)
    places, sperm, origins = [], [], []
    for row in read_measured(store, artifacts):
        if place_of(row) not in duplicates:
            places.append(place_of(row))
            sperm.append(as_record(Measurements, row | dict.fromkeys(CENTRELINE_COLUMNS)))
            origins.append(Origin(row["index"], row["mask_source"] == LABELS))
    calibration = slide.job.analysis.calibration
    grades, _ = grade_calibrated(sperm, slide.grade_settings, calibration, origins)
    rows = (
        {"index": index, "sperm_id": sperm_id, **vars(grade)}
        for (index, sperm_id), grade in zip(places, grades, strict=True)
    )
    schema = pa.schema([("index", pa.int64()), ("sperm_id", pa.int64()), *schema_of(Grade)])
    return {_FILE: encode_rows(rows, schema)}


def from_slide(slide: Slide) -> object:
    return slide.grade_settings.model_dump()


def read_grades(store: Store, artifacts: Artifacts) -> dict[Place, Row]:
    """Read the grades. A duplicate has none."""
    return {place_of(row): row for row in decode_rows(artifacts[NAME].read(store, _FILE))}


def place_of(row: Row) -> Place:
    return row["index"], row["sperm_id"]
