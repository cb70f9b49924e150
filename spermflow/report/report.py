"""Writing the report. A page is written again only if it would differ."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rich.progress import track

from sperm_core.base.errors import InputError
from spermflow.console.terminal import messages
from spermflow.report.pages.control_charts import write_control_charts
from spermflow.report.pages.fields import Pictures, write_pictures
from spermflow.report.pages.index import index_page
from spermflow.report.pages.notes import Slide, by_sample
from spermflow.report.pages.sample import sample_page
from spermflow.report.pages.slide import slide_page
from spermflow.report.reading import read_store
from spermflow.report.scan_map import scan_map
from spermflow.report.templating import look
from tasks.results.published import published_rows
from tasks.storage.digests import digest_of
from tasks.storage.locations import Location
from tasks.storage.parquet import Row
from tasks.storage.threads import in_threads, overlapped
from tasks.store import layout
from tasks.store.slides import read_slide
from tasks.store.store import Store

_PICTURES = "pictures.json"


def write_report(store: Store) -> tuple[Location, list[str]]:
    """Return the index page, and a message for each slide that has no page or lacks pictures."""
    contents = read_store(store)
    slides, errors = contents.slides, dict(contents.unreadable)
    if slides:
        write_control_charts(store)
    n_threads = min(os.cpu_count() or 1, 8)
    # With few slides, their fields share the threads.
    write = partial(_write_slide, store, max(1, n_threads // max(len(slides), 1)))
    outcomes = in_threads(n_threads, write, slides)
    progress = track(outcomes, "Writing the report", len(slides), console=messages, transient=True)
    lacking_pictures = []
    for slide, outcome in zip(slides, progress, strict=True):
        if isinstance(outcome, InputError):
            errors[slide.slide_id] = outcome
        elif outcome:
            lacking_pictures.append(
                f"{slide.slide_id}: {outcome} of its images have moved or changed, so the page "
                "shows their masks alone."
            )
    _write_samples(store, contents.samples, slides)
    shown = [slide for slide in slides if slide.slide_id not in errors]
    store.write(layout.REPORT_INDEX, index_page(replace(contents, slides=shown, unreadable=errors)))
    return store.place(layout.REPORT_INDEX), [*map(str, errors.values()), *lacking_pictures]


def _write_slide(store: Store, n_threads: int, slide: Slide) -> int | InputError:
    """Return the number of its images that are missing, or why it has no page."""
    folder, page = layout.report_folder(slide.key), layout.slide_page_path(slide.key)
    pictures_digest = digest_of(repr(slide.row), look())[:12]
    page_digest = digest_of(repr(slide), look())
    pictures = _read_pictures(store, slide)
    if pictures and (pictures.digest != pictures_digest or pictures.missing_files):
        pictures = None
    if pictures and _holds(store, page, page_digest):
        return 0
    try:
        if pictures is None:
            for path in store.sizes(folder):
                store.delete(path)
        record = read_slide(store, slide.key)
        tables = published_rows(store, record) if record else None
        if not record or not tables or tables["slides"] != [slide.row]:
            raise InputError(f"{slide.slide_id} changed meanwhile. Write the report again.")
        if pictures is None:
            pictures = write_pictures(store, record, tables, folder, pictures_digest, n_threads)
            store.save(f"{folder}/{_PICTURES}", pictures)
    except InputError as error:
        return error
    store.write(page, slide_page(slide, tables, pictures, page_digest, scan_map(record)))
    return len(pictures.missing_files)


def _write_samples(store: Store, samples: dict[str, Row], slides: list[Slide]) -> None:
    """Write each sample's page, and delete those of samples that are gone or incomplete."""

    def write(replicates: list[Slide]) -> str | None:
        sample = samples.get(replicates[0].sample_id)
        pictures = [drawn for slide in replicates if (drawn := _read_pictures(store, slide))]
        slide_ids = {slide.slide_id for slide in replicates}
        if not sample or set(sample["slide_ids"]) != slide_ids or len(pictures) < len(replicates):
            return None
        path = f"{layout.SAMPLE_PAGES}/{replicates[0].sample_key}.html"
        digest = digest_of(repr((sample, replicates, pictures)), look())
        if not _holds(store, path, digest):
            store.write(path, sample_page(sample, replicates, pictures, digest))
        return path

    written = set(overlapped(store.root, write, by_sample(slides).values()))
    for path in store.sizes(layout.SAMPLE_PAGES).keys() - written:
        store.delete(path)


def _read_pictures(store: Store, slide: Slide) -> Pictures | None:
    return store.load_disposable(f"{layout.report_folder(slide.key)}/{_PICTURES}", Pictures)


def _holds(store: Store, page: str, digest: str) -> bool:
    with suppress(FileNotFoundError):
        return digest.encode() in store.read(page)
    return False
