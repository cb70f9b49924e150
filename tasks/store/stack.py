"""A slide's images of one kind, as a sharded OME-Zarr array of field x channel x y x x."""

from functools import lru_cache
from typing import Any, cast

import numpy as np
import zarr
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore, ObjectStore

from tasks.store.artifacts import Artifact, Files
from tasks.store.store import Store

_FIELDS_PER_SHARD = 64
_LAYERS_PER_SHARD = 8
_CHUNK_SIDE_PX = (64, 2048)


class StackWriter:
    """Compresses fields as they arrive, and gives the files at the end. One thread writes."""

    def __init__(self, name: str, n_fields: int, is_labels: bool = False) -> None:
        self._name, self._is_labels = name, is_labels
        self._files: dict[str, Any] = {}
        self._group = zarr.create_group(MemoryStore(self._files))
        self._array: zarr.Array | None = None
        self._details: list[dict[str, Any] | None] = [None] * n_fields

    def add(self, index: int, image: np.ndarray, **details: Any) -> None:
        """`image` is channel x y x x. A field smaller than others is padded with zeros."""
        if self._array is None:
            self._array = self._create(image)
        needed = tuple(map(max, self._array.shape, (0, *image.shape)))
        if needed != self._array.shape:
            self._array.resize(needed)
        self._array[_region(index, *image.shape)] = image
        self._details[index] = {"shape": image.shape, **details}

    def files(self, um_per_px: float) -> Files:
        if self._array is None:
            return {}
        self._array.attrs["fields"] = self._details
        self._group.attrs["ome"] = _ome_metadata(self._name, um_per_px, self._is_labels)
        return {f"{self._name}.zarr/{path}": data.to_bytes() for path, data in self._files.items()}

    def _create(self, first: np.ndarray) -> zarr.Array:
        n_fields, n_channels = len(self._details), len(first)
        sides = np.clip(first.shape[1:], *_CHUNK_SIDE_PX).tolist()
        # The number of label layers differs from field to field.
        per_chunk, per_shard = (1, _LAYERS_PER_SHARD) if self._is_labels else (n_channels,) * 2
        return self._group.create_array(
            "0",
            shape=(n_fields, *first.shape),
            dtype=first.dtype,
            chunks=(1, per_chunk, *sides),
            shards=(min(n_fields, _FIELDS_PER_SHARD), per_shard, *sides),
            compressors=ZstdCodec(level=3, checksum=True),
            dimension_names=("field", "channel", "y", "x"),
        )


def read_field(
    store: Store, artifact: Artifact, name: str, index: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """One field's image, and the details that were added with it."""
    array = _open(store, f"{artifact.folder}/{name}.zarr/0")
    details = cast(list[dict[str, Any]], array.attrs["fields"])[index]
    image = np.asarray(array[_region(index, *details["shape"])])
    if any(store.size(f"{artifact.folder}/{file}") is None for file in artifact.sizes):
        raise FileNotFoundError(f"the {artifact.stage} artifact was deleted while in use")
    return image, details


def _region(index: int, *shape: int) -> tuple[int | slice, ...]:
    return index, *(slice(size) for size in shape)


@lru_cache(maxsize=16)
def _open(store: Store, path: str) -> zarr.Array:
    return zarr.open_array(ObjectStore(store.objects, read_only=True), path=path, zarr_format=3)


def _ome_metadata(name: str, um_per_px: float, is_labels: bool) -> dict[str, Any]:
    # OME-Zarr has no axis type for "next field". Time makes viewers show a slider.
    axes = [{"name": "field", "type": "time"}, {"name": "channel", "type": "channel"}]
    axes += [{"name": side, "type": "space", "unit": "micrometer"} for side in "yx"]
    scale = {"type": "scale", "scale": [1.0, 1.0, um_per_px, um_per_px]}
    datasets = [{"path": "0", "coordinateTransformations": [scale]}]
    metadata = {
        "version": "0.5",
        "multiscales": [{"name": name, "axes": axes, "datasets": datasets}],
    }
    return metadata | {"image-label": {}} if is_labels else metadata
