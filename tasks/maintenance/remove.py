"""Removing every trace of one slide from a store."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from sperm_core.base.errors import InputError
from tasks.admission.identity import digests_with_sperm
from tasks.admission.pointers import read_pointer
from tasks.maintenance.mentions import Mentions
from tasks.maintenance.prune import Amount, Sized, delete_objects, unused_objects
from tasks.maintenance.twins import promote_twin
from tasks.publishing.problems import edit_unpublished
from tasks.publishing.upgrade import upgrade
from tasks.publishing.write import files_of, withdraw
from tasks.stages.ingest import indexed_digests
from tasks.storage.names import as_text
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.analyses import all_analyses, is_history
from tasks.store.layout import (
    corrections_path,
    masks_path,
    record_key,
    record_path,
    tombstone_path,
)
from tasks.store.leases import Say, without_runs
from tasks.store.people.corrections import masks_in_use
from tasks.store.people.tombstones import Tombstones, add_to_tombstone, read_tombstone
from tasks.store.people.verdicts import files_about, short
from tasks.store.slides import SlideRecord, all_slides, read_slide
from tasks.store.store import Store
from tasks.verdicts.lock import slide_lock


@dataclass
class Erasure:
    record: SlideRecord | None
    """None if the slide was never published."""
    amount: Amount = field(default_factory=Amount)
    n_runs: int = 0
    """Whose records name it."""
    sharing: list[str] = field(default_factory=list)
    """The slides that have some of its images too, and stay."""


def plan_erasure(store: Store, typed_id: str) -> Erasure:
    traces = _Traces(store, as_text(typed_id))
    traces.erasure.amount.add(traces.objects())
    return traces.erasure


def erase(store: Store, typed_id: str, on_wait: Say) -> Erasure:
    """Remove a slide. If this is cut short, it can be done again: its record goes last."""
    # A mistyped id must not upgrade the store.
    _Traces(store, as_text(typed_id))
    upgrade(store, on_wait)
    with without_runs(store, on_wait) as check:
        traces = _Traces(store, as_text(typed_id))
        objects = traces.objects()
        check()
        add_to_tombstone(store, traces.key, traces.own_digests())
        # A reviewer's program that is writing the slide ends first. Later ones see the tombstone.
        with slide_lock(store, traces.key):
            check()
        for mentions in [*traces.mentions.under_former_ids(), traces.mentions]:
            for path, data in mentions.runs():
                store.write(path, data)
        traces.erasure.amount = delete_objects(store, objects, check)
        if record := traces.erasure.record:
            promote_twin(store, record.content, traces.erasure.sharing)
        for shown in reversed(traces.analyses):
            edit_unpublished(shown, traces.mentions.problem_without)
            withdraw(shown, traces.key)
        return traces.erasure


def lift_tombstone(store: Store, typed_id: str) -> bool:
    """Let a removed slide in again. Returns False if another tombstone keeps its images out."""
    key = store.key(as_text(typed_id))
    if not (lifted := read_tombstone(store, key)):
        raise InputError(f"No slide '{typed_id}' was removed. Give the id that --slide had then.")
    store.delete(tombstone_path(key))
    return all(
        set(tombstone.marks).isdisjoint(lifted.marks)
        for tombstone in Tombstones(store).by_key.values()
    )


class _Traces:
    def __init__(self, store: Store, slide_id: str) -> None:
        self._store, self._slide_id, self.key = store, slide_id, store.key(slide_id)
        self.analyses = all_analyses(store)
        found = [(shown, read_slide(shown, self.key)) for shown in self.analyses]
        self._home, record = next((pair for pair in found if pair[1]), (store, None))
        self.mentions = Mentions(store, slide_id, record)
        self.erasure = Erasure(record, n_runs=sum(1 for _ in self.mentions.runs()))
        self._digests = record.good_digests if record else set()
        self._common: set[str] = set()
        # Verdicts may be about images that only its history still has, under a former name.
        versions = [version for _, version in found if version]
        digests = {digest for kept in versions for digest in (kept.content, *kept.digests)}
        self._verdicts = files_about(store, self.key, digests)
        if record is None and (other := self.mentions.stored_as()):
            raise InputError(f"The store keeps '{slide_id}' as '{other}'. Give that id.")
        if not (record or read_tombstone(store, self.key) or self._was_met()):
            raise InputError(
                f"The store has no slide '{slide_id}'. Give a slide_id from its `slides` table."
            )

    def objects(self) -> Iterator[Sized]:
        """List what goes. Any artifact that no other slide uses may be an older one of its."""
        store, key = self._store, self.key
        self._meet_other_slides()
        unused = unused_objects(store, self.analyses, but_for=self._slide_id)
        named = [
            *(shown.full_path(path) for shown in self.analyses for path in self._files_in(shown)),
            corrections_path(key),
            *self._index(),
            *self.mentions.requests(),
        ]
        sized = [(path, size) for path in named if (size := store.size(path)) is not None]
        in_use = set(map(masks_path, masks_in_use(store, but_for=key)))
        masks = (sized for sized in store.walk(layout.LABEL_MASKS) if sized[0] not in in_use)
        return chain(sized, store.walk(layout.COMPARISONS), masks, *self._verdicts.values(), unused)

    def own_digests(self) -> list[str]:
        """Leave out pictures that other patients may have too, such as a stage micrometer's."""
        record = self.erasure.record
        if not (record and self._digests):
            return []
        return [record.content, *digests_with_sperm(self._home, record) - self._common]

    def _was_met(self) -> bool:
        """Tell whether a run reported it, or met it and was killed before it could."""
        return self.mentions.is_listed() or any(
            path.startswith(layout.FOLDER_INDEX) for path in self._index()
        )

    def _files_in(self, analysis: Store) -> list[str]:
        return [
            *files_of(analysis, self.key),
            # A duplicate's page names it.
            *(layout.slide_page_path(analysis.key(other)) for other in self.erasure.sharing),
        ]

    def _meet_other_slides(self) -> None:
        sharing = set()
        for shown in self.analyses:
            for slide in all_slides(shown):
                if slide.slide_id == self._slide_id:
                    continue
                for digest in (slide.content, *slide.digests):
                    self._verdicts.pop(short(digest), None)
                if shared := slide.good_digests & self._digests:
                    sharing.add(slide.slide_id)
                    if shared != self._digests and not is_history(shown):
                        self._common |= shared
        self.erasure.sharing = sorted(sharing)

    def _index(self) -> Iterator[str]:
        """List its records in the index, also those of the folders in which it lay before."""
        store = self._store

        def is_its(path: str) -> bool:
            if path.startswith(layout.FILE_INDEX):
                digests = indexed_digests(store, path)
                return digests is None or bool(digests & self._digests - self._common)
            return read_pointer(store, path) == self.key

        paths = [
            path
            for top in (layout.FOLDER_INDEX, layout.CONTENT_INDEX, layout.FILE_INDEX)
            for path in store.records(top)
        ]
        verdicts = overlapped(store.root, is_its, paths)
        its = {path for path, belongs in zip(paths, verdicts, strict=True) if belongs}
        folders = [record_key(path) for path in its if path.startswith(layout.FOLDER_INDEX)]
        folders += [store.key(self.erasure.record.location)] if self.erasure.record else []
        # What ingest found comes first, since the pointers lead to it.
        its |= {record_path(layout.FILE_INDEX, folder) for folder in folders}
        return iter(sorted(its, key=lambda path: layout.FILE_INDEX not in path))
