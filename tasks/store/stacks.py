"""Reading fields from the Zarr stacks of an artifact."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, cast

import numpy as np

from tasks.storage.stack import FIELDS_PER_SHARD, Details
from tasks.store.artifacts import Artifact
from tasks.store.store import Store


def read_details(store: Store, artifact: Artifact, name: str, index: int) -> Details:
    """Read what was packed with a field. Those of a whole slide take one read."""
    artifact, index = artifact.holding(index)
    return cast(list[Details], _open(store, artifact.folder, name).attrs["fields"])[index]


def read_field(
    store: Store, artifact: Artifact, name: str, index: int
) -> tuple[np.ndarray, Details]:
    artifact, index = artifact.holding(index)
    (image,) = read_images(store, artifact, name, [index])
    return image, read_details(store, artifact, name, index)


def read_images(
    store: Store, artifact: Artifact, name: str, indices: Iterable[int]
) -> Iterator[np.ndarray]:
    """Neighbours in one shard are read together."""
    for shard, group in groupby(indices, lambda index: index // FIELDS_PER_SHARD):
        shapes = {i: read_details(store, artifact, name, i)["shape"] for i in group}
        region = slice(min(shapes), max(shapes) + 1), *map(slice, np.max([*shapes.values()], 0))
        try:
            images = np.asarray(_open(store, artifact.folder, name)[region])
        finally:
            _check_whole(store, artifact, f"{name}.zarr/0/c/{shard}/")
        for index, shape in shapes.items():
            yield images[index - region[0].start, *map(slice, shape)]


def _check_whole(store: Store, artifact: Artifact, prefix: str) -> None:
    """Zarr reads a missing shard as zeros, and sometimes an empty one too."""
    for file, size in artifact.sizes.items():
        if file.startswith(prefix) and store.size(f"{artifact.folder}/{file}") != size:
            raise FileNotFoundError(
                f"the {artifact.stage} artifact was deleted or cut while in use"
            )


@lru_cache(maxsize=32)
def _open(store: Store, folder: str, name: str) -> Any:
    # A run that finds everything cached is spared this import.
    import zarr
    from zarr.storage import ObjectStore

    objects = ObjectStore(store.objects, read_only=True)
    return zarr.open_array(objects, path=f"{folder}/{name}.zarr/0", zarr_format=3)
