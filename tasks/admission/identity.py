"""Whether a folder is a slide that the store has, under its present name or an earlier one."""

from collections.abc import Mapping, Set
from pathlib import Path

from tasks.inputs.sources import SlideSource
from tasks.stages.ingest import Ingested, IngestedField
from tasks.storage.files import image_stamp
from tasks.storage.locations import stored_location
from tasks.store.history.pointers import follow, marks
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


def with_known_digests(
    ingested: dict[str, Ingested], stored: list[SlideRecord | None], worked_on: Mapping[str, str]
) -> dict[str, Ingested]:
    """Give each image the digest that its pixels have in the store, though its file was edited.

    So a comment or a tag parts no image from its slide, its labels or its verdicts.
    """
    fields = [field for slide in stored if slide for field in slide.fields if field.is_image]
    digests, by_pixels = {f.digest for f in fields}, {f.pixels: f.digest for f in fields}

    def known(field: IngestedField) -> IngestedField:
        if field.digest in digests or not field.pixels:
            return field
        if (digest := by_pixels.get(field.pixels) or worked_on.get(field.pixels)) is None:
            return field
        labels = field.correction and field.correction.model_copy(update={"image": digest})
        own = {"digest": digest, "file_digest": field.digest, "correction": labels}
        return field.model_copy(update=own) if digest != field.digest else field

    return {
        stem: file
        if all(field.digest in digests for field in file.fields)
        else file.model_copy(update={"fields": list(map(known, file.fields))})
        for stem, file in ingested.items()
    }


def is_same_slide(known: SlideRecord, source: SlideSource, digests: Set[str]) -> bool:
    """Tell whether the folder has most of the stored slide's images that show sperm."""
    if known.good_digests <= digests:
        return bool(known.good_digests)
    telling = known.with_sperm
    if known.location == str(source.location):
        # Here half is enough, so that one of two fields can be taken again.
        telling = telling or known.good_digests
        return 2 * len(telling & digests) >= len(telling)
    if 2 * len(telling & digests) <= len(telling):
        return False
    # If what it lacks still lies in the old place, these are two folders.
    lacking = {field.file for field in known.fields if field.digest in telling - digests}
    return not any(stored_location(file).is_file() for file in lacking)


def find_earlier_name(
    store: Store, source: SlideSource, key: str, stamps: dict[str, str], is_new: bool
) -> SlideRecord | None:
    """Find the slide that these very files were, in a place where they no longer are.

    Renaming a folder leaves its files' stamps as they are, and copying never does. So a copy that
    was filed under the wrong patient is not taken for a rename, even if the original has gone.
    """
    if not isinstance(source.location, Path):
        return None
    for stamp in stamps.values() if is_new else marks(stamps):
        if earlier := follow(store, stamp, but_for=key):
            # Through a link, one file may lie in two folders.
            old_stamps = (image_stamp(stored_location(field.file)) for field in earlier.fields)
            if set(stamps.values()).isdisjoint(old_stamps):
                return earlier
    return None
