"""Keeping a GPU busy: threads decode the next fields, and store the last, while it works."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sperm_core.base.segmentation import Segmentation, StainedField
from sperm_core.engines.device import n_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

BATCH_SIZE = 8
N_THREADS = min(n_cores(), 8)


def segment_in_batches(
    items: Sequence[Item],
    load: Callable[[Item], StainedField],
    segment: Callable[[list[StainedField]], Sequence[Segmentation]],
    keep: Callable[[Segmentation], Result],
    batch_size: int = BATCH_SIZE,
) -> list[Future[Result]]:
    """Give the outcome for each item. One that cannot be loaded or kept fails alone.

    All of them may be in memory at once.
    """
    with ThreadPoolExecutor(N_THREADS) as threads:
        outcomes: list[Future[Any]] = [threads.submit(load, item) for item in items]
        for first in range(0, len(items), batch_size):
            batch = range(len(items))[first : first + batch_size]
            loaded = [number for number in batch if not outcomes[number].exception()]
            fields = [outcomes[number].result() for number in loaded]
            for number, maps in zip(loaded, segment(fields) if fields else [], strict=True):
                outcomes[number] = threads.submit(keep, maps)
    return outcomes
