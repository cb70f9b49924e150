"""What a run is given: an image, a folder or a sample sheet."""

from pathlib import Path

from tasks.sample_sheet import read_sheet
from tasks.sheet_cells import SHEET_SUFFIXES
from tasks.sources import Sources, find_slides
from tasks.store.locations import Location, check_reach, local_only


def find_sources(given: Location, prefix: str = "", labels: Path | None = None) -> Sources:
    check_reach(given)
    if labels:
        local_only(labels, "--labels")
    if given.suffix.lower() in SHEET_SUFFIXES and given.is_file():
        return read_sheet(given, prefix)
    return find_slides(given, prefix, labels)
