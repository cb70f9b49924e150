"""Which slide a folder is, and whether this run may replace what the store holds for it."""

from pydantic import BaseModel

from tasks.ingest import Ingested
from tasks.sources import SlideSource
from tasks.store.corrections import read_corrections, save_corrections
from tasks.store.slides import FieldRecord, SlideRecord, content_digest, read_slide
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
        digests = sorted({one.digest for one in ingested.values() if one.digest})
        slide_id = self._slide_id(source, set(digests))
        key = self._store.key(slide_id)

        corrections = {} if self._job.drop_labels else read_corrections(self._store, key).current
        corrections |= {
            one.digest: one.correction
            for _, one in sorted(ingested.items())
            if one.digest and one.correction
        }
        index_of = {digest: index for index, digest in enumerate(digests)}
        fields = [
            FieldRecord(
                field_id=field.field_id,
                file=str(field.image),
                digest=one.digest,
                index=index_of.get(one.digest or ""),
                corrected=one.digest in corrections,
                failure=one.failure,
            )
            for field in source.fields
            for one in [ingested[field.field_id]]
        ]
        owner = self._owner(content_digest([*digests])) if digests else None
        return Slide(
            self._job, slide_id, source.location, fields, corrections, owner not in (None, key)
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

    def _slide_id(self, source: SlideSource, digests: set[str]) -> str:
        known = read_slide(self._store, self._store.key(source.slide_id))
        if not (known and _good_digests(known) & digests):
            alias = self._follow(self._folder_path(source))
            if alias and _good_digests(alias) & digests and alias.slide_id not in self._ids_in_run:
                known = alias
        if known is None:
            return source.slide_id
        if self._job.replace or not _good_digests(known):
            return known.slide_id
        if not _good_digests(known) & digests:
            raise HeldBackError(
                "The store has a slide of this name, with none of these images: it may be another "
                "patient. Pass --replace to overwrite it, or use --prefix or another folder name."
            )
        if known.um_per_px != self._job.um_per_px:
            raise HeldBackError(
                f"It was analysed at {known.um_per_px:g} µm per pixel, and this run says "
                f"{self._job.um_per_px:g}. Check --um-per-px, or pass --replace."
            )
        return known.slide_id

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
