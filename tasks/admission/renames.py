"""Following a folder that was renamed, so that its patient is in the tables once.

Renaming a folder leaves its files' stamps as they are, and copying never does. So a copy that was
filed under the wrong patient is not taken for a rename, even if the original has gone since.
"""

from collections.abc import Set
from pathlib import Path

from tasks.admission.identity import is_same_slide
from tasks.admission.pointers import folder_pointer, point, read_pointer
from tasks.inputs.sources import SlideSource
from tasks.publishing.renaming import move_slide
from tasks.stages.work import Slide
from tasks.storage.files import image_stamp
from tasks.storage.locations import stored_location
from tasks.store import layout
from tasks.store.analyses import read_known_slide
from tasks.store.people.corrections import read_corrections
from tasks.store.slides import SlideRecord, read_slide
from tasks.store.store import Store


def find_earlier_name(
    store: Store, source: SlideSource, key: str, stamps: dict[str, str], digests: Set[str]
) -> SlideRecord | None:
    """Find the slide that these very files were, in a place where they no longer are."""
    if not isinstance(source.location, Path):
        return None
    is_new = store.size(layout.slide_path(key)) is None
    for stamp in stamps.values() if is_new else _marks(stamps):
        other = read_pointer(store, folder_pointer(store, stamp))
        if other and other != key and (earlier := read_known_slide(store, other)[1]):
            # Through a link, one file may lie in two folders.
            old_stamps = (image_stamp(stored_location(field.file)) for field in earlier.fields)
            has_left = set(stamps.values()).isdisjoint(old_stamps)
            if has_left and is_same_slide(store, earlier, source, digests):
                return earlier
    return None


def mark_files(slide: Slide) -> None:
    """Remember whose files these are. One pointer for each would double the store's objects."""
    for stamp in _marks(slide.stamps) if isinstance(slide.location, Path) else ():
        point(slide.job.store, folder_pointer(slide.job.store, stamp), slide.key)


def finish_rename(slide: Slide) -> None:
    """Take the old name out, now that the rows are published under the new one."""
    store, earlier = slide.job.store, slide.renamed_from
    if earlier is None:
        return
    # Another patient may have taken the old name meanwhile.
    if read_slide(store, store.key(earlier.slide_id)) == earlier:
        _take_labels(store, store.key(earlier.slide_id), slide.key)
        move_slide(store, earlier, slide.slide_id)
    mark_files(slide)


def _take_labels(store: Store, old_key: str, new_key: str) -> None:
    """Admission has passed on the labels that apply. This moves their history."""
    old, new = read_corrections(store, old_key), read_corrections(store, new_key)
    held = [*new.earlier, *new.current.values()]
    if lacking := [label for label in (*old.earlier, *old.current.values()) if label not in held]:
        new.earlier = lacking + new.earlier
        store.save(layout.corrections_path(new_key), new)
    store.delete(layout.corrections_path(old_key))


def _marks(stamps: dict[str, str]) -> set[str]:
    in_order = list(stamps.values())
    return {in_order[0], in_order[len(in_order) // 2], in_order[-1]}
