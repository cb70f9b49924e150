"""A slide's images of one kind, as a sharded OME-Zarr array of field x channel x y x x.

Workers compress the chunks, so that little travels and the one writer only lays them end to end.
Zarr's own writer takes no compressed chunks, and costs that process 18 times as much.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numcodecs import CRC32C, Zstd

FIELDS_PER_SHARD = 64
_LAYERS_PER_SHARD = 8
_CHUNK_SIDE_PX = (64, 2048)
_ZSTD = Zstd(level=3, checksum=True)
_NO_CHUNK = 2**64 - 1

Details = dict[str, Any]
_Ints = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Packed:
    """One field's image as compressed chunks, by their place in its grid."""

    dtype: np.dtype
    chunk_shape: _Ints
    chunks: dict[_Ints, bytes]
    details: Details


def pack(image: np.ndarray, is_labels: bool = False, **details: Any) -> Packed:
    """`image` is channel x y x x."""
    # The number of label layers differs from field to field.
    depth = 1 if is_labels else max(len(image), 1)
    chunk_shape = depth, *np.clip(image.shape[1:], *_CHUNK_SIDE_PX).tolist()
    details = {"shape": image.shape, **details}
    return Packed(image.dtype, chunk_shape, _compressed(image, chunk_shape), details)


def stack_files(
    name: str,
    fields: Mapping[int, Packed],
    n_fields: int,
    um_per_px: float,
    is_labels: bool = False,
) -> dict[str, bytes]:
    """A field smaller than others is padded with zeros."""
    import zarr
    from zarr.codecs import ZstdCodec
    from zarr.storage import MemoryStore

    if not fields:
        return {}
    chunk_shape = Counter(packed.chunk_shape for packed in fields.values()).most_common(1)[0][0]
    dtype = np.result_type(*{packed.dtype for packed in fields.values()})
    per_shard = min(n_fields, FIELDS_PER_SHARD), _LAYERS_PER_SHARD if is_labels else 1, 1, 1
    metadata: dict[str, Any] = {}
    group = zarr.create_group(
        MemoryStore(metadata), attributes={"ome": _ome_metadata(name, um_per_px, is_labels)}
    )
    details = [fields[i].details if i in fields else None for i in range(n_fields)]
    group.create_array(
        "0",
        shape=(n_fields, *np.max([about["shape"] for about in details if about], axis=0).tolist()),
        dtype=dtype,
        chunks=(1, *chunk_shape),
        shards=tuple(np.multiply((1, *chunk_shape), per_shard).tolist()),
        compressors=ZstdCodec(level=_ZSTD.level, checksum=True),
        dimension_names=("field", "channel", "y", "x"),
        attributes={"fields": cast(Any, details)},
    )
    shards: dict[str, dict[_Ints, bytes]] = defaultdict(dict)
    for index in sorted(fields):
        for place, chunk in _chunks_as(fields[index], dtype, chunk_shape).items():
            shard, within = np.divmod((index, *place), per_shard)
            shards["0/c/" + "/".join(map(str, shard))][tuple(within)] = chunk
    files = {path: data.to_bytes() for path, data in metadata.items()}
    files |= {path: _shard(chunks, per_shard) for path, chunks in shards.items()}
    return {f"{name}.zarr/{path}": data for path, data in files.items()}


def _regions(shape: _Ints, chunk_shape: _Ints) -> Iterator[tuple[_Ints, tuple[slice, ...]]]:
    for place in np.ndindex(*-(-np.array(shape) // chunk_shape)):
        yield (
            place,
            tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, chunk_shape, strict=True)),
        )


def _compressed(image: np.ndarray, chunk_shape: _Ints) -> dict[_Ints, bytes]:
    chunks = {}
    for place, region in _regions(image.shape, chunk_shape):
        chunk = image[region]
        if chunk.shape != chunk_shape:
            chunk = np.pad(chunk, [(0, gap) for gap in np.subtract(chunk_shape, chunk.shape)])
        chunks[place] = _ZSTD.encode(np.ascontiguousarray(chunk))
    return chunks


def _chunks_as(packed: Packed, dtype: np.dtype, chunk_shape: _Ints) -> dict[_Ints, bytes]:
    """An array has one grid and one type, so a field unlike the others is compressed again."""
    if (packed.dtype, packed.chunk_shape) == (dtype, chunk_shape):
        return packed.chunks
    image = np.empty(packed.details["shape"], dtype)
    for place, region in _regions(image.shape, packed.chunk_shape):
        chunk = np.frombuffer(_ZSTD.decode(packed.chunks[place]), packed.dtype)
        image[region] = chunk.reshape(packed.chunk_shape)[*map(slice, image[region].shape)]
    return _compressed(image, chunk_shape)


def _shard(chunks: dict[_Ints, bytes], per_shard: _Ints) -> bytes:
    """Zarr's `sharding_indexed`: the chunks, then the offset and size of each, and a checksum."""
    index, offset = np.full((*per_shard, 2), _NO_CHUNK, "<u8"), 0
    for place, chunk in chunks.items():
        index[place] = offset, len(chunk)
        offset += len(chunk)
    return b"".join([*chunks.values(), CRC32C(location="end").encode(index)])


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
