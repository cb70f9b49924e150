"""Each slide's pixel size: from its sheet, or the command, or else its microscope's metadata."""

from contextlib import suppress
from dataclasses import replace

from sperm_core.base.errors import InputError
from sperm_core.base.pixel_size import HOW_TO_FIND, checked_um_per_px
from sperm_core.base.wording import listed
from sperm_core.formats.images import metadata_um_per_px
from tasks.inputs.sources import SlideSource
from tasks.storage.threads import overlapped


def with_pixel_sizes(slides: list[SlideSource], um_per_px: float | None) -> list[SlideSource]:
    def with_size(slide: SlideSource) -> SlideSource:
        stated = slide.um_per_px or um_per_px
        size = stated or _from_metadata(slide)
        return replace(slide, um_per_px=size, is_size_from_metadata=not stated)

    sized = list(overlapped(slides[0].location, with_size, slides)) if slides else []
    if missing := [slide.slide_id for slide in sized if not slide.um_per_px and not slide.error]:
        raise InputError(
            f"The pixel size of {listed(missing)} is missing: the images have none in OME or "
            "ImageJ metadata, and a DPI tag is not one. Give it with --um-per-px. "
            f"{HOW_TO_FIND}"
        )
    return sized


def _from_metadata(slide: SlideSource) -> float | None:
    """From the first header that has one. Ingest checks the other files against it."""
    size = None
    for field in slide.fields:
        with suppress(InputError, OSError):
            size = metadata_um_per_px(field.image.open("rb"))
        if size:
            try:
                return checked_um_per_px(size)
            except InputError as error:
                raise InputError(f"By the metadata of {field.image}: {error}") from error
    return None
