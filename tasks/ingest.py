"""Ingest: the digest of each image, and a person's labels taken into the store."""

import hashlib
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from sperm_core.errors import InputError
from sperm_core.formats.images import decode_image
from tasks.code_digest import code_digest, file_digest
from tasks.label_files import read_labels
from tasks.sources import FieldSource, SlideSource
from tasks.stages import PassingFailureError
from tasks.store.artifacts import Failure
from tasks.store.corrections import Correction, keep_masks, masks_path
from tasks.store.store import DamagedRecordError, Store, cause, digest_of
from tasks.work import Mapper


class Ingested(BaseModel):
    """One field. The stamps say which state of its files this is about."""

    image_stamp: str = ""
    labels_stamp: str = ""
    digest: str | None = None
    correction: Correction | None = None
    failure: Failure | None = None


class _Memory(BaseModel):
    fields: dict[str, Ingested] = {}


def remembered(store: Store, source: SlideSource) -> dict[str, Ingested]:
    """The fields whose files have not changed since they were last read, by id."""
    try:
        memory = store.load(_memory_path(store, source), _Memory) or _Memory()
    except DamagedRecordError:
        return {}
    known = {}
    for field in source.fields:
        old = memory.fields.get(field.field_id)
        if old is None or old.image_stamp != _stamp(field.image):
            continue
        if not field.labels:
            known[field.field_id] = Ingested(image_stamp=old.image_stamp, digest=old.digest)
        elif old.labels_stamp == _labels_stamp(field) and _is_kept(store, old.correction):
            known[field.field_id] = old
    return known


def ingest(
    store: Store, source: SlideSource, mapper: Mapper, is_last_try: bool
) -> dict[str, Ingested]:
    fields = remembered(store, source)
    todo = [field for field in source.fields if field.field_id not in fields]
    for field, outcome in zip(todo, mapper(partial(_read, store), todo), strict=True):
        fields[field.field_id] = (
            Ingested(failure=outcome) if isinstance(outcome, Failure) else outcome
        )
    lasting = {k: one for k, one in fields.items() if not (one.failure and one.failure.passing)}
    store.save(_memory_path(store, source), _Memory(fields=lasting))
    if len(lasting) < len(fields) and not is_last_try:
        raise PassingFailureError
    return fields


def _read(store: Store, field: FieldSource) -> Ingested:
    # Stamped first: a file that changes while it is read is read again by the next run.
    result = Ingested(image_stamp=_stamp(field.image), labels_stamp=_labels_stamp(field))
    if not field.labels:
        return result.model_copy(update={"digest": file_digest(field.image)})

    data = field.image.read_bytes()
    result.digest = hashlib.sha256(data).hexdigest()
    try:
        labels = read_labels(field.labels, field.field_id, decode_image(data).shape[:2])
        if labels.by_person:
            if labels.receipt and labels.receipt.image_digest != result.digest:
                raise InputError(
                    f"{field.labels[0].name} was exported for another image of this name. "
                    "Remove it, or restore that image."
                )
            masks, warnings = keep_masks(store, labels.sperm), list(labels.warnings)
            result.correction = Correction(field_id=field.field_id, masks=masks, warnings=warnings)
    except InputError as error:
        result.failure = Failure(message=str(error))
    except OSError as error:
        message = f"Cannot read its labels, {field.labels[0].name}: {cause(error)}."
        result.failure = Failure(message=message, passing=True)
    return result


def _stamp(*files: Path) -> str:
    """ctime cannot be set back, so this also tells a copy that kept the old size and mtime."""
    try:
        stats = [(file.name, file.stat()) for file in files]
    except OSError:
        return "missing"
    return digest_of([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


def _labels_stamp(field: FieldSource) -> str:
    return (
        digest_of(_stamp(*field.labels), code_digest("tasks.label_files")) if field.labels else ""
    )


def _is_kept(store: Store, correction: Correction | None) -> bool:
    return correction is None or bool(store.size(masks_path(correction.masks)))


def _memory_path(store: Store, source: SlideSource) -> str:
    return f"index/files/{store.key(str(source.location))}.json"
