"""Listing a store's analyses, making a named one the current one, and deleting one."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from tasks.maintenance.prune import Amount, Sized, delete_objects, unused_objects
from tasks.publishing.history import keep_in_history, redescribed, tables_of
from tasks.publishing.upgrade import upgrade
from tasks.publishing.write import write_tables
from tasks.storage.threads import overlapped
from tasks.store import layout
from tasks.store.analyses import all_analyses, is_history, name_of, view
from tasks.store.analysis import read_analysis
from tasks.store.leases import Say, without_runs
from tasks.store.people.corrections import read_corrections
from tasks.store.runs import find_run_of
from tasks.store.slides import SlideRecord, all_slides, is_published, read_slide
from tasks.store.store import Store
from tasks.verdicts.follow import catch_up
from tasks.verdicts.lock import in_turn


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    """`current`, `named` or `history`."""
    analysis_id: str | None
    n_slides: int
    engine: str | None
    settings: dict[str, object]
    """Those that a user chose."""


def list_analyses(store: Store) -> Iterator[Entry]:
    for shown in all_analyses(store):
        n_slides = sum(1 for _ in shown.records(layout.SLIDES))
        analysis = read_analysis(shown)
        if analysis is None and (slide := next(all_slides(shown), None)):
            run = find_run_of(store, slide)
            analysis = run.analysis if run else None
        if n_slides or not is_history(shown):
            yield Entry(
                name=name_of(shown),
                kind="history" if is_history(shown) else "named" if shown.analysis else "current",
                analysis_id=analysis.id if analysis else None,
                n_slides=n_slides,
                engine=analysis.engine if analysis else None,
                settings=analysis.given if analysis else {},
            )


def make_current(named: Store, on_wait: Say) -> tuple[int, int]:
    """Copy a named analysis into `tables/`. If this is cut short, it can be done again.

    Give the number of its slides, and of the slides that keep another analysis's rows.
    """
    current, analysis = view(named), read_analysis(named)
    if not named.analysis or analysis is None:
        raise InputError(
            f"{name_of(named)} is not a named analysis. To go back to earlier settings, run with "
            "them and --replace."
        )
    _refuse_outdated(named)
    upgrade(current, on_wait)
    catch_up(current)
    with without_runs(current, on_wait) as check:
        _refuse_outdated(named)
        current.save(layout.ANALYSIS, analysis)
        n_slides = 0
        for _ in overlapped(named.root, partial(_promote, named), all_slides(named)):
            n_slides += 1
            check()
    return n_slides, sum(slide.analysis_id != analysis.id for slide in all_slides(current))


def _refuse_outdated(named: Store) -> None:
    """Refuse if that would undo a correction or lose a field that the current analysis has."""
    analysis = read_analysis(named)

    def is_outdated(slide: SlideRecord) -> str | None:
        key = named.key(slide.slide_id)
        now, labels = read_slide(view(named), key), read_corrections(named, key).current
        used = {field.digest: field.labels for field in slide.fields if field.digest}
        is_current = (
            analysis is not None
            and slide.analysis_id == analysis.id
            and is_published(named, slide)
            and (now is None or now.good_digests <= slide.good_digests)
            and all(
                masks == (labels[digest].masks if digest in labels else None)
                for digest, masks in used.items()
            )
        )
        return None if is_current else slide.slide_id

    if outdated := sorted(filter(None, overlapped(named.root, is_outdated, all_slides(named)))):
        raise InputError(
            f"In {named.analysis}, these slides lack newer images, labels or settings: "
            f"{listed(outdated)}. Run them again with --analysis {named.analysis} first."
        )


def _promote(named: Store, slide: SlideRecord) -> None:
    current, key = view(named), named.key(slide.slide_id)

    def write() -> bool:
        record = read_slide(named, key) or slide
        tables, stored = tables_of(named, record), read_slide(current, key)
        if stored:
            # What a sheet has said since is about the slide, whatever the analysis.
            metadata = record.metadata | stored.metadata
            record, tables = redescribed(
                record, tables, metadata=metadata, sample_id=stored.sample_id or record.sample_id
            )
            if stored.engine_result_id != record.engine_result_id:
                keep_in_history(current, stored, is_replaced=True)
        return write_tables(current, record, tables)

    while not in_turn(current, key, write):
        pass


def plan_deletion(analysis: Store) -> Amount:
    return Amount().add(_objects_of(analysis))


def delete_analysis(analysis: Store, on_wait: Say) -> Amount:
    _refuse_current(analysis)
    with without_runs(analysis, on_wait) as check:
        amount = delete_objects(view(analysis), _objects_of(analysis), check)
        folder = analysis.root / layout.ANALYSES / analysis.analysis
        # Its empty folders would still list it.
        if isinstance(folder, Path) and folder.exists():
            shutil.rmtree(folder)
        return amount


def _objects_of(analysis: Store) -> Iterator[Sized]:
    """List its files, the comparisons that may quote it, and the artifacts that no other uses."""
    _refuse_current(analysis)
    store = view(analysis)
    others = [shown for shown in all_analyses(store) if shown != analysis]
    own = store.sizes(f"{layout.ANALYSES}/{analysis.analysis}")
    # The slides' records go first, so that nothing takes what is left for a whole analysis.
    in_order = sorted(own.items(), key=lambda sized: not sized[0].endswith(".json"))
    return chain(store.walk(layout.COMPARISONS), unused_objects(store, others), in_order)


def _refuse_current(analysis: Store) -> None:
    if not analysis.analysis:
        raise InputError(
            "The current analysis cannot be deleted. Give the name or id of another, as "
            "`spermflow analyses` lists them."
        )
