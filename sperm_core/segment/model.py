"""Weights files. Each carries the pixel size that it was trained at."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sperm_core.errors import InputError
from sperm_core.segment.network import PartsNetwork


@dataclass(frozen=True)
class Model:
    network: PartsNetwork
    um_per_px: float
    device: torch.device


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA where there is one."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"'{name}' is not a device. Use auto, cpu or cuda.")
    has_cuda = name != "cpu" and torch.cuda.is_available()
    if name == "cuda" and not has_cuda:
        raise InputError("PyTorch finds no CUDA GPU here. Use --device cpu or --device auto.")
    return torch.device("cuda" if has_cuda else "cpu")


def save_model(
    network: PartsNetwork, um_per_px: float, provenance: dict[str, Any], path: Path
) -> None:
    # Half precision halves the file, and moves no map by a whole percent.
    tensors = {
        name: tensor.to("cpu", torch.half if tensor.ndim == 4 else tensor.dtype).contiguous()
        for name, tensor in network.state_dict().items()
    }
    save_file(tensors, path, {"spermflow": json.dumps({"um_per_px": um_per_px, **provenance})})


def load_model(path: Path, device: str = "auto") -> Model:
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Check the path.")
    network = PartsNetwork()
    try:
        with safe_open(path, "pt") as file:
            um_per_px = json.loads((file.metadata() or {})["spermflow"])["um_per_px"]
            network.load_state_dict({name: file.get_tensor(name) for name in network.state_dict()})
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a weights file. Use the parts.safetensors that `spermflow train` wrote."
        ) from error
    where = choose_device(device)
    network.eval().requires_grad_(False)
    network.to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Model(network, um_per_px, where)


def cached_model(path: Path, device: str) -> Model:
    """Load once per process, and again when the file changes."""
    return _load_version(path, device, path.stat().st_ctime_ns)


@lru_cache(maxsize=2)
def _load_version(path: Path, device: str, _version: int) -> Model:
    return load_model(path, device)
