"""What stages are given: a slide, one of its images, and a way to work on images in parallel."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from sperm_core.errors import InputError
from sperm_core.settings import Settings
from tasks.store.analysis import Analysis
from tasks.store.artifacts import Artifact, Failure
from tasks.store.corrections import Correction
from tasks.store.slides import FieldRecord
from tasks.store.store import Store, cause

Result = TypeVar("Result")


class Mapper(Protocol):
    """Calls a function on each item, wherever it likes, and yields the outcomes in order."""

    def __call__(
        self, function: Callable[[Any], Result], items: Sequence[Any]
    ) -> Iterator[Result | Failure]: ...


def attempt(function: Callable[[Any], Result], item: Any) -> Result | Failure:
    """Errors become values: Dask logs exceptions, and their text may name a patient."""
    try:
        return function(item)
    except InputError as error:
        return Failure(message=str(error))
    except OSError as error:
        return Failure(message=f"Cannot read it: {cause(error)}.", passing=True)
    except Exception as error:
        return Failure(message=f"{type(error).__name__}: {cause(error)}.", passing=True)


@dataclass(frozen=True, repr=False)
class Job:
    """What is the same for all slides of a run."""

    store: Store
    analysis: Analysis
    settings: Settings
    um_per_px: float
    device: str = "auto"
    replace: bool = False
    drop_labels: bool = False


@dataclass(frozen=True, repr=False)
class FieldWork:
    """All that a worker needs for one image."""

    job: Job
    index: int
    file: Path
    digest: str
    labels: str | None
    artifacts: dict[str, Artifact]

    def read(self) -> bytes:
        data = self.file.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise OSError("the file changed during the run")
        return data


@dataclass(repr=False)
class Slide:
    """A slide that may be published, and the artifacts that it has so far."""

    job: Job
    slide_id: str
    location: Path
    fields: list[FieldRecord]
    corrections: dict[str, Correction]
    is_duplicate: bool
    artifacts: dict[str, Artifact] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return self.job.store.key(self.slide_id)

    @property
    def images(self) -> list[FieldRecord]:
        """One field for each distinct image, in the order of the artifacts."""
        by_index = {one.index: one for one in reversed(self.fields) if one.index is not None}
        return [by_index[index] for index in sorted(by_index)]

    def labels_of(self, image: FieldRecord) -> str | None:
        correction = self.corrections.get(image.digest or "")
        return correction.masks if correction else None

    def work(self, index: int, image: FieldRecord) -> FieldWork:
        assert image.digest is not None
        return FieldWork(
            self.job, index, Path(image.file), image.digest, self.labels_of(image), self.artifacts
        )


@dataclass(repr=False)
class StageRun:
    """One stage's pass over one slide. It collects the fields that fail."""

    slide: Slide
    mapper: Mapper
    failures: dict[int, Failure]

    def each_field(self, function: Callable[[FieldWork], Result]) -> Iterator[tuple[int, Result]]:
        """The index and result of each image that has not failed, now or in an earlier stage."""
        images = enumerate(self.slide.images)
        todo = [self.slide.work(i, image) for i, image in images if i not in self.failures]
        for work, outcome in zip(todo, self.mapper(function, todo), strict=True):
            if isinstance(outcome, Failure):
                self.failures[work.index] = outcome
            else:
                yield work.index, outcome
