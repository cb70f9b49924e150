"""Where other programs see a field: they open its file, and may not turn it upright as we do."""

from collections.abc import Mapping
from dataclasses import replace

from sperm_core.base.errors import InputError
from sperm_core.base.sperm import Shape, Sperm
from sperm_core.formats.images import Placement, read_placement
from sperm_core.scans.readers import MAYBE_SCANS
from sperm_core.scans.tiles import Box
from tasks.inputs.scan_files import scan_at
from tasks.results.exports.target import Target
from tasks.storage.files import suffix_of
from tasks.storage.locations import stored_location
from tasks.store.slides import FieldRecord, SlideRecord

_WHOLE = {1: Box(0, 0, 1, 1)}


def placement_of(field: FieldRecord, target: Target) -> Placement:
    if field.tile:
        return Placement()
    try:
        return read_placement(stored_location(field.file).open("rb"), field.plane)
    except (OSError, InputError):
        target.missing_images.add(field.file)
        return Placement()


def scenes_of(slide: SlideRecord, target: Target) -> Mapping[int, Box]:
    """Give where each image begins that other programs see in a slide's file."""
    if slide.scan and suffix_of(file := stored_location(slide.fields[0].file)) in MAYBE_SCANS:
        try:
            with scan_at(file) as scan:
                return scan.regions or _WHOLE
        except (OSError, InputError):
            target.missing_images.add(slide.fields[0].file)
    return _WHOLE


def as_stored(sperm: list[Sperm], shape: Shape, orientation: int) -> tuple[list[Sperm], Shape]:
    """Undo an EXIF or TIFF orientation, 1 to 8."""
    height, width = shape
    stored = []
    for cell in sperm:
        top, left, parts = cell.top, cell.left, cell.parts
        if orientation in (3, 4, 7, 8):
            top, parts = height - top - parts.shape[0], parts[::-1]
        if orientation in (2, 3, 6, 7):
            left, parts = width - left - parts.shape[1], parts[:, ::-1]
        if orientation in (5, 6, 7, 8):
            top, left, parts = left, top, parts.T
        stored.append(replace(cell, top=top, left=left, parts=parts))
    return stored, (width, height) if orientation in (5, 6, 7, 8) else shape
