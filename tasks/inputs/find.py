"""What a run is given: an image, a folder or a sample sheet."""

from pathlib import Path

from tasks.inputs.sample_sheet import read_sheet
from tasks.inputs.sheet_cells import SHEET_SUFFIXES
from tasks.inputs.sources import Sources, find_slides
from tasks.storage.locations import Location, check_reach, local_only


def find_sources(typed: Location, prefix: str = "", labels: Path | None = None) -> Sources:
    check_reach(typed)
    if labels:
        local_only(labels, "--labels")
    if typed.suffix.lower() in SHEET_SUFFIXES and typed.is_file():
        return read_sheet(typed, prefix)
    return find_slides(typed, prefix, labels)
