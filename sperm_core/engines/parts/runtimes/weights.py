"""Reading a weights file. Each carries the pixel size that it was trained at."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from sperm_core.base.errors import InputError
from sperm_core.engines.parts import SHIPPED_WEIGHTS

SHIPPED_HEAD_WEIGHTS = SHIPPED_WEIGHTS.with_name("head.safetensors")
_FINE_SHAPES = 0x4DD43861
"""The `_shapes` of a `FineNetwork`."""


@dataclass(frozen=True, eq=False)
class NetworkWeights:
    tensors: dict[str, np.ndarray]
    """Of both networks, by their names in PyTorch."""
    um_per_px: float
    is_fine: bool
    """Whether the field network is a `FineNetwork`."""


def read_weights(path: Path) -> NetworkWeights:
    """Read a file of `spermflow train`. Where it has no head network, the shipped one is used."""
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Check the path.")
    refusal = InputError(
        f"{path} is not a weights file. Use the parts.safetensors that `spermflow train` wrote."
    )
    head = load_file(SHIPPED_HEAD_WEIGHTS)
    try:
        with safe_open(path, "numpy") as file:
            um_per_px = json.loads((file.metadata() or {})["spermflow"])["um_per_px"]
        # Release 0.1.0 had one network, and so gave its tensors no prefix.
        tensors = head | {
            name if name.startswith(("field.", "head.")) else f"field.{name}": tensor
            for name, tensor in load_file(path).items()
        }
    except (SafetensorError, KeyError, TypeError) as error:
        raise refusal from error
    field = _shapes({name: tensors[name] for name in tensors.keys() - head.keys()})
    has_head = _shapes({name: tensors[name] for name in head}) == _shapes(head)
    if not has_head or field not in (_shapes(load_file(SHIPPED_WEIGHTS)), _FINE_SHAPES):
        raise refusal
    return NetworkWeights(tensors, um_per_px, is_fine=field == _FINE_SHAPES)


def _shapes(tensors: dict[str, np.ndarray]) -> int:
    """Give a checksum of the tensors' names and shapes."""
    return zlib.crc32(repr(sorted((name, of.shape) for name, of in tensors.items())).encode())
