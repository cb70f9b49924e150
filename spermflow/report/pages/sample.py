"""A sample's page: one sheet of paper, to sign and file. It needs no other file."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest

from sperm_core.base.wording import counted
from sperm_core.grade.results import SlideFlag
from sperm_core.grade.sample import SPERM_WANTED, SampleFlag
from spermflow.console.words import term
from spermflow.report.pages.fields import N_EXAMPLES, Pictures
from spermflow.report.pages.notes import Note, Slide, method_of, notes_on
from spermflow.report.pages.slide import PARTS
from spermflow.report.templating import render
from tasks.review.sign import doubts_on
from tasks.storage.parquet import Row
from tasks.store.slides import sample_in_sheet

_OF_THE_SAMPLE = (
    SlideFlag.TOO_FEW_SPERM,
    SampleFlag.REPLICATES_DISAGREE,
    SampleFlag.DETAILS_DIFFER,
    "changed_since_signed",
)
"""The page says these once, of the whole sample."""
_PARTICULARS = {
    SampleFlag.SLIDES_MISSING: "missing_slide_ids",
    SampleFlag.DETAILS_DIFFER: "differing_details",
}


def sample_page(
    sample: Row, slides: list[Slide], pictures: list[Pictures], digest: str, reader: str = ""
) -> bytes:
    """Make the page of a row of `samples`, from its slides and what was drawn for each."""
    pooled = [slide for slide in slides if slide.slide_id in sample["counted_slide_ids"]]
    of_slides = [
        drawn.examples for slide, drawn in zip(slides, pictures, strict=True) if slide in pooled
    ]
    return render(
        "sample.html",
        digest,
        reader,
        doubts=doubts_on(sample, sample["status"] != "preliminary"),
        sample=sample,
        slides=slides,
        pooled=pooled,
        details=_details(slides, sample["differing_details"]),
        notes=_notes(sample, slides, pictures),
        parts=[
            part
            for part in PARTS
            if part != "cytoplasm"
            or any(slide.row.get("percent_cytoplasm_defects") is not None for slide in slides)
        ],
        examples=_examples(of_slides),
        methods={
            slide.slide_id: method_of(slide, drawn.n_corrected_fields)
            for slide, drawn in zip(slides, pictures, strict=True)
        },
    )


def _examples(of_slides: list[list[str]]) -> list[str]:
    """Take the first example from one slide, the second from the next, and so on."""
    ranks = [[html for html in rank if html] for rank in zip_longest(*of_slides)]
    chosen = [rank.pop(number % len(rank)) for number, rank in enumerate(ranks)]
    return [*chosen, *chain(*ranks)][:N_EXAMPLES]


def _details(slides: list[Slide], differing: list[str]) -> dict[str, str]:
    """Gather the slides' other cells of the sample sheet."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for slide in slides:
        for name, value in slide.row["metadata"].items():
            if value and sample_in_sheet({name: value}) is None:
                values[name][value] = None
    return {
        name: " ≠ ".join(distinct) if name in differing else next(iter(distinct))
        for name, distinct in values.items()
    }


def _notes(
    sample: Row, slides: list[Slide], pictures: list[Pictures]
) -> list[tuple[Note, list[str]]]:
    """List the warnings, each with the slides that it is about.

    What the lab should do about them is on the slides' pages.
    """
    slide_ids = defaultdict(list)
    for slide, drawn in zip(slides, pictures, strict=True):
        for note in notes_on(slide):
            if note.name == SlideFlag.FLAGGED_FIELDS:
                flags = drawn.field_flags.items()
                text = " ".join(
                    f"{term('field', flag).title}: {counted(n, 'field')}." for flag, n in flags
                )
                note = replace(note, text=text)
            if note.name not in _OF_THE_SAMPLE:
                slide_ids[replace(note, action="")].append(slide.slide_id)
    notes = [(note, ids if len(slides) > 1 else []) for note, ids in slide_ids.items()]
    for flag in sample["flags"]:
        # The slides' own notes name their duplicates and failed fields.
        if flag not in (SampleFlag.ONLY_DUPLICATES, SampleFlag.FAILED_FIELDS):
            entry, is_minor = term("sample", flag), flag == SampleFlag.SLIDES_LEFT_OUT
            action = "" if is_minor else entry.action
            note = Note(flag, entry.title, entry.meaning, action, not is_minor)
            notes.append((note, sample[_PARTICULARS[flag]] if flag in _PARTICULARS else []))
    if sample["n_more_needed"] and sample["percent_normal"] is not None:
        entry = term("slide", SlideFlag.TOO_FEW_SPERM, {"min_sperm": SPERM_WANTED})
        action = f"The sample needs {sample['n_more_needed']} more."
        notes.append((Note(SlideFlag.TOO_FEW_SPERM, entry.title, entry.meaning, action), []))
    return sorted(notes, key=lambda pair: not pair[0].is_serious)
