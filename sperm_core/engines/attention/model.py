"""Weights files. Each names its backbone and the pixel size that it was trained at."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from sperm_core.base.errors import InputError
from sperm_core.engines.attention.network import AttentionNetwork
from sperm_core.engines.device import choose_device
from sperm_core.engines.versions import file_version


@dataclass(frozen=True)
class Model:
    network: AttentionNetwork
    um_per_px: float
    device: torch.device


def load_model(path: Path, device: str = "auto") -> Model:
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["spermflow"])
            network = AttentionNetwork(about["backbone"])
            network.load_state_dict({name: file.get_tensor(name) for name in network.state_dict()})
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} holds no weights for the attention engine. Use the attention.safetensors "
            "that `spermflow train --engine attention` wrote."
        ) from error
    where = torch.device(choose_device(device))
    network.eval().requires_grad_(False)
    network.to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Model(network, about["um_per_px"], where)


def cached_model(path: Path, device: str) -> Model:
    """Load once per process, and again when the file changes."""
    return _load_version(path, device, file_version(path))


@lru_cache(maxsize=1)
def _load_version(path: Path, device: str, _version: object) -> Model:
    return load_model(path, device)
