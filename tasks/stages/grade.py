"""Grade: each sperm's defects, and the slide's summary, counting each sperm once."""

from collections import defaultdict

import pyarrow as pa

from sperm_core.base.sperm import LABELS
from sperm_core.grade.grade import grade_slide
from sperm_core.grade.results import Grade, SlideSummary
from sperm_core.measure.measurements import Measurements
from sperm_core.overlap.duplicates import find_duplicates
from sperm_core.overlap.view import View
from tasks.stages.measure import read_measured
from tasks.stages.preprocess import read_shape_and_flags, read_thumbnails
from tasks.stages.work import Slide
from tasks.storage.parquet import Row, as_record, decode_rows, encode_rows, schema_of
from tasks.store.artifacts import Files

NOT_COUNTED: Row = vars(
    Grade(
        graded=False,
        ungraded_reason="duplicate",
        fully_assessed=False,
        defects=(),
        not_assessed=("head", "midpiece", "tail", "cytoplasm"),
    )
)
_GRADES, _SUMMARY = "grades.parquet", "summary.parquet"


def run(slide: Slide) -> Files:
    measured = {(row["index"], row["sperm_id"]): row for row in read_measured(slide)}
    sperm = {place: as_record(Measurements, row) for place, row in measured.items()}
    drawn = {place for place, row in measured.items() if row["mask_source"] == LABELS}
    best_views = _best_views(slide, sperm, drawn)
    counted = [cell for place, cell in sperm.items() if place not in best_views]
    grades, summary = grade_slide(counted, slide.grade_settings)
    each_grade = map(vars, grades)
    rows = [
        NOT_COUNTED | {"best_view": best_views[place]} if place in best_views else next(each_grade)
        for place in sperm
    ]
    schema = schema_of(Grade).append(pa.field("best_view", pa.list_(pa.int64())))
    return {
        _GRADES: encode_rows(rows, schema),
        _SUMMARY: encode_rows([vars(summary)], schema_of(SlideSummary)),
    }


def read_graded(slide: Slide) -> tuple[list[Row], Row]:
    """The grades, in the order of the measurements, and the summary."""
    store, artifact = slide.job.store, slide.artifacts["grade"]
    grades, summary = (decode_rows(artifact.read(store, name)) for name in (_GRADES, _SUMMARY))
    return grades, summary[0]


def _best_views(
    slide: Slide, sperm: dict[tuple[int, int], Measurements], drawn: set[tuple[int, int]]
) -> dict[tuple[int, int], tuple[int, int]]:
    """Both by image index and `sperm_id`."""
    by_image = defaultdict(list)
    for (index, _), cell in sperm.items():
        by_image[index].append(cell)
    views, preprocessed = [], (slide.job.store, slide.artifacts["preprocess"])
    thumbnails = read_thumbnails(*preprocessed, by_image)
    for (index, found), thumbnail in zip(by_image.items(), thumbnails, strict=True):
        shape, _ = read_shape_and_flags(*preprocessed, index)
        by_person = [number for number in range(len(found)) if (index, number + 1) in drawn]
        views.append(View(found, shape, thumbnail, by_person))
    indices = list(by_image)
    return {
        (indices[field], number + 1): (indices[best_field], best + 1)
        for (field, number), (best_field, best) in find_duplicates(views, slide.um_per_px).items()
    }
