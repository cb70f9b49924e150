"""Moving batches to a device and back, in no more memory than it has."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stacked straight into pinned memory, from which a GPU copies while the CPU goes on."""
    dtype = getattr(torch, arrays[0].dtype.name)
    shape = len(arrays), *arrays[0].shape
    batch = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=batch.numpy())
    return batch.to(device, non_blocking=True)


def download(batch: Tensor) -> np.ndarray:
    if not batch.is_cuda:
        return batch.numpy()
    return torch.empty(batch.shape, dtype=batch.dtype, pin_memory=True).copy_(batch).numpy()


def within_memory(
    function: Callable[[Sequence[Item]], list[Result]], batch: Sequence[Item]
) -> list[Result]:
    """`function(batch)`, or its results on ever smaller parts if the device runs out of memory."""
    if len(batch) == 1:
        return function(batch)
    # The halves are tried outside the handler, whose traceback holds on to the batch's tensors.
    with suppress(torch.OutOfMemoryError):
        return function(batch)
    half = len(batch) // 2
    return within_memory(function, batch[:half]) + within_memory(function, batch[half:])
