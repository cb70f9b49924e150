"""Grade: each sperm's defects, and the slide's summary. Too quick to be worth a worker."""

from sperm_core.grade.grade import grade_slide
from sperm_core.grade.results import Grade, SlideSummary
from sperm_core.measure.measurements import Measurements
from tasks.measure import read_measured
from tasks.store.artifacts import Files
from tasks.store.parquet import Row, as_record, decode_rows, encode_rows, schema_of
from tasks.work import Slide, StageRun

_GRADES, _SUMMARY = "grades.parquet", "summary.parquet"


def run(stage: StageRun) -> Files:
    measured = [as_record(Measurements, row) for row in read_measured(stage.slide)]
    grades, summary = grade_slide(measured, stage.slide.job.settings.grade)
    return {
        _GRADES: encode_rows(map(vars, grades), schema_of(Grade)),
        _SUMMARY: encode_rows([vars(summary)], schema_of(SlideSummary)),
    }


def read_graded(slide: Slide) -> tuple[list[Row], Row]:
    """The grades, in the order of the measurements, and the summary."""
    store, artifact = slide.job.store, slide.artifacts["grade"]
    return decode_rows(artifact.read(store, _GRADES)), decode_rows(artifact.read(store, _SUMMARY))[
        0
    ]
