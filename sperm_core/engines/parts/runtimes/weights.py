"""Reading a weights file. Each carries the pixel size that it was trained at."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from sperm_core.base.errors import InputError
from sperm_core.engines.parts import SHIPPED_WEIGHTS

SHIPPED_HEAD_WEIGHTS = SHIPPED_WEIGHTS.with_name("head.safetensors")


@dataclass(frozen=True, eq=False)
class NetworkWeights:
    tensors: dict[str, np.ndarray]
    """Of both networks, by their names in PyTorch."""
    um_per_px: float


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
        tensors = head | load_file(path)
    except (SafetensorError, KeyError, TypeError) as error:
        raise refusal from error
    if tensors.keys() & {"fine_head.bias", "field.fine_head.bias"}:
        raise InputError(
            f"{path} is for the network of release 0.1.0. Make it again with `spermflow train`."
        )
    if _shapes(tensors) != _shapes(head | load_file(SHIPPED_WEIGHTS)):
        raise refusal
    return NetworkWeights(tensors, um_per_px)


def _shapes(tensors: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}
