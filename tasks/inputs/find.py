"""What a run is given: an image, a folder or a sample sheet."""

from pathlib import Path

from sperm_core.base.errors import InputError
from tasks.inputs.descriptions import Known, describe, unmatched_note
from tasks.inputs.sample_sheet import find_beside, read_sheet
from tasks.inputs.sheet_cells import SHEET_SUFFIXES
from tasks.inputs.sources import Sources, find_slides
from tasks.storage.locations import Location, check_reach, local_only
from tasks.store.store import Store


def find_sources(
    typed: Location,
    prefix: str = "",
    labels: Path | None = None,
    sheet: Location | None = None,
    store: Store | None = None,
) -> Sources:
    check_reach(typed)
    if labels:
        local_only(labels, "--labels")
    known = Known(store)
    if typed.suffix.lower() in SHEET_SUFFIXES and typed.is_file():
        sources = read_sheet(typed, prefix)
        descriptions, sources.described = sources.described, {}
        if unknown := describe(sources, typed, descriptions, known):
            sources.slides = find_beside(typed, {name: descriptions[name] for name in unknown})
    else:
        sources = find_slides(typed, prefix, labels)
    if sheet:
        check_reach(sheet)
        if not (descriptions := read_sheet(sheet, prefix).described):
            raise InputError(f"{sheet} has a column `path`. Give it as INPUT, or take that out.")
        if unknown := describe(sources, sheet, descriptions, known):
            sources.notes.append(unmatched_note(unknown))
            sources.expected = {slide_id: descriptions[slide_id] for slide_id in unknown}
    return sources
