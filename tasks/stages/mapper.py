"""A way to call a function on many items, which tasks use without knowing Dask."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from sperm_core.base.errors import InputError
from tasks.stages.work import Result
from tasks.storage.locations import cause
from tasks.store.artifacts import Failure


class Mapper(Protocol):
    def __call__(
        self, function: Callable[[Any], Result], items: Iterable[Any], per_call: int = 1
    ) -> Iterator[Result | Failure]:
        """Call the function on each item, wherever there is room. The outcomes come in order."""


def attempt(function: Callable[[Any], Result], item: Any) -> Result | Failure:
    """Turn an error into a value, so that it costs only its own item."""
    try:
        return function(item)
    except InputError as error:
        return Failure(message=str(error))
    except OSError as error:
        return Failure(message=f"Cannot read it: {cause(error)}.", transient=True)
    except Exception as error:
        return Failure(message=f"{type(error).__name__}: {cause(error)}.", transient=True)
