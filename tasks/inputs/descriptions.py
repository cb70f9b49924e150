"""Sample sheets without paths. They describe slides that INPUT or the store already has."""

from dataclasses import dataclass, replace

from sperm_core.base.wording import listed
from tasks.inputs.sheet_rows import refuse_faults
from tasks.inputs.sources import Description, SlideSource, Sources
from tasks.storage.locations import Location
from tasks.store.analyses import read_known_slide
from tasks.store.people.tombstones import read_tombstone
from tasks.store.slides import SlideRecord
from tasks.store.store import Store


@dataclass(frozen=True)
class Known:
    """What a store, if there is one yet, knows by a `slide_id`."""

    store: Store | None

    def slide(self, slide_id: str) -> SlideRecord | None:
        return read_known_slide(self.store, self.store.key(slide_id))[1] if self.store else None

    def was_removed(self, slide_id: str) -> bool:
        return bool(self.store and read_tombstone(self.store, self.store.key(slide_id)))


def describe(
    sources: Sources, sheet: Location, descriptions: dict[str, Description], known: Known
) -> list[str]:
    """Give each description to its slide. List the ids that neither INPUT nor the store has."""
    waiting = dict(descriptions)
    sources.slides = [
        _described(source, waiting.pop(source.slide_id), known.slide(source.slide_id))
        if source.slide_id in waiting
        else source
        for source in sources.slides
    ]
    unknown, faults = [], []
    for slide_id, description in waiting.items():
        if stored := known.slide(slide_id):
            faults += [(description.row, fault) for fault in _needs_images(description, stored)]
            sources.described[slide_id] = description
        elif not known.was_removed(slide_id):
            unknown.append(slide_id)
    refuse_faults(sheet, faults)
    return unknown


def unmatched_note(slide_ids: list[str]) -> str:
    return f"These ids of the sheet match no slide: {listed(slide_ids, 20)}."


def _described(
    source: SlideSource, description: Description, stored: SlideRecord | None
) -> SlideSource:
    # Of another folder, under the same name, what the store knows may be another patient's.
    before = stored if stored and stored.location == str(source.location) else None
    return replace(
        source,
        um_per_px=description.um_per_px or source.um_per_px,
        stain=description.stain or source.stain or (before.stain if before else None),
        metadata=(before.metadata if before else {})
        | (source.metadata or {})
        | description.metadata,
        sample_id=description.sample_id
        or source.sample_id
        or (before.sample_id if before else None),
    )


def _needs_images(description: Description, stored: SlideRecord) -> list[str]:
    """Name what the sheet would change that bears on the grades."""
    pairs = {
        "um_per_px": (description.um_per_px, stored.um_per_px),
        "stain": (description.stain, stored.thresholds["stain"]),
    }
    return [
        f"{name} is {new}, but the slide was analysed with {old}. To change that, run its folder "
        "with --sheet and --replace"
        for name, (new, old) in pairs.items()
        if new and new != old
    ]
