"""A slide's images of one kind, as a sharded OME-Zarr array of field x channel x y x x.

Workers compress the chunks, so that little travels and the one writer only lays them end to end.
Zarr's own library takes no compressed chunks, and takes several times as long to read a field.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np

FIELDS_PER_SHARD = 64
_LAYERS_PER_SHARD = 8
_LEAST_CHUNK_PX, _MOST_CHUNK_PX = 64, 2048
_ZSTD_LEVEL = 1
_NO_CHUNK = 2**64 - 1
_BYTES, _CRC = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}
_CRC_SIZE = 4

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
    """Compress an image of channel x y x x."""
    # The number of label layers differs from field to field.
    depth = 1 if is_labels else max(len(image), 1)
    # Even parts, so that little padding is compressed.
    sides = np.ceil(image.shape[1:] / np.ceil(np.divide(image.shape[1:], _MOST_CHUNK_PX)))
    chunk_shape = depth, *np.maximum(sides, _LEAST_CHUNK_PX).astype(int).tolist()
    details = {"shape": image.shape, **details}
    return Packed(image.dtype, chunk_shape, _compressed(image, chunk_shape), details)


def stack_files(
    name: str,
    fields: Mapping[int, Packed],
    n_fields: int,
    um_per_px: float,
    is_labels: bool = False,
) -> dict[str, bytes]:
    """Make the files of a stack. A field smaller than others is padded with zeros."""
    if not fields:
        return {}
    chunk_shape = Counter(packed.chunk_shape for packed in fields.values()).most_common(1)[0][0]
    dtype = np.result_type(*{packed.dtype for packed in fields.values()})
    per_shard = min(n_fields, FIELDS_PER_SHARD), _LAYERS_PER_SHARD if is_labels else 1, 1, 1
    details = [fields[i].details if i in fields else None for i in range(n_fields)]
    shape = n_fields, *np.max([about["shape"] for about in details if about], axis=0).tolist()
    array = _array_metadata(shape, dtype, (1, *chunk_shape), per_shard)
    array["attributes"] = {"fields": details}
    ome = _ome_metadata(name, um_per_px, is_labels)
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}
    shards: dict[str, dict[_Ints, bytes]] = defaultdict(dict)
    for index in sorted(fields):
        for place, chunk in _chunks_as(fields[index], dtype, chunk_shape).items():
            shard, within = _locate((index, *place), per_shard)
            shards[shard][within] = _with_crc(chunk)
    files = {"zarr.json": json.dumps(group).encode(), "0/zarr.json": json.dumps(array).encode()}
    files |= {path: _shard(chunks, per_shard) for path, chunks in shards.items()}
    return {f"{name}.zarr/{path}": data for path, data in files.items()}


class Stack:
    """Reads what `stack_files` wrote. `read` takes a path in it, and a slice of that file."""

    def __init__(self, read: Callable[[str, slice], bytes]) -> None:
        array = json.loads(read("0/zarr.json", slice(None)))
        sharding = array["codecs"][0]["configuration"]
        self.details: list[Details] = array["attributes"]["fields"]
        self._read, self._dtype = read, np.dtype(array["data_type"])
        self._chunk_shape = tuple(sharding["chunk_shape"][1:])
        shard_shape = array["chunk_grid"]["configuration"]["chunk_shape"]
        self._per_shard = tuple(np.floor_divide(shard_shape, sharding["chunk_shape"]).tolist())
        # In store format 1, zstd's own checksum takes its place.
        self._has_crc = _CRC in sharding["codecs"]

    def images(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Give these fields' images. All that lies between them in a shard is read too."""
        fields = {i: Packed(self._dtype, self._chunk_shape, {}, self.details[i]) for i in indices}
        wanted: dict[str, dict[_Ints, tuple[Packed, _Ints]]] = defaultdict(dict)
        for index, packed in fields.items():
            for place, _ in _regions(packed.details["shape"], self._chunk_shape):
                shard, within = _locate((index, *place), self._per_shard)
                wanted[shard][within] = packed, place
        for shard, places in wanted.items():
            chunks = self._chunks(shard, list(places))
            for (packed, place), chunk in zip(places.values(), chunks, strict=True):
                packed.chunks[place] = _without_crc(chunk) if self._has_crc else chunk
        return (_unpack(fields[index]) for index in indices)

    def _chunks(self, shard: str, places: list[_Ints]) -> list[bytes]:
        index_size = 16 * int(np.prod(self._per_shard)) + _CRC_SIZE
        index = np.frombuffer(_without_crc(self._read(shard, slice(-index_size, None))), "<u8")
        spans = [index.reshape(*self._per_shard, 2)[place].tolist() for place in places]
        first, last = min(start for start, _ in spans), max(map(sum, spans))
        data = self._read(shard, slice(first, last))
        return [data[start - first : start - first + size] for start, size in spans]


def _locate(place: _Ints, per_shard: _Ints) -> tuple[str, _Ints]:
    """Give the path of a chunk's shard, and its place in that."""
    shard, within = zip(*map(divmod, place, per_shard), strict=True)
    return "0/c/" + "/".join(map(str, shard)), within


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
        whole: Any = np.ascontiguousarray(chunk)
        chunks[place] = bytes(imagecodecs.zstd_encode(whole, _ZSTD_LEVEL))
    return chunks


def _chunks_as(packed: Packed, dtype: np.dtype, chunk_shape: _Ints) -> dict[_Ints, bytes]:
    """Compress a field again if it is unlike the others: an array has one grid and one type."""
    if (packed.dtype, packed.chunk_shape) == (dtype, chunk_shape):
        return packed.chunks
    return _compressed(_unpack(packed).astype(dtype), chunk_shape)


def _unpack(packed: Packed) -> np.ndarray:
    image = np.empty(packed.details["shape"], packed.dtype)
    for place, region in _regions(image.shape, packed.chunk_shape):
        chunk = np.frombuffer(imagecodecs.zstd_decode(packed.chunks[place]), packed.dtype)
        image[region] = chunk.reshape(packed.chunk_shape)[*map(slice, image[region].shape)]
    return image


def _shard(chunks: dict[_Ints, bytes], per_shard: _Ints) -> bytes:
    """Zarr's `sharding_indexed`: the chunks, then the offset and size of each, and a checksum."""
    index, offset = np.full((*per_shard, 2), _NO_CHUNK, "<u8"), 0
    for place, chunk in chunks.items():
        index[place] = offset, len(chunk)
        offset += len(chunk)
    return b"".join([*chunks.values(), _with_crc(index.tobytes())])


def _with_crc(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(_CRC_SIZE, "little")


def _without_crc(data: bytes) -> bytes:
    if _with_crc(content := data[:-_CRC_SIZE]) != data:
        raise OSError("an array in the store is damaged")
    return content


def _array_metadata(
    shape: _Ints, dtype: np.dtype, chunk_shape: _Ints, per_shard: _Ints
) -> dict[str, Any]:
    zstd = {"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}
    sharding = {
        "chunk_shape": chunk_shape,
        "codecs": [_BYTES, zstd, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    shard_shape = np.multiply(chunk_shape, per_shard).tolist()
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "dimension_names": ["field", "channel", "y", "x"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": dtype.type().item(),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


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
