"""A way to call a function on many items, which tasks use without knowing Dask."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from sperm_core.errors import InputError
from tasks.store.artifacts import Failure
from tasks.store.store import cause
from tasks.work import Result


class Mapper(Protocol):
    """Calls a function on each item, wherever it likes, and yields the outcomes in order."""

    @property
    def n_workers(self) -> int:
        """How many items of this stage are worked on at once."""

    @property
    def has_gpu(self) -> bool:
        """Whether segmentation has workers of its own. The same for every stage."""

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
