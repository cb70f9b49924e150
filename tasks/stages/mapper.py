"""A way to call a function on many items, which tasks use without knowing Dask."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from sperm_core.base.errors import InputError
from tasks.stages.work import Result
from tasks.storage.locations import cause
from tasks.storage.threads import in_threads
from tasks.store.artifacts import Failure

_MOST_FILES_PER_CALL = 16


class Mapper(Protocol):
    """Calls a function on each item, wherever it likes, and yields the outcomes in order."""

    @property
    def n_workers(self) -> int:
        """How many items of this stage are worked on at once."""

    @property
    def has_gpu(self) -> bool:
        """Whether segmentation has workers of its own. The same for every stage."""

    def __call__(
        self, function: Callable[[Any], Result], items: Iterable[Any]
    ) -> Iterator[Result | Failure]: ...


@dataclass(frozen=True)
class InProcess:
    """The mapper of a direct run."""

    n_workers: int = 1
    has_gpu: bool = False

    def __call__(
        self, function: Callable[[Any], Result], items: Iterable[Any]
    ) -> Iterator[Result | Failure]:
        call = partial(attempt, function)
        return in_threads(self.n_workers, call, items) if self.n_workers > 1 else map(call, items)


def attempt(function: Callable[[Any], Result], item: Any) -> Result | Failure:
    """Turn errors into values: Dask logs exceptions, and their text may name a patient."""
    try:
        return function(item)
    except InputError as error:
        return Failure(message=str(error))
    except OSError as error:
        return Failure(message=f"Cannot read it: {cause(error)}.", transient=True)
    except Exception as error:
        return Failure(message=f"{type(error).__name__}: {cause(error)}.", transient=True)


@dataclass(frozen=True, repr=False)
class _Sources:
    works: Sequence[Any]


def in_batches(
    mapper: Mapper, function: Callable[[Any], Result], files: Sequence[Any]
) -> Iterator[Result | Failure]:
    """Do `mapper(function, files)`, for work that takes less time than a call to a worker."""
    size = max(1, min(len(files) // mapper.n_workers, _MOST_FILES_PER_CALL))
    batches = [_Sources(files[first : first + size]) for first in range(0, len(files), size)]
    for batch, outcomes in zip(batches, mapper(partial(_each, function), batches), strict=True):
        if not isinstance(outcomes, Failure):
            yield from outcomes
        elif len(batch.works) == 1:
            yield outcomes
        else:
            yield from mapper(function, batch.works)


def _each(function: Callable[[Any], Result], batch: _Sources) -> list[Result | Failure]:
    return [attempt(function, file) for file in batch.works]
