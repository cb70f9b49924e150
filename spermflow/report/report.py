"""Writing the pages. A slide's page is written again only if it would differ."""

import os
from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.progress import track

from sperm_core.base.errors import InputError
from spermflow.console.terminal import messages
from spermflow.report.charts import histograms
from spermflow.report.pictures import FieldPicture, draw_field
from spermflow.report.wording import FLAG_MEANINGS, reasons, verdict
from tasks.results.published import published_fields, published_rows, published_slides
from tasks.storage.digests import digest_of, file_digest
from tasks.storage.locations import Location
from tasks.storage.parquet import Row, decode_rows
from tasks.storage.threads import in_threads
from tasks.store.layout import table_path
from tasks.store.slides import SlideRecord
from tasks.store.store import Store

_PAGES = Environment(
    loader=PackageLoader("spermflow.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters["number"] = lambda value, digits=1: "–" if value is None else f"{value:.{digits}f}"
_PAGES.filters["words"] = lambda name: name.replace("_", " ")
_PAGES.globals |= {"reasons": reasons, "verdict": verdict, "flag_meanings": FLAG_MEANINGS}
_LISTED = (
    *("slide_id", "n_fields", "n_sperm", "n_assessed", "tzi", "flags"),
    *("percent_normal", "percent_normal_low", "percent_normal_high"),
)


def write_report(store: Store) -> tuple[Location, list[str]]:
    """The index page, and a message for each slide that has no page or lacks pictures."""
    pages = in_threads(
        min(os.cpu_count() or 1, 8), partial(_write_slide, store), published_slides(store)
    )
    n_slides = sum(1 for _ in store.records("slides"))
    summaries, problems = [], []
    for summary, problem in track(
        pages, "Writing the report", n_slides, console=messages, transient=True
    ):
        summaries += [summary] if summary else []
        problems += [problem] if problem else []
    index = _PAGES.get_template("index.html").render(slides=summaries, problems=problems)
    store.write("report/index.html", index.encode())
    return store.root / "report" / "index.html", problems


def _write_slide(store: Store, slide: SlideRecord) -> tuple[Row | None, str | None]:
    key = store.key(slide.slide_id)
    folder = f"report/{key}"
    marker = f"{folder}/{digest_of(slide.result_id, _look())}.done"
    problem = None
    if store.size(marker) is None or store.size(f"{folder}/index.html") is None:
        for path in store.sizes(folder):
            store.delete(path)
        try:
            pictures = _write_page(store, slide, folder)
        except InputError as error:
            return None, str(error)
        if n_missing := sum(not picture.has_image for picture in pictures):
            problem = (
                f"{slide.slide_id}: {n_missing} of its images have moved or changed, so the "
                "page shows their masks alone."
            )
        else:
            store.write(marker, b"")
    (summary,) = decode_rows(store.read(table_path("slides", key)))
    return {name: summary[name] for name in _LISTED} | {"key": key}, problem


def _write_page(store: Store, slide: SlideRecord, folder: str) -> list[FieldPicture]:
    tables = published_rows(store, slide)
    pictures = {}
    for number, (field, sperm, shape) in enumerate(published_fields(store, slide), 1):
        rows = [row for row in tables["sperm"] if row["field_id"] == field.field_id]
        picture, jpeg = draw_field(number, field, sperm, rows, shape, slide.um_per_px)
        pictures[field.field_id] = picture
        store.write(f"{folder}/{number}.jpg", jpeg)
    page = _PAGES.get_template("slide.html").render(
        slide=tables["slides"][0],
        fields=tables["fields"],
        pictures=pictures,
        thresholds=slide.thresholds,
        defects=sorted({defect for row in tables["sperm"] for defect in row["defects"]}),
        histograms=histograms([row for row in tables["sperm"] if row["graded"]], slide.thresholds),
    )
    store.write(f"{folder}/index.html", page.encode())
    return list(pictures.values())


@cache
def _look() -> list[str]:
    here = Path(__file__).parent
    return [file_digest(file) for file in sorted([*here.glob("*.py"), *here.glob("templates/*")])]
