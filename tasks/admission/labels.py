"""Which of the labels that a run was given may replace those that the store has."""

from collections.abc import Iterable

from tasks.store.people.corrections import Correction, Corrections

_REMEDY = "To use them all the same, pass --drop-labels as well."


def merge_labels(
    stored: Corrections, imported: Iterable[Correction], drop: bool
) -> tuple[dict[str, Correction], list[str]]:
    """Give the corrections that now apply, by image, and a note on each import left out."""
    merged, notes = {} if drop else dict(stored.current), []
    history = [*stored.earlier, *stored.current.values()]
    for new in imported:
        current = merged.get(new.image)
        if current and current.masks == new.masks:
            merged[new.image] = current.model_copy(update={"warnings": new.warnings})
            continue
        seen_on = {
            old.image for old in history if (old.field_id, old.masks) == (new.field_id, new.masks)
        }
        if current and (new.image in seen_on or not new.is_edited):
            notes.append(f"The store has newer labels of {new.field_id}, and keeps them. {_REMEDY}")
        elif seen_on and new.image not in seen_on and not drop:
            notes.append(
                f"The labels of {new.field_id} were drawn on an earlier image of that name, and "
                f"are not used. {_REMEDY}"
            )
        else:
            merged[new.image] = new
    return merged, notes
