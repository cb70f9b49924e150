"""Reading from a store what the report says of each slide, sample and problem."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from sperm_core.base.errors import InputError
from spermflow.report.pages.standing import Slide, natural_order
from tasks.publishing.columns import read_rows
from tasks.results.published import incomplete
from tasks.storage.parquet import Row
from tasks.storage.threads import overlapped
from tasks.store.analysis import read_analysis
from tasks.store.runs import read_run, run_ids
from tasks.store.slides import SlideRecord, all_slides
from tasks.store.store import Store


@dataclass
class Contents:
    slides: list[Slide]
    """In the order of their names."""
    samples: dict[str, Row]
    problems: list[Row]
    unreadable: dict[str, InputError]
    """By `slide_id`."""


def read_store(store: Store) -> Contents:
    current, problems = read_analysis(store), _problems(store)
    problems_by_slide = defaultdict(list)
    for problem in problems:
        problems_by_slide[problem["slide_id"]].append(problem)

    by_content, unreadable = defaultdict(list), {}
    for record, slide in overlapped(store.root, partial(_read_slide, store), all_slides(store)):
        if slide:
            by_content[record.content].append(slide)
        # A slide that a run is just adding has no sizes yet.
        elif record.table_sizes:
            unreadable[record.slide_id] = incomplete(record)
    slides = []
    for with_same_images in by_content.values():
        names = sorted((slide.slide_id for slide in with_same_images), key=natural_order)
        for slide in with_same_images:
            slide.same_images = [name for name in names if name != slide.slide_id]
            slide.problems = problems_by_slide[slide.slide_id]
            if current and current.id == slide.row["analysis_id"]:
                slide.settings = current.given
            else:
                slide.differences = []
            slides.append(slide)
    slides.sort(key=lambda slide: (natural_order(slide.slide_id), slide.slide_id))
    samples = {slide.slide_id: _as_sample(slide) for slide in slides}
    return Contents(slides, samples, problems, unreadable)


def _read_slide(store: Store, record: SlideRecord) -> tuple[SlideRecord, Slide | None]:
    key = store.key(record.slide_id)
    if (row := next(iter(read_rows(store, "slides", key)), None)) is None:
        return record, None
    return record, Slide(
        key=key,
        sample_key=store.key(row.get("sample_id") or record.slide_id),
        row=row,
        thresholds=record.thresholds,
        failed_files={field.field_id: field.file_name for field in record.fields if field.failure},
    )


def _as_sample(slide: Slide) -> Row:
    n_more = max(0, slide.thresholds["min_sperm"] - slide.row["n_assessed"])
    return slide.row | {
        "sample_id": slide.slide_id,
        "replicates_agree": None,
        "n_more_needed": n_more,
    }


def _problems(store: Store) -> list[Row]:
    if not run_ids(store):
        raise InputError("The store has no slides yet. Fill it with `spermflow run`.")
    run = read_run(store)
    return [
        problem.model_dump(include={"slide_id", "field_id"})
        | {"cause": problem.message, "remedy": "", "since": run.started_at}
        for problem in run.problems
    ]
