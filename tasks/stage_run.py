"""One stage's pass over one slide, with its fields worked on in parallel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tasks.mapper import Mapper
from tasks.store.artifacts import Failure
from tasks.work import FieldWork, Result, Slide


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
