"""Which slide a folder is, and whether this run may replace what the store holds for it."""

from contextlib import suppress
from pathlib import Path

from sperm_core.base.errors import InputError
from tasks.admission.fields import (
    field_records,
    lost_fields,
    notes_on,
    repeated_ids,
    scan_record,
    with_size_of_scan,
)
from tasks.admission.identity import is_same_slide
from tasks.admission.labels import merge_labels
from tasks.admission.numbering import with_sperm_ids
from tasks.admission.pointers import folder_pointer, follow, point, read_pointer
from tasks.admission.removed import RemovedSlides
from tasks.admission.renames import find_earlier_name, mark_files
from tasks.admission.same_field import find_same_fields
from tasks.errors import HeldBackError, RemovedError
from tasks.inputs.sources import SlideSource
from tasks.stages.ingest import Ingested, image_digest
from tasks.stages.work import Job, Slide
from tasks.storage.files import fetch
from tasks.storage.locations import stored_location
from tasks.store import layout
from tasks.store.analyses import read_known_slide, view
from tasks.store.layout import record_path
from tasks.store.people.corrections import Corrections, read_corrections, save_corrections
from tasks.store.slides import FieldRecord, SlideRecord, content_digest, read_slide
from tasks.store.store import Store


class Admission:
    """Admits a run's slides one by one, in a fixed order, so that the outcome is repeatable."""

    def __init__(self, job: Job, sources: list[SlideSource]) -> None:
        self._job, self._store = job, job.store
        self.removed = RemovedSlides(job.store, job.replace)
        self._ids_in_run = {source.slide_id for source in sources}
        self._owners_in_run: dict[str, str] = {}
        self._claimed: dict[str, str] = {}

    def identify(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        """Tell which slide it is. Threads may call it at once: only a removed slide is written."""
        try:
            return self._identify(source, ingested)
        except RemovedError as error:
            self.removed.forget(source, ingested, error.slide_key)
            raise

    def _identify(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        source = with_size_of_scan(source, ingested)
        assert source.um_per_px is not None
        store = self._store
        read = [field for _, file in sorted(ingested.items()) for field in file.fields]
        digests = {field.digest for field in read if field.digest}
        files = {str(file.image): ingested[file.field_id] for file in source.fields}
        stamps = {name: file.stamp for name, file in files.items()}
        known, is_same = self._known_as(source, digests)
        slide_id = known.slide_id if known else source.slide_id
        key = store.key(slide_id)
        renamed_from = find_earlier_name(store, source, key, stamps, digests)
        if renamed_from and store.analysis:
            _refuse_early_rename(store, renamed_from)
        own = read_slide(store, key) if store.analysis else known
        stored = read_corrections(store, key)
        before = stored
        if renamed_from and not stored.current.keys() & digests:
            before = read_corrections(store, store.key(renamed_from.slide_id))

        same = find_same_fields(ingested, () if self._job.drop_labels else before.current)
        fields = field_records(source, ingested, same)
        self.removed.check(key, fields, known)
        scan = scan_record(self._job, source, ingested)
        if clash := repeated_ids(fields):
            raise HeldBackError(clash)
        if known and known.good_digests and not self._job.replace:
            if not is_same:
                raise _another_patient(known, fields)
            if own:
                _refuse_other_settings(own, source)
        if renamed_from and not self._job.replace:
            _refuse_other_settings(renamed_from, source)

        content = content_digest([field.digest for field in fields])
        owner = self._owner(content, known) if digests else None
        if renamed_from and owner == store.key(renamed_from.slide_id):
            owner = None
        notes = [f"It was {renamed_from.slide_id}, and was renamed."] if renamed_from else []
        if owner and owner != key and not known and (first := read_known_slide(store, owner)[1]):
            notes.append(f"It has the same images as {first.slide_id}.")
        if owner and owner != key and before == Corrections():
            before = self._inherited(owner)
        corrections, label_notes = merge_labels(
            before, [field.correction for field in read if field.correction], self._job.drop_labels
        )
        for field in fields:
            field.corrected = field.digest in corrections
        earlier = known if is_same else renamed_from
        corrections = with_sperm_ids(store, corrections, before, earlier)
        # What a sheet once said stays with the slide, but not with another that takes its name.
        described = earlier if earlier and source.metadata is None else source
        notes += label_notes + same.notes + notes_on(source, ingested)
        return Slide(
            job=self._job,
            slide_id=slide_id,
            location=source.location,
            um_per_px=source.um_per_px,
            stain=source.stain or described.stain or "",
            metadata=described.metadata or {},
            sample_id=described.sample_id,
            fields=fields,
            scan=scan,
            stamps=stamps,
            n_pixels={name: file.n_pixels for name, file in files.items()},
            corrections=corrections,
            stored=own,
            has_new_labels=corrections != stored.current,
            is_duplicate=owner not in (None, key),
            renamed_from=renamed_from,
            notes=notes + lost_fields(earlier, source, digests),
        )

    def admit(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        slide = self.identify(source, ingested)
        self.claim(slide)
        if slide.has_new_labels:
            save_corrections(self._store, slide.key, slide.corrections)
        point(self._store, folder_pointer(self._store, str(source.location)), slide.key)
        if slide.renamed_from is None:
            mark_files(slide)
        if not slide.is_duplicate:
            content = content_digest([field.digest for field in slide.fields])
            self._owners_in_run[content] = slide.key
            point(self._store, record_path(layout.CONTENT_INDEX, content), slide.key)
        return slide

    def claim(self, slide: Slide) -> None:
        """Keep any other folder of this run from publishing under its id."""
        if other := self._claimed.get(slide.key):
            raise HeldBackError(
                f"The store knows both this folder and {other} as {slide.slide_id}. Run them apart."
            )
        self._claimed[slide.key] = str(slide.location)

    def _inherited(self, owner: str) -> Corrections:
        """Give the corrections of a folder that was moved by copying it, as on S3."""
        theirs = read_corrections(self._store, owner)
        if theirs != Corrections() and (before := read_slide(self._store, owner)):
            is_gone = not any(stored_location(field.file).is_file() for field in before.fields)
            return theirs if is_gone else Corrections()
        return Corrections()

    def _known_as(self, source: SlideSource, digests: set[str]) -> tuple[SlideRecord | None, bool]:
        """Give the stored slide that this one would replace, and whether it is the same smear."""
        store = self._store
        shown, known = read_known_slide(store, store.key(source.slide_id))
        if known and is_same_slide(shown, known, source, digests):
            return known, True
        alias = follow(store, folder_pointer(store, str(source.location)))
        is_free = alias and alias.slide_id not in self._ids_in_run
        if alias and is_free and is_same_slide(shown, alias, source, digests):
            return alias, True
        return known, False

    def _owner(self, content: str, known: SlideRecord | None) -> str | None:
        """Give the key of the slide that had these images first, and still has them."""
        if content in self._owners_in_run:
            return self._owners_in_run[content]
        if not (key := read_pointer(self._store, record_path(layout.CONTENT_INDEX, content))):
            return None
        is_known = known and self._store.key(known.slide_id) == key
        record = known if is_known else read_known_slide(self._store, key)[1]
        return key if record and record.content == content else None


def _another_patient(known: SlideRecord, fields: list[FieldRecord]) -> HeldBackError:
    for field in fields:
        if field.failure and field.failure.transient:
            return HeldBackError(f"An image failed: {field.failure.message}", retry_helps=True)
    shared = known.good_digests & {field.digest for field in fields}
    return HeldBackError(
        f"The store has a slide of this name, with {'too few' if shared else 'none'} of these "
        "images: it may be another patient. Pass --replace to overwrite it, or use --prefix or "
        "another folder name."
    )


def _refuse_early_rename(store: Store, earlier: SlideRecord) -> None:
    """Renaming moves the slide in every analysis, and a named one must leave `tables/` alone."""
    if read_slide(view(store), store.key(earlier.slide_id)):
        raise HeldBackError(
            f"It was {earlier.slide_id}, and was renamed. Run it once without --analysis first."
        )


def _refuse_other_settings(known: SlideRecord, source: SlideSource) -> None:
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
    """Give the id that the store will keep this folder under, if that is not its own."""
    known = follow(store, folder_pointer(store, str(source.location)))
    if known and known.slide_id != source.slide_id:
        files = {file.image.name: file.image for file in source.fields}
        for field in known.fields:
            with suppress(KeyError, OSError, InputError):
                if (
                    field.is_image
                    and not field.tile
                    and image_digest(fetch(files[Path(field.file).name])[0], field.plane)
                    == field.digest
                ):
                    return known.slide_id
    return None
