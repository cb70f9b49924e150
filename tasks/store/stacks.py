"""Reading fields from the Zarr stacks of an artifact."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from tasks.storage.stack import FIELDS_PER_SHARD, Details, Stack
from tasks.store.artifacts import Artifact
from tasks.store.store import Store


def read_details(store: Store, artifact: Artifact, name: str, index: int) -> Details:
    """Read what was packed with a field. Those of a whole slide take one read."""
    artifact, index = artifact.holding(index)
    return _open(store, artifact.folder, name).details[index]


def read_field(
    store: Store, artifact: Artifact, name: str, index: int
) -> tuple[np.ndarray, Details]:
    artifact, index = artifact.holding(index)
    (image,) = read_images(store, artifact, name, [index])
    return image, read_details(store, artifact, name, index)


def read_images(
    store: Store, artifact: Artifact, name: str, indices: Iterable[int]
) -> Iterator[np.ndarray]:
    """Read these fields' images. Neighbours in one shard are read together."""
    for _, group in groupby(indices, lambda index: index // FIELDS_PER_SHARD):
        yield from _open(store, artifact.folder, name).images(list(group))


@lru_cache(maxsize=32)
def _open(store: Store, folder: str, name: str) -> Stack:
    return Stack(partial(_read, store, f"{folder}/{name}.zarr"))


def _read(store: Store, folder: str, file: str, part: slice) -> bytes:
    path = f"{folder}/{file}"
    return store.read(path) if part == slice(None) else store.read_part(path, part)
