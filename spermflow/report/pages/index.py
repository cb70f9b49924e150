"""The worklist: the problems, then the slides. Its script shows a page of each at a time."""

from collections import Counter
from typing import Any

from spermflow.console.words import BASES, STANDINGS, term
from spermflow.report.pages.notes import Contents, Note, Slide, natural_order, notes_on
from spermflow.report.templating import day, percent, render, with_code
from tasks.storage.digests import digest_of
from tasks.storage.parquet import Row

_STAGES = {"look": "Needs a look", "new": "New", "reviewed": "Reviewed", "signed": "Signed"}


def index_page(contents: Contents, reader: str = "") -> bytes:
    slides = contents.slides
    notes = [{note.name: note for note in notes_on(slide)} for slide in slides]
    stages = [_stage(slide, of_slide) for slide, of_slide in zip(slides, notes, strict=True)]
    unusable = [(name, str(error), "") for name, error in contents.unreadable.items()] + [
        (slide.slide_id, note.text, note.action)
        for slide, of_slide in zip(slides, notes, strict=True)
        if (note := of_slide.get("no_sperm"))
    ]
    problems = contents.problems + [
        {"slide_id": name, "field_id": None, "cause": cause, "remedy": remedy, "since": None}
        for name, cause, remedy in unusable
    ]
    counts = Counter(name for of_slide in notes for name in of_slide)
    kinds = {name: note for of_slide in notes for name, note in of_slide.items()}
    names = sorted(kinds, key=lambda name: (not kinds[name].is_serious, name))
    by_id = {slide.slide_id: slide for slide in slides}
    problems = sorted(
        problems,
        key=lambda row: (row["field_id"] is not None, natural_order(row["slide_id"] or "")),
    )
    data = {
        "notes": [_describe(kinds[name], counts[name]) for name in names],
        "bases": [basis.title for basis in BASES.values()] + [""],
        "slides": [
            _slide_line(slide, [names.index(name) for name in of_slide], stage)
            for slide, of_slide, stage in zip(slides, notes, stages, strict=True)
        ],
        "stages": _STAGES,
        "problems": [_problem_line(row, by_id.get(row["slide_id"])) for row in problems],
    }
    return render(
        "index.html",
        digest_of(repr(data), contents.comparisons),
        reader,
        data=data,
        n_at=Counter(stages),
        comparisons=contents.comparisons,
        n_different=counts["other_analysis"],
        bases=sorted({slide.basis for slide in slides if slide.row["percent_normal"] is not None}),
        meanings=[term(_kind_of(kinds[name]), name, slides[0].thresholds) for name in names],
    )


def _kind_of(note: Note) -> str:
    if note.name in STANDINGS:
        return "standing"
    return "sample" if note.is_serious else "slide"


def _stage(slide: Slide, notes: dict[str, Note]) -> str:
    """Say where a slide stands on its way to a signature. Its notes say why it needs a look."""
    has_enough = slide.sample and not slide.sample["n_more_needed"]
    if slide.sample and slide.sample["status"] == "signed" and not slide.is_out_of_date:
        return "signed"
    if notes.keys() - {"named_analysis", "too_few_sperm" if has_enough else ""}:
        return "look"
    return "reviewed" if slide.basis == "reviewed" else "new"


def _describe(note: Note, count: int) -> dict[str, Any]:
    return {"name": note.name, "title": note.title, "isSerious": note.is_serious, "n": count}


def _slide_line(slide: Slide, notes: list[int], stage: str) -> list[Any]:
    """List the cells in the order that index.js names. A slide that is its own sample has none."""
    row, has_figure = slide.row, slide.row["percent_normal"] is not None
    low, high = percent(row["percent_normal_low"]), percent(row["percent_normal_high"])
    return [
        slide.slide_id,
        slide.key,
        *(("", "") if slide.sample_id == slide.slide_id else (slide.sample_id, slide.sample_key)),
        day(row["analysed_at"]) if row["analysed_at"] else "",
        row["n_assessed"],
        percent(row["percent_normal"]),
        f"{low}–{high}" if has_figure else "",
        list(BASES).index(slide.basis) if has_figure else len(BASES),
        notes,
        stage,
        " ".join(filter(None, row["metadata"].values())),
    ]


def _problem_line(row: Row, slide: Slide | None) -> list[str]:
    files = slide.failed_files if slide else {}
    return [
        row["slide_id"] or "",
        slide.key if slide else "",
        files.get(row["field_id"], row["field_id"]) or "the whole slide",
        with_code(row["cause"]),
        with_code(row["remedy"] or ""),
        day(row["since"]) if row["since"] else "",
    ]
