"""Which slide a folder is, and whether this run may replace what the store holds for it."""

from pydantic import BaseModel

from tasks.assemble import field_records, notes_on, repeated_ids
from tasks.ingest import Ingested
from tasks.sources import SlideSource
from tasks.store.corrections import read_corrections, save_corrections
from tasks.store.slides import SlideRecord, content_digest, read_slide
from tasks.work import Job, Slide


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

    def identify(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        """Writes nothing."""
        assert source.um_per_px is not None
        fields = field_records(source, ingested)
        if clash := repeated_ids(fields):
            raise HeldBackError(clash)
        digests = [field.digest for field in fields]
        known = self._known_as(source, set(filter(None, digests)))
        slide_id = known.slide_id if known else source.slide_id
        key = self._store.key(slide_id)

        corrections = {} if self._job.drop_labels else read_corrections(self._store, key).current
        imported = (one for _, file in sorted(ingested.items()) for one in file.fields)
        corrections |= {
            one.digest: one.correction for one in imported if one.digest and one.correction
        }
        for field in fields:
            field.corrected = field.digest in corrections
        # What a sheet once said stays with the slide, but not with another that takes its name.
        is_same = known is not None and bool(_good_digests(known) & set(digests))
        described = known if known and is_same and source.metadata is None else source
        return Slide(
            job=self._job,
            slide_id=slide_id,
            location=source.location,
            um_per_px=source.um_per_px,
            stain=described.stain or "",
            metadata=described.metadata or {},
            fields=fields,
            stamps={str(file.image): ingested[file.field_id].stamp for file in source.fields},
            corrections=corrections,
            is_duplicate=any(digests) and self._owner(content_digest(digests)) not in (None, key),
            notes=notes_on(source, ingested),
        )

    def admit(self, source: SlideSource, ingested: dict[str, Ingested]) -> Slide:
        slide = self.identify(source, ingested)
        save_corrections(self._store, slide.key, slide.corrections)
        self._point(self._folder_path(source), slide.key)
        if not slide.is_duplicate:
            content = content_digest([field.digest for field in slide.fields])
            self._owners_in_run[content] = slide.key
            self._point(f"index/contents/{content}.json", slide.key)
        return slide

    def _known_as(self, source: SlideSource, digests: set[str]) -> SlideRecord | None:
        """The stored slide that this one would replace."""
        known = read_slide(self._store, self._store.key(source.slide_id))
        if not (known and _good_digests(known) & digests):
            alias = self._follow(self._folder_path(source))
            if alias and _good_digests(alias) & digests and alias.slide_id not in self._ids_in_run:
                known = alias
        if known is None or self._job.replace or not _good_digests(known):
            return known
        if not _good_digests(known) & digests:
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
        record = self._follow(f"index/contents/{content}.json")
        return self._store.key(record.slide_id) if record and record.content == content else None

    def _folder_path(self, source: SlideSource) -> str:
        return f"index/folders/{self._store.key(str(source.location))}.json"

    def _follow(self, path: str) -> SlideRecord | None:
        pointer = self._store.load(path, _Pointer)
        return read_slide(self._store, pointer.slide_key) if pointer else None

    def _point(self, path: str, slide_key: str) -> None:
        if self._store.load(path, _Pointer) != (pointer := _Pointer(slide_key=slide_key)):
            self._store.save(path, pointer)


def _good_digests(record: SlideRecord) -> set[str | None]:
    """Two patients' folders may hold the same broken file, such as an empty one."""
    return {field.digest for field in record.fields if field.is_image}
