"""Whether a folder is the slide that the store has, or another patient's with shared pictures."""

from collections.abc import Set
from contextlib import suppress

from tasks.inputs.sources import SlideSource
from tasks.storage.locations import stored_location
from tasks.storage.parquet import decode_table
from tasks.store.layout import table_path
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


def is_same_slide(store: Store, known: SlideRecord, source: SlideSource, digests: Set[str]) -> bool:
    """Tell whether the folder has most of the stored slide's images that show sperm.

    Any two patients may share a calibration picture, a logo or a control.
    """
    if known.good_digests <= digests:
        return bool(known.good_digests)
    telling = digests_with_sperm(store, known)
    if known.location == str(source.location):
        # Here half is enough, so that one of two fields can be taken again.
        telling = telling or known.good_digests
        return 2 * len(telling & digests) >= len(telling)
    if 2 * len(telling & digests) <= len(telling):
        return False
    # If what it lacks still lies in the old place, these are two folders.
    lacking = {field.file for field in known.fields if field.digest in telling - digests}
    return not any(stored_location(file).is_file() for file in lacking)


def digests_with_sperm(store: Store, slide: SlideRecord) -> set[str]:
    """Give those of all its images, if its rows are not there to tell."""
    with suppress(FileNotFoundError, ValueError):
        table = decode_table(store.read(table_path("fields", store.key(slide.slide_id))))
        rows = table.select(["image_sha256", "n_sperm"]).to_pylist()
        return {row["image_sha256"] for row in rows if row["n_sperm"]}
    return slide.good_digests
