"""Each slide's pixel size: from its sheet, or the command, or else its microscope's metadata."""

from dataclasses import replace

from sperm_core.base.errors import InputError
from sperm_core.base.pixel_size import HOW_TO_FIND, checked_um_per_px
from sperm_core.base.wording import listed
from sperm_core.formats.images import read_header
from sperm_core.formats.pixels import TooLargeError, check_resampled_size
from tasks.inputs.file_kinds import why_unread
from tasks.inputs.sources import SlideSource
from tasks.storage.locations import cause
from tasks.storage.threads import overlapped


def with_pixel_sizes(slides: list[SlideSource], um_per_px: float | None) -> list[SlideSource]:
    """Leave a scan's to ingest, which reads it only once, and lets a scan without fail alone."""

    def with_size(slide: SlideSource) -> SlideSource:
        stated = slide.um_per_px or um_per_px
        if stated:
            return replace(slide, um_per_px=stated)
        return slide if slide.is_scan else _sized_by_metadata(slide)

    sized = list(overlapped(slides[0].location, with_size, slides)) if slides else []
    unsized = [s.slide_id for s in sized if not (s.um_per_px or s.error or s.is_scan)]
    if unsized and not any(slide.is_scan for slide in sized):
        raise InputError(_missing(listed(unsized)))
    # Among scans, they may be a scanner's snapshots, or a scan that is as small as a field.
    return [replace(s, error=_missing(s.slide_id)) if s.slide_id in unsized else s for s in sized]


def _missing(slides: str) -> str:
    return (
        f"The pixel size of {slides} is missing: the images have none in OME or ImageJ metadata, "
        f"and a DPI tag is not one. Give it with --um-per-px. {HOW_TO_FIND}"
    )


def check_usable(slide: SlideSource) -> None:
    if fault := slide.error or why_too_large(slide):
        raise InputError(fault)


def why_too_large(slide: SlideSource) -> str | None:
    """Give the cause if each of its images is past the limit. Most slides cost one header."""
    if slide.is_scan:
        return None
    assert slide.um_per_px is not None
    message = None
    for field in slide.fields:
        try:
            check_resampled_size(read_header(field.image.open("rb")).n_pixels, slide.um_per_px)
        except TooLargeError as error:
            message = message or f"{field.image.name}: {error}"
            continue
        except (InputError, OSError):
            pass
        return None
    return message


def _sized_by_metadata(slide: SlideSource) -> SlideSource:
    """Take the size from the first header that has one. Ingest checks the other files against it.

    If no header can be read, the slide fails with that cause, and not for want of a size.
    """
    faults = []
    for field in slide.fields:
        try:
            if unread := why_unread(field.image):
                faults.append(unread)
            elif size := read_header(field.image.open("rb")).um_per_px:
                break
        except (InputError, OSError) as error:
            faults.append(f"{field.image.name}: {cause(error)}.")
    else:
        is_unreadable = faults and len(faults) == len(slide.fields)
        return replace(slide, error=slide.error or faults[0]) if is_unreadable else slide
    try:
        return replace(slide, um_per_px=checked_um_per_px(size), is_size_from_metadata=True)
    except InputError as error:
        raise InputError(f"By the metadata of {field.image}: {error}") from error
