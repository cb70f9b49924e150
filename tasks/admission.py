"""Which slide a folder is, and whether this run may replace what the store holds for it."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from sperm_core.errors import InputError
from tasks.assemble import field_records, lost_fields, notes_on, repeated_ids
from tasks.ingest import Ingested, image_digest
from tasks.merge_labels import merge_labels
from tasks.sources import SlideSource
from tasks.store.artifacts import Failure
from tasks.store.corrections import Corrections, read_corrections, save_corrections
from tasks.store.locations import Location, stored_location
from tasks.store.slides import SlideRecord, content_digest, read_slide
from tasks.store.store import Store
from tasks.work import Job, Slide, fetch


class HeldBackError(Exception):
    """Publishing this slide might overwrite a result that the user wants. The text has names."""

    def __init__(self, message: str, retry_helps: bool = False) -> None:
        super().__init__(message)
        self.retry_helps = retry_helps


class _Pointer(BaseModel):
    slide_key: str


class Admission:
    """Admits a run's slides one by one, in a fixed order, so that the outcome is repeatable."""

    def __init__(self, job: Job, sources: list[SlideSource]) -> None:
        self._job, self._store = job, job.store
        self._ids_in_run = {source.slide_id for source in sources}
        self._owners_in_run: dict[str, str] = {}
        self._claimed: dict[str, Location] = {}

    def identify(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        """Writes nothing."""
        assert source.um_per_px is not None
        fields = field_records(source, ingested)
        if clash := repeated_ids(fields):
            raise HeldBackError(clash)
        digests = [field.digest for field in fields]
        passing = (one.failure for one in fields if one.failure and one.failure.passing)
        known = self._known_as(source, set(filter(None, digests)), next(passing, None))
        slide_id = known.slide_id if known else source.slide_id
        key = self._store.key(slide_id)
        if other := self._claimed.get(key):
            raise HeldBackError(
                f"The store knows both this folder and {other} as {slide_id}. Run them apart."
            )

        owner = self._owner(content_digest(digests)) if any(digests) else None
        read = (one for _, file in sorted(ingested.items()) for one in file.fields)
        corrections, notes = merge_labels(
            self._stored_corrections(key, owner),
            [one.correction for one in read if one.correction],
            self._job.drop_labels,
        )
        for field in fields:
            field.corrected = field.digest in corrections
        # What a sheet once said stays with the slide, but not with another that takes its name.
        is_same = known is not None and bool(_good_digests(known) & set(digests))
        described = known if known and is_same and source.metadata is None else source
        files = {str(file.image): ingested[file.field_id] for file in source.fields}
        return Slide(
            job=self._job,
            slide_id=slide_id,
            location=source.location,
            um_per_px=source.um_per_px,
            stain=described.stain or "",
            metadata=described.metadata or {},
            fields=fields,
            stamps={name: file.stamp for name, file in files.items()},
            n_pixels={name: file.n_pixels for name, file in files.items()},
            corrections=corrections,
            is_duplicate=owner not in (None, key),
            notes=notes
            + notes_on(source, ingested)
            + lost_fields(known if is_same else None, fields),
        )

    def admit(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        slide = self.identify(source, ingested)
        self.claim(slide)
        save_corrections(self._store, slide.key, slide.corrections)
        self._point(_folder_path(self._store, source), slide.key)
        if not slide.is_duplicate:
            content = content_digest([field.digest for field in slide.fields])
            self._owners_in_run[content] = slide.key
            self._point(f"index/contents/{content}.json", slide.key)
        return slide

    def claim(self, slide: Slide) -> None:
        """No other folder of this run may now publish under its id."""
        self._claimed[slide.key] = slide.location

    def _stored_corrections(self, key: str, owner: str | None) -> Corrections:
        """A folder that was renamed brings its corrections along."""
        stored = read_corrections(self._store, key)
        if owner and stored == Corrections():
            before = read_slide(self._store, owner)
            if before and not any(stored_location(field.file).is_file() for field in before.fields):
                return read_corrections(self._store, owner)
        return stored

    def _known_as(
        self, source: SlideSource, digests: set[str], passing: Failure | None
    ) -> SlideRecord | None:
        """The stored slide that this one would replace."""
        known = read_slide(self._store, self._store.key(source.slide_id))
        if not (known and _good_digests(known) & digests):
            alias = _follow(self._store, _folder_path(self._store, source))
            if alias and _good_digests(alias) & digests and alias.slide_id not in self._ids_in_run:
                known = alias
        if known is None or self._job.replace or not _good_digests(known):
            return known
        if not _good_digests(known) & digests:
            if passing:
                raise HeldBackError(f"An image failed: {passing.message}", retry_helps=True)
            raise HeldBackError(
                "The store has a slide of this name, with none of these images: it may be another "
                "patient. Pass --replace to overwrite it, or use --prefix or another folder name."
            )
        if known.um_per_px != source.um_per_px:
            raise HeldBackError(
                f"It was analysed at {known.um_per_px:g} µm per pixel, and this run says "
                f"{source.um_per_px:g}. Check the pixel size, or pass --replace."
            )
        return known

    def _owner(self, content: str) -> str | None:
        """The key of the slide that had these images first, and still has them."""
        if content in self._owners_in_run:
            return self._owners_in_run[content]
        record = _follow(self._store, f"index/contents/{content}.json")
        return self._store.key(record.slide_id) if record and record.content == content else None

    def _point(self, path: str, slide_key: str) -> None:
        if self._store.load(path, _Pointer) != (pointer := _Pointer(slide_key=slide_key)):
            self._store.save(path, pointer)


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


def _folder_path(store: Store, source: SlideSource) -> str:
    return f"index/folders/{store.key(str(source.location))}.json"


def _follow(store: Store, path: str) -> SlideRecord | None:
    pointer = store.load(path, _Pointer)
    return read_slide(store, pointer.slide_key) if pointer else None


def _good_digests(record: SlideRecord) -> set[str | None]:
    """Two patients' folders may hold the same broken file, such as an empty one."""
    return {field.digest for field in record.fields if field.is_image}
