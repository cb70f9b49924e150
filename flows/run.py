"""A run from start to end: refuse what is wrong, skip what is finished, and do the rest."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flows.services.owned import ServiceError
from flows.tally import Tally
from sperm_core.engines import DEFAULT_ENGINE, ENGINES
from sperm_core.pixel_size import checked_um_per_px
from sperm_core.settings import make_settings
from tasks.admission import Admission, HeldBackError, other_id
from tasks.ingest import remembered
from tasks.inputs import find_sources
from tasks.label_files import attach_labels
from tasks.result import finished_result
from tasks.scales import with_pixel_sizes
from tasks.sources import SlideSource
from tasks.store.analysis import STAGES, adopt_analysis, describe_analysis, read_analysis
from tasks.store.corrections import read_corrections
from tasks.store.locations import Location
from tasks.store.runs import RunRecord, save_run
from tasks.store.slides import all_slides
from tasks.store.store import STORAGE_ERRORS, Store, create_store, find_store, unwritable
from tasks.work import Job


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


def run(request: Request) -> tuple[Store, Tally]:
    """Raises InputError before any work, and before any server starts."""
    job, sources, tally = _prepare(request)
    admission = Admission(job, sources)
    with tally.recording():
        try:
            todo = [source for source in sources if _needs_work(job, admission, source, tally)]
            if todo:
                # Prefect and Dask take seconds to import.
                from flows.orchestrate import orchestrate

                orchestrate(job, admission, todo, tally, request.workers, request.scheduler)
        except KeyboardInterrupt:
            tally.cut_short("Interrupted.")
        except ServiceError as error:
            tally.cut_short(str(error))
        if request.replace:
            _note_other_analyses(job, tally)
    return job.store, tally


def _prepare(request: Request) -> tuple[Job, list[SlideSource], Tally]:
    """Nothing is written until all that the user gave has been checked."""
    um_per_px = None if request.um_per_px is None else checked_um_per_px(request.um_per_px)
    sources = find_sources(request.input, request.prefix, request.labels)
    sources.slides = with_pixel_sizes(sources.slides, um_per_px)
    store = find_store(request.out)
    if request.labels:
        known_as = {one.slide_id: other_id(store, one) for one in sources.slides} if store else {}
        sources = attach_labels(sources, request.labels, known_as)
    stored = read_analysis(store) if store else None
    analysis = describe_analysis(stored, request.engine, request.given)
    settings = make_settings(analysis.given)
    if request.scheduler is None and (
        request.device == "cuda" or settings.segment.weights or analysis.engine != DEFAULT_ENGINE
    ):
        ENGINES[analysis.engine].segmenter().check(settings.segment, request.device)

    store = store or create_store(request.out)
    record = RunRecord(
        input=str(request.input.absolute()),
        um_per_px=um_per_px,
        n_slides=len(sources.slides),
        analysis_id=analysis.id,
        analysis=analysis,
        notes=sources.notes,
    )
    try:
        adopt_analysis(store, analysis, request.replace)
        save_run(store, record)
    except STORAGE_ERRORS as error:
        raise unwritable(request.out, error) from error
    job = Job(store, analysis, settings, request.device, request.replace, request.drop_labels)
    return job, sources.slides, Tally(store, record)


def _needs_work(job: Job, admission: Admission, source: SlideSource, tally: Tally) -> bool:
    """Settle a slide here if that takes no reading of images."""
    if source.error:
        tally.slide_failed(source.slide_id, "ingest", source.error)
        return False
    ingested = remembered(job, source)
    if len(ingested) < len(source.fields):
        return True
    try:
        slide = admission.identify(source, ingested)
    except HeldBackError as error:
        tally.count("ingest", "cached")
        tally.slide_failed(source.slide_id, "publish", str(error))
        return False
    result = finished_result(slide)
    if result is None or slide.corrections != read_corrections(job.store, slide.key).current:
        return True
    admission.claim(slide)
    for stage in STAGES:
        tally.count(stage, "cached")
    tally.slide_done(source.slide_id, slide, result)
    return False


def _note_other_analyses(job: Job, tally: Tally) -> None:
    if others := sum(slide.analysis_id != job.analysis.id for slide in all_slides(job.store)):
        tally.record.notes.append(
            f"{others} of the store's slides still have rows from an earlier analysis. Run them "
            f"again, or keep to analysis_id = '{job.analysis.id}' in queries."
        )
