"""Reading back the masks behind the published rows."""

from collections.abc import Iterator

from sperm_core.errors import InputError
from sperm_core.sperm import Shape, Sperm
from tasks.store.masks import read_masks
from tasks.store.slides import FieldRecord, SlideRecord, all_slides, published_masks
from tasks.store.store import Store


def published_slides(store: Store) -> list[SlideRecord]:
    if slides := all_slides(store):
        return slides
    raise InputError("The store has no slides yet. Fill it with `spermflow run`.")


def published_fields(
    store: Store, slide: SlideRecord
) -> Iterator[tuple[FieldRecord, list[Sperm], Shape]]:
    """Each field that did not fail, with its sperm in the order of their ids."""
    artifact = published_masks(store, slide)
    if artifact is None:
        raise InputError(
            f"The store's masks or tables of {slide.slide_id} are incomplete. Run `spermflow run` "
            "on that slide again."
        )
    for field in slide.fields:
        if field.index is not None and not field.failure:
            yield field, *read_masks(store, artifact, field.index)
