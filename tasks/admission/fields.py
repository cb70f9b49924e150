"""From a slide's ingested files to its fields, and what is worth telling the user about them."""

from collections import Counter
from dataclasses import replace

from sperm_core.base.errors import InputError
from sperm_core.base.pixel_size import same_pixel_size
from sperm_core.base.wording import listed
from sperm_core.formats.pixels import check_resampled_size
from sperm_core.scans.scan import too_coarse
from tasks.admission.same_field import SameFields
from tasks.errors import HeldBackError
from tasks.inputs.sources import SlideSource
from tasks.stages.ingest import Ingested
from tasks.stages.work import Job
from tasks.storage.names import as_text
from tasks.store.artifacts import Failure
from tasks.store.people.verdicts import in_force, read_verdicts
from tasks.store.scans import ScanRecord
from tasks.store.slides import FieldRecord, SlideRecord
from tasks.store.store import Store


def field_records(
    source: SlideSource, ingested: dict[str, Ingested], same: SameFields
) -> list[FieldRecord]:
    """List the fields by id. Each that can be analysed gets its place in the artifacts."""
    assert source.um_per_px is not None
    fields, usable = [], set()
    for file in source.fields:
        read = ingested[file.field_id]
        agrees = read.um_per_px is not None and same_pixel_size(read.um_per_px, source.um_per_px)
        listed_fields = read.fields[:1] if source.is_scan else read.fields
        for found in (found for found in listed_fields if found.field_id not in same.left_out):
            failure = found.failure or _too_large(read, source.um_per_px)
            if message := same.failures.get(found.field_id):
                failure = Failure(message=message)
            if not failure and source.is_size_from_metadata and not agrees:
                stated = f"{read.um_per_px:g} µm per pixel" if read.um_per_px else "no pixel size"
                failure = Failure(
                    message=f"Its metadata gives {stated}, but that of the slide's first image "
                    f"{source.um_per_px:g} µm. Move it to a slide of its own, or give --um-per-px."
                )
            if not failure:
                usable.add(found.field_id)
            fields.append(
                FieldRecord(
                    field_id=found.field_id,
                    file=str(file.image),
                    plane=found.plane,
                    digest=found.digest,
                    file_digest=found.file_digest,
                    pixels=found.pixels,
                    captured_at=read.captured_at,
                    is_size_disputed=read.um_per_px is not None and not agrees and not failure,
                    failure=failure or found.labels_failure,
                )
            )
    digests = sorted({field.digest or "" for field in fields if field.field_id in usable})
    index_of = {digest: index for index, digest in enumerate(digests)}
    for field in fields:
        field.index = index_of[field.digest or ""] if field.field_id in usable else None
    return sorted(fields, key=lambda field: field.field_id)


def with_size_of_scan(source: SlideSource, ingested: dict[str, Ingested]) -> SlideSource:
    """Give a scan that the user gave no pixel size the one that ingest read."""
    if source.um_per_px:
        return source
    (file,) = ingested.values()
    _hold_back(file.fields[0].failure)
    return replace(source, um_per_px=file.um_per_px, is_size_from_metadata=True)


def scan_record(job: Job, source: SlideSource, ingested: dict[str, Ingested]) -> ScanRecord | None:
    """Begin a scan's record, or refuse the scan before any of it is analysed."""
    if not source.is_scan:
        return None
    (file,) = ingested.values()
    for field in file.fields:
        _hold_back(field.failure or field.labels_failure)
    assert source.um_per_px and file.scan_shape
    if source.um_per_px > (limit := job.settings.preprocess.max_um_per_px):
        raise HeldBackError(too_coarse(source.um_per_px, limit))
    return ScanRecord(shape=file.scan_shape)


def _hold_back(failure: Failure | None) -> None:
    if failure:
        raise HeldBackError(failure.message, failure.transient)


def _too_large(file: Ingested, um_per_px: float) -> Failure | None:
    try:
        check_resampled_size(file.n_pixels, um_per_px)
    except InputError as error:
        return Failure(message=str(error))
    return None


def repeated_ids(fields: list[FieldRecord]) -> str | None:
    """Word the clash, if a file is named like a page of another."""
    counts = Counter(field.field_id for field in fields)
    files = [field.file_name for field in fields if counts[field.field_id] > 1]
    return f"{' and '.join(files)} would have one field_id. Rename one." if files else None


def lost_fields(known: SlideRecord | None, source: SlideSource, digests: set[str]) -> list[str]:
    names = {as_text(file.image.name) for file in source.fields}
    gone = [
        old.field_id
        for old in (known.fields if known else [])
        if old.is_image and old.file_name not in names and old.identity not in digests
    ]
    return (
        [f"These fields are gone from the input, and so from the tables: {listed(gone)}."]
        if gone
        else []
    )


def lost_verdicts(store: Store, known: SlideRecord | None, digests: set[str]) -> list[str]:
    gone = known.good_digests - digests if known and known.verdicts else set()
    judged = {verdict.image for verdict in in_force(read_verdicts(store, "overruling", gone))}
    ids = [old.field_id for old in (known.fields if known else []) if old.digest in judged]
    return [f"The verdicts on {listed(ids)} no longer count: those pixels are gone."] if ids else []


def notes_on(source: SlideSource, ingested: dict[str, Ingested]) -> list[str]:
    notes = list(source.notes)
    for file in source.fields:
        read = ingested[file.field_id]
        notes += [f"{file.image.name}: {read.note}"] if read.note else []
        notes += [field.labels_note for field in read.fields if field.labels_note]
        strays = set(file.labels) - {field.field_id for field in read.fields}
        if strays and not read.fields[0].failure:
            notes.append(
                f"The labels of {listed(sorted(strays))} match no page of {file.image.name}."
            )
    return notes
