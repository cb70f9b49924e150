"""What stages are given: a job, a slide, and one of its images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from sperm_core.grade.settings import GradeSettings
from sperm_core.settings import Settings, make_settings
from tasks.storage.files import fetch, stamp
from tasks.storage.locations import Location, stored_location
from tasks.store.analysis import Analysis
from tasks.store.artifacts import Artifact
from tasks.store.corrections import Correction
from tasks.store.slides import FieldRecord, SlideRecord
from tasks.store.store import Store

Result = TypeVar("Result")


@dataclass(frozen=True, repr=False)
class Job:
    """What is the same for all slides of a run."""

    store: Store
    analysis: Analysis
    settings: Settings
    device: str = "auto"
    replace: bool = False
    drop_labels: bool = False


@dataclass(frozen=True, repr=False)
class FieldWork:
    """All that a worker needs for one image."""

    job: Job
    index: int
    um_per_px: float
    stain: str
    file: Location
    plane: int | None
    stamp: str
    labels: str | None
    artifacts: dict[str, Artifact]
    n_pixels: int = 0
    """Of its file's largest picture."""
    in_hand: dict[str, Any] = field(default_factory=dict)
    """What earlier stages have left of this field in the worker's memory."""

    def read(self, decode: Callable[[Path | bytes, int | None], Result]) -> Result:
        """What is cached under an image's digest must come from that image."""
        content, fetched = fetch(self.file)
        try:
            return decode(content, self.plane)
        finally:
            if self.stamp != (stamp(content) if isinstance(content, Path) else fetched):
                raise OSError("the file changed during the run")


@dataclass(repr=False)
class Slide:
    """A slide that may be published, and the artifacts that it has so far."""

    job: Job
    slide_id: str
    location: Location
    um_per_px: float
    stain: str
    """Empty unless a sample sheet gave one."""
    metadata: dict[str, str]
    fields: list[FieldRecord]
    stamps: dict[str, str]
    """By file, as ingest found them."""
    corrections: dict[str, Correction]
    is_duplicate: bool
    notes: list[str]
    stored: SlideRecord | None = None
    """What the store had under its id when it was identified."""
    has_new_labels: bool = False
    """`corrections` then differed from the store's."""
    n_pixels: dict[str, int] = field(default_factory=dict)
    """By file."""
    artifacts: dict[str, Artifact] = field(default_factory=dict)
    unsaved: dict[str, dict[int, Any]] = field(default_factory=dict)
    """Fields' results that are in no artifact yet, by stage and index."""
    suspects: set[int] = field(default_factory=set)
    """The images that were on a worker when it died or hung."""

    @cached_property
    def key(self) -> str:
        return self.job.store.key(self.slide_id)

    @property
    def images(self) -> list[FieldRecord]:
        """One field for each distinct image, in the order of the artifacts."""
        by_index = {
            field.index: field for field in reversed(self.fields) if field.index is not None
        }
        return [by_index[index] for index in sorted(by_index)]

    @cached_property
    def grade_settings(self) -> GradeSettings:
        if not self.stain:
            return self.job.settings.grade
        return make_settings(self.job.analysis.given | {"grade.stain": self.stain}).grade

    def labels_of(self, image: FieldRecord) -> str | None:
        correction = self.corrections.get(image.digest or "")
        return correction.masks if correction else None

    def work(self, index: int, image: FieldRecord) -> FieldWork:
        return FieldWork(
            job=self.job,
            index=index,
            um_per_px=self.um_per_px,
            stain=self.stain or self.job.settings.grade.stain,
            file=stored_location(image.file),
            plane=image.plane,
            stamp=self.stamps[image.file],
            labels=self.labels_of(image),
            artifacts=self.artifacts,
            n_pixels=self.n_pixels.get(image.file, 0),
        )
