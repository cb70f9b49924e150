"""Which slide a folder is, and whether this run may replace what the store holds for it."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from sperm_core.base.errors import InputError
from tasks.admission.fields import field_records, lost_fields, notes_on, repeated_ids
from tasks.admission.labels import merge_labels
from tasks.admission.removed import RemovedSlides
from tasks.admission.same_field import find_same_fields
from tasks.errors import HeldBackError, RemovedError
from tasks.inputs.sources import SlideSource
from tasks.stages.ingest import Ingested, image_digest
from tasks.stages.work import Job, Slide
from tasks.storage.files import fetch
from tasks.storage.locations import stored_location
from tasks.store import layout
from tasks.store.artifacts import Failure
from tasks.store.corrections import Corrections, read_corrections, save_corrections
from tasks.store.layout import record_path
from tasks.store.slides import SlideRecord, content_digest, read_slide
from tasks.store.store import DamagedRecordError, Store


class _Pointer(BaseModel):
    slide_key: str


class Admission:
    """Admits a run's slides one by one, in a fixed order, so that the outcome is repeatable."""

    def __init__(self, job: Job, sources: list[SlideSource]) -> None:
        self._job, self._store = job, job.store
        self.removed = RemovedSlides(job.store, job.replace)
        self._ids_in_run = {source.slide_id for source in sources}
        self._owners_in_run: dict[str, str] = {}
        self._claimed: dict[str, str] = {}

    def identify(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        """Writes nothing, unless the slide was removed. Threads may call it at once."""
        try:
            return self._identify(source, ingested)
        except RemovedError as error:
            self.removed.forget(source, ingested, error.slide_key)
            raise

    def _identify(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        assert source.um_per_px is not None
        same = find_same_fields(ingested, ())
        fields = field_records(source, ingested, same)
        digests = [field.digest for field in fields]
        transient = (field.failure for field in fields if field.failure and field.failure.transient)
        known = self._known_as(source, set(filter(None, digests)))
        slide_id = known.slide_id if known else source.slide_id
        key = self._store.key(slide_id)
        self.removed.check(key, fields, known)
        if clash := repeated_ids(fields):
            raise HeldBackError(clash)
        if known and known.good_digests and not self._job.replace:
            _refuse_another(known, source, set(filter(None, digests)), next(transient, None))

        owner = self._owner(content_digest(digests), known) if any(digests) else None
        stored = read_corrections(self._store, key)
        read = (field for _, file in sorted(ingested.items()) for field in file.fields)
        corrections, notes = merge_labels(
            self._inherited(owner)
            if owner and owner != key and stored == Corrections()
            else stored,
            [field.correction for field in read if field.correction],
            self._job.drop_labels,
        )
        for field in fields:
            field.corrected = field.digest in corrections
        # What a sheet once said stays with the slide, but not with another that takes its name.
        is_same = known is not None and bool(known.good_digests & set(digests))
        described = known if known and is_same and source.metadata is None else source
        files = {str(file.image): ingested[file.field_id] for file in source.fields}
        return Slide(
            job=self._job,
            slide_id=slide_id,
            location=source.location,
            um_per_px=source.um_per_px,
            stain=source.stain or described.stain or "",
            metadata=described.metadata or {},
            fields=fields,
            stamps={name: file.stamp for name, file in files.items()},
            n_pixels={name: file.n_pixels for name, file in files.items()},
            corrections=corrections,
            stored=known,
            has_new_labels=corrections != stored.current,
            is_duplicate=owner not in (None, key),
            notes=notes
            + same.notes
            + notes_on(source, ingested)
            + lost_fields(known if is_same else None, fields),
        )

    def admit(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        slide = self.identify(source, ingested)
        self.claim(slide)
        if slide.has_new_labels:
            save_corrections(self._store, slide.key, slide.corrections)
        self._point(_folder_path(self._store, source), slide.key)
        if not slide.is_duplicate:
            content = content_digest([field.digest for field in slide.fields])
            self._owners_in_run[content] = slide.key
            self._point(record_path(layout.CONTENT_INDEX, content), slide.key)
        return slide

    def claim(self, slide: Slide) -> None:
        """No other folder of this run may now publish under its id."""
        if other := self._claimed.get(slide.key):
            raise HeldBackError(
                f"The store knows both this folder and {other} as {slide.slide_id}. Run them apart."
            )
        self._claimed[slide.key] = str(slide.location)

    def _inherited(self, owner: str) -> Corrections:
        """A folder that was renamed brings its corrections along."""
        theirs = read_corrections(self._store, owner)
        if theirs != Corrections() and (before := read_slide(self._store, owner)):
            is_gone = not any(stored_location(field.file).is_file() for field in before.fields)
            return theirs if is_gone else Corrections()
        return Corrections()

    def _known_as(self, source: SlideSource, digests: set[str]) -> SlideRecord | None:
        """The stored slide that this one would replace."""
        known = read_slide(self._store, self._store.key(source.slide_id))
        if not (known and known.good_digests & digests):
            alias = _follow(self._store, _folder_path(self._store, source))
            if alias and alias.good_digests & digests and alias.slide_id not in self._ids_in_run:
                return alias
        return known

    def _owner(self, content: str, known: SlideRecord | None) -> str | None:
        """The key of the slide that had these images first, and still has them."""
        if content in self._owners_in_run:
            return self._owners_in_run[content]
        if not (key := read_pointer(self._store, record_path(layout.CONTENT_INDEX, content))):
            return None
        is_known = known and self._store.key(known.slide_id) == key
        record = known if is_known else read_slide(self._store, key)
        return key if record and record.content == content else None

    def _point(self, path: str, slide_key: str) -> None:
        if read_pointer(self._store, path) != slide_key:
            self._store.save(path, _Pointer(slide_key=slide_key))


def _refuse_another(
    known: SlideRecord, source: SlideSource, digests: set[str], transient: Failure | None
) -> None:
    if not known.good_digests & digests:
        if transient:
            raise HeldBackError(f"An image failed: {transient.message}", retry_helps=True)
        raise HeldBackError(
            "The store has a slide of this name, with none of these images: it may be another "
            "patient. Pass --replace to overwrite it, or use --prefix or another folder name."
        )
    if known.um_per_px != source.um_per_px:
        raise HeldBackError(
            f"It was analysed at {known.um_per_px:g} µm per pixel, and this run says "
            f"{source.um_per_px:g}. Check the pixel size, or pass --replace."
        )
    # A sheet speaks of this slide. A source's stain may have been changed for new slides only.
    stain = known.thresholds["stain"]
    if source.metadata is None and source.stain and source.stain != stain:
        raise HeldBackError(
            f"It was graded as {stain}, and this run says {source.stain}. Check the stain, or "
            "pass --replace."
        )


def other_id(store: Store, source: SlideSource) -> str | None:
    """The id that the store will keep this folder under, if that is not its own."""
    known = _follow(store, _folder_path(store, source))
    if known and known.slide_id != source.slide_id:
        files = {file.image.name: file.image for file in source.fields}
        for field in known.fields:
            with suppress(KeyError, OSError, InputError):
                if (
                    field.is_image
                    and image_digest(fetch(files[Path(field.file).name])[0], field.plane)
                    == field.digest
                ):
                    return known.slide_id
    return None


def read_pointer(store: Store, path: str) -> str | None:
    """A slide's key. The index is written again as slides are admitted, so damage is no loss."""
    with suppress(DamagedRecordError):
        if pointer := store.load(path, _Pointer):
            return pointer.slide_key
    return None


def _folder_path(store: Store, source: SlideSource) -> str:
    return record_path(layout.FOLDER_INDEX, store.key(str(source.location)))


def _follow(store: Store, path: str) -> SlideRecord | None:
    key = read_pointer(store, path)
    return read_slide(store, key) if key else None
