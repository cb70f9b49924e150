"""A run from start to end: refuse what is wrong, skip what is finished, and do the rest."""

import sys
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from flows.cluster.checks import check_model_here
from flows.servers.abandoned import close_abandoned
from sperm_core.base.pixel_size import checked_um_per_px
from sperm_core.engines.registry import DEFAULT_ENGINE
from sperm_core.settings import make_settings
from tasks.admission.admission import Admission, other_id
from tasks.errors import RemovedError, ServiceError
from tasks.inputs.find import find_sources
from tasks.inputs.label_files import attach_labels
from tasks.inputs.pixel_sizes import with_pixel_sizes
from tasks.inputs.sources import SlideSource
from tasks.runner.analysis import describe_analysis
from tasks.runner.finished import Sifted, sift
from tasks.runner.recorder import Recorder
from tasks.stages.work import Job
from tasks.storage.locations import STORAGE_ERRORS, Location
from tasks.store.analysis import STAGES, adopt_analysis, read_analysis
from tasks.store.deliveries import as_time, note_delivery
from tasks.store.runs import REMOVED, RunRecord, save_run
from tasks.store.slides import all_slides
from tasks.store.store import Store, create_store, find_store, unwritable


@dataclass(frozen=True, kw_only=True)
class Request:
    input: Location
    out: Location
    um_per_px: float | None
    engine: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    labels: Path | None = None
    drop_labels: bool = False
    prefix: str = ""
    replace: bool = False
    workers: int | None = None
    device: str = "auto"
    scheduler: str | None = None
    field_timeout_s: float | None = None
    source: str | None = None
    """A deployment's name for the input: the one name that Prefect may see."""
    stain: str | None = None
    """For the slides that no sample sheet gives one."""
    settle_s: float = 0
    """A slide with a file that changed more recently may still be arriving, and waits."""


def run(request: Request) -> tuple[Store, Recorder]:
    """Raises InputError before any work."""
    job, sources, recorder = prepare(request)
    carry_out(request, job, sources, recorder)
    return job.store, recorder


def carry_out(request: Request, job: Job, sources: list[SlideSource], recorder: Recorder) -> None:
    admission = Admission(job, sources)
    with recorder.recording():
        try:
            close_abandoned(job.store)
            waiting = set(recorder.record.waiting)
            settled = [source for source in sources if source.slide_id not in waiting]
            sifted = sift(job, admission, settled, on_wait=partial(print, file=sys.stderr))
            todo = [looked_at.source for looked_at in sifted if _needs_work(looked_at, recorder)]
            if todo:
                # Prefect and Dask take seconds to import.
                from flows.orchestrate import orchestrate

                orchestrate(job, admission, todo, recorder, request)
                # The server has recorded our tasks, and so all that a killed run sent before them.
                close_abandoned(job.store)
        except KeyboardInterrupt:
            recorder.cut_short("Interrupted.")
        except ServiceError as error:
            recorder.cut_short(str(error))
        finally:
            _forget_removed(admission, recorder.record)
        if request.replace:
            _note_other_analyses(job, recorder)


def prepare(request: Request) -> tuple[Job, list[SlideSource], Recorder]:
    """Nothing is written until all that the user gave has been checked."""
    um_per_px = None if request.um_per_px is None else checked_um_per_px(request.um_per_px)
    began = time.time()
    sources = find_sources(request.input, request.prefix, request.labels)
    changes = [source.modified_at for source in sources.slides]
    settled, arriving = _split_by_age(sources.slides, changes, request.settle_s, began)
    sources.slides = with_pixel_sizes(_with_stain(settled, request.stain), um_per_px) + arriving
    store = find_store(request.out)
    if request.labels:
        known_as = (
            {slide.slide_id: other_id(store, slide) for slide in sources.slides} if store else {}
        )
        sources = attach_labels(sources, request.labels, known_as)
    stored = read_analysis(store) if store else None
    analysis = describe_analysis(stored, request.engine, request.given)
    settings = make_settings(analysis.given)
    is_unusual = (
        request.device == "cuda" or settings.segment.weights or analysis.engine != DEFAULT_ENGINE
    )
    # A store must not adopt a model that cannot be loaded. Later, the workers' checks suffice.
    is_new = stored is None or (request.replace and stored.id != analysis.id)
    if request.scheduler is None and is_unusual and is_new:
        check_model_here(analysis.engine, settings.segment, request.device)

    store = store or create_store(request.out)
    newest = max(filter(None, changes), default=None)
    record = RunRecord(
        source=request.source,
        last_delivery=as_time(newest) if newest else None,
        waiting=[source.slide_id for source in arriving],
        input=str(request.input.absolute()),
        um_per_px=um_per_px,
        n_slides=len(sources.slides),
        analysis_id=analysis.id,
        analysis=analysis,
        notes=sources.notes,
    )
    try:
        adopt_analysis(store, analysis, request.replace)
        if request.source:
            record.last_delivery = note_delivery(
                store, request.source, record.run_id, record.last_delivery
            )
        save_run(store, record)
    except STORAGE_ERRORS as error:
        raise unwritable(request.out, error) from error
    job = Job(store, analysis, settings, request.device, request.replace, request.drop_labels)
    return job, sources.slides, Recorder(store, record)


def _split_by_age(
    slides: list[SlideSource], changes: list[float | None], settle_s: float, began: float
) -> tuple[list[SlideSource], list[SlideSource]]:
    """Those that have settled, and the rest. A time far in the future is a wrong clock's.

    Age counts from when the listing `began`, since that may take longer than settling does.
    """
    now = time.time()
    settled: list[SlideSource] = []
    arriving: list[SlideSource] = []
    for slide, changed in zip(slides, changes, strict=True):
        is_arriving = settle_s and changed and began - settle_s < changed < now + settle_s
        (arriving if is_arriving else settled).append(slide)
    return settled, arriving


def _with_stain(slides: list[SlideSource], stain: str | None) -> list[SlideSource]:
    if not stain:
        return slides
    checked = make_settings({"grade.stain": stain}).grade.stain
    return [replace(slide, stain=slide.stain or checked) for slide in slides]


def _needs_work(sifted: Sifted, recorder: Recorder) -> bool:
    """Settle a slide here if that takes no reading of images."""
    source = sifted.source
    if isinstance(sifted.error, RemovedError):
        recorder.removed()
    elif source.error:
        recorder.slide_failed(source, "ingest", source.error)
    elif sifted.error:
        recorder.count("ingest", "cached")
        recorder.slide_failed(source, "publish", str(sifted.error))
    elif sifted.finished:
        for stage in STAGES:
            recorder.count(stage, "cached")
        recorder.slide_done(source.slide_id, *sifted.finished)
    return not (source.error or sifted.error or sifted.finished)


def _forget_removed(admission: Admission, record: RunRecord) -> None:
    """The record must not bring back a name that `prune --slide` took out of the store."""

    def is_of_removed(note: str) -> bool:
        folder = PurePosixPath(note.partition(": ")[0])
        return any(admission.removed.has_id(str(place)) for place in (folder, *folder.parents))

    record.notes = [note for note in record.notes if not is_of_removed(note)]
    record.waiting = [
        slide_id for slide_id in record.waiting if not admission.removed.has_id(slide_id)
    ]
    if record.n_removed == record.n_slides:
        record.input = REMOVED


def _note_other_analyses(job: Job, recorder: Recorder) -> None:
    if others := sum(slide.analysis_id != job.analysis.id for slide in all_slides(job.store)):
        recorder.record.notes.append(
            f"{others} of the store's slides still have rows from an earlier analysis. Run them "
            f"again, or keep to analysis_id = '{job.analysis.id}' in queries."
        )
