"""What a run is given: an image, a folder or a sample sheet."""

from collections.abc import Iterator
from pathlib import Path

from sperm_core.base.errors import InputError
from tasks.inputs.descriptions import Known, describe, unmatched_note
from tasks.inputs.folders import Listed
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
    listing: Iterator[Listed] | None = None,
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
        sources = find_slides(typed, prefix, labels, listing)
    if sheet:
        check_reach(sheet)
        if not (descriptions := read_sheet(sheet, prefix).described):
            raise InputError(f"{sheet} has a column `path`. Give it as INPUT, or take that out.")
        if listing:
            # The rest of the sheet is about the rest of the archive.
            ids = {slide.slide_id for slide in sources.slides} & descriptions.keys()
            samples = {descriptions[slide_id].sample_id for slide_id in ids} - {None}
            descriptions = {
                name: said
                for name, said in descriptions.items()
                if name in ids or said.sample_id in samples
            }
        if unknown := describe(sources, sheet, descriptions, known):
            sources.notes.append(unmatched_note(unknown))
            sources.expected = {slide_id: descriptions[slide_id] for slide_id in unknown}
    return sources
