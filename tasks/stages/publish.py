"""Publish: attach the names to a slide's results, and write its three tables."""

import random
import time
from collections import defaultdict

from sperm_core.base.flags import raised
from sperm_core.grade.eligibility import is_crowded
from sperm_core.grade.results import FieldFlag, SlideFlag
from tasks.errors import HeldBackError
from tasks.stages.code_digest import code_digest
from tasks.stages.grade import NOT_COUNTED, read_graded
from tasks.stages.measure import read_measured
from tasks.stages.preprocess import read_shape_and_flags
from tasks.stages.work import Slide
from tasks.storage.digests import digest_of
from tasks.storage.locations import wait_for_reach
from tasks.storage.parquet import Row, encode_rows, schema_of
from tasks.store.analysis import read_analysis
from tasks.store.corrections import read_corrections
from tasks.store.slides import FieldRecord, SlideRecord, is_published, read_slide, save_slide
from tasks.store.store import Store
from tasks.store.tables import TABLES, table_path


def publish(slide: Slide) -> tuple[SlideRecord, bool]:
    """The slide's record, and whether its tables had to be written."""
    store, record = slide.job.store, describe_result(slide)
    if read_corrections(store, slide.key).current != slide.corrections:
        raise HeldBackError("Another run changed its labels meanwhile.", retry_helps=True)
    if any(field.failure and field.failure.transient for field in record.fields):
        wait_for_reach(slide.location)
    stored = read_slide(store, slide.key)
    if stored and stored.result_id == record.result_id and is_published(store, stored):
        record.table_sizes = stored.table_sizes
        if record != stored:
            save_slide(store, record)
        return record, False
    if stored:
        _protect_good_fields(stored, record)
        _protect_newer_analysis(store, stored, record)

    files = {
        table: encode_rows(rows, schema_of(*TABLES[table]))
        for table, rows in _rows(slide, record).items()
    }
    while not _write(store, record, files):
        time.sleep(random.random())
    return record, True


def _write(store: Store, record: SlideRecord, files: dict[str, bytes]) -> bool:
    """False if another run published another result meanwhile, so that the tables may be mixed."""
    key = store.key(record.slide_id)
    # Without its sizes the record says "not published", however the next lines end.
    save_slide(store, record)
    for table in TABLES:
        store.publish(table_path(table, key), files[table])
    now = read_slide(store, key)
    if now and now.result_id != record.result_id:
        return False
    record.table_sizes = {table: len(data) for table, data in files.items()}
    save_slide(store, record)
    return True


def _protect_newer_analysis(store: Store, stored: SlideRecord, record: SlideRecord) -> None:
    if stored.analysis_id != record.analysis_id:
        adopted = read_analysis(store)
        if adopted and adopted.id != record.analysis_id:
            raise HeldBackError("Another run replaced the store's analysis meanwhile.")


def _protect_good_fields(stored: SlideRecord, record: SlideRecord) -> None:
    # A file that cannot be opened has no pages, so its fields are found by its name.
    good = [field for field in stored.fields if not field.failure]
    names = {name for field in good for name in (field.field_id, field.file_name)}
    for field in record.fields:
        if field.failure and field.failure.transient and {field.field_id, field.file_name} & names:
            raise HeldBackError(
                f"Field {field.field_id} failed: {field.failure.message} The slide's earlier "
                "result stays published.",
                retry_helps=True,
            )


def _rows(slide: Slide, record: SlideRecord) -> dict[str, list[Row]]:
    grades, summary = read_graded(slide)
    by_image = defaultdict(list)
    for measured, grade in zip(read_measured(slide), grades, strict=True):
        by_image[measured["index"]].append(measured | grade)

    # Of identical images, the first by name is the one that counts.
    counted_in = {
        field.index: field.field_id for field in reversed(record.fields) if not field.failure
    }
    sperm: list[Row] = []
    fields: list[Row] = []
    for field in record.fields:
        row: Row = {"field_id": field.field_id, "file_name": field.file_name}
        row["image_sha256"] = field.digest
        if field.failure:
            fields.append(row | {"status": "failed", "error": field.failure.message, "flags": []})
            continue
        is_copy = counted_in[field.index] != field.field_id
        for cell in by_image[field.index]:
            best = cell["best_view"] or ([field.index, cell["sperm_id"]] if is_copy else None)
            duplicate = (
                NOT_COUNTED | {"duplicate_of": f"{counted_in[best[0]]}/{best[1]}"} if best else {}
            )
            sperm.append(cell | duplicate | {"field_id": field.field_id})
        fields.append(row | _describe(slide, field, len(by_image[field.index]), is_copy))

    n_failed = sum(field.failure is not None for field in record.fields)
    doubts = {
        SlideFlag.DUPLICATE_SLIDE: slide.is_duplicate,
        SlideFlag.PIXEL_SIZE_MISMATCH: any(field.is_size_disputed for field in record.fields),
        SlideFlag.FAILED_FIELDS: n_failed > 0,
        SlideFlag.FLAGGED_FIELDS: any(row["flags"] for row in fields),
    }
    summary |= {
        "engine": slide.job.analysis.engine,
        "um_per_px": record.um_per_px,
        "stain": record.thresholds["stain"],
        "metadata": record.metadata,
        "n_fields": len(fields),
        "n_fields_failed": n_failed,
        "flags": [*summary["flags"], *raised(doubts)],
    }
    shared = record.model_dump(include={"slide_id", "analysis_id", "result_id"})
    tables = {"sperm": sperm, "fields": fields, "slides": [summary]}
    return {table: [row | shared for row in rows] for table, rows in tables.items()}


def _describe(slide: Slide, field: FieldRecord, n_sperm: int, is_copy: bool) -> Row:
    assert field.index is not None
    shape, flags = read_shape_and_flags(slide.job.store, slide.artifacts["preprocess"], field.index)
    correction = slide.corrections.get(field.digest or "")
    once_labelled = any(other.field_id == field.field_id for other in slide.corrections.values())
    doubts = {
        FieldFlag.CROWDED: not correction and is_crowded(n_sperm, shape, slide.um_per_px),
        FieldFlag.PIXEL_SIZE_MISMATCH: field.is_size_disputed,
        FieldFlag.DUPLICATE_FIELD: is_copy,
        FieldFlag.UNGROUPED_POLYGON: correction and correction.warnings,
        FieldFlag.LABELS_OUTDATED: once_labelled and not correction,
    }
    return {
        "status": "ok",
        "n_sperm": n_sperm,
        "mask_source": "labels" if correction else "engine",
        "height_px": shape[0],
        "width_px": shape[1],
        "flags": [*flags, *raised(doubts)],
    }


def describe_result(slide: Slide) -> SlideRecord:
    """For a slide that has all its artifacts."""
    fields = [_with_outcome(slide, field) for field in slide.fields]
    content = [field.model_dump(exclude={"file"}) | {"name": field.file_name} for field in fields]
    result_id = digest_of(
        slide.slide_id,
        content,
        [
            (correction.field_id, bool(correction.warnings))
            for _, correction in sorted(slide.corrections.items())
        ],
        slide.is_duplicate,
        slide.metadata,
        slide.artifacts["grade"].key,
        code_digest(__name__, "tasks.store.tables"),
    )
    return SlideRecord(
        slide_id=slide.slide_id,
        location=str(slide.location),
        um_per_px=slide.um_per_px,
        stain=slide.stain,
        metadata=slide.metadata,
        thresholds=slide.grade_settings.model_dump(),
        analysis_id=slide.job.analysis.id,
        result_id=result_id[:16],
        fields=fields,
        artifacts=dict(slide.artifacts),
        table_sizes={},
    )


def _with_outcome(slide: Slide, field: FieldRecord) -> FieldRecord:
    if field.index is None:
        return field
    is_image = field.index not in slide.artifacts["preprocess"].failures
    failure = field.failure or slide.artifacts["grade"].failures.get(field.index)
    return field.model_copy(update={"is_image": is_image, "failure": failure})
