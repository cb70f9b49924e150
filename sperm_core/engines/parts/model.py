"""Weights files. Each carries the pixel size that it was trained at."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from sperm_core.base.errors import InputError
from sperm_core.engines.device import choose_device
from sperm_core.engines.parts.heads.network import HeadNetwork
from sperm_core.engines.parts.network import PartsNetwork

SHIPPED_HEAD_WEIGHTS = Path(__file__).parent / "weights" / "head.safetensors"


class Networks(PartsNetwork):
    """The field network, with the head network beside it so that one file can hold both."""

    def __init__(self) -> None:
        super().__init__()
        self.head = HeadNetwork()


@dataclass(frozen=True)
class Model:
    network: Networks
    um_per_px: float
    device: torch.device
    precision: torch.dtype = torch.float32


def load_model(path: Path, device: str = "auto") -> Model:
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Check the path.")
    network = Networks()
    try:
        with safe_open(path, "pt") as file:
            um_per_px = json.loads((file.metadata() or {})["spermflow"])["um_per_px"]
        # A file may hold the field network alone.
        network.load_state_dict(load_file(SHIPPED_HEAD_WEIGHTS) | load_file(path))
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a weights file. Use the parts.safetensors that `spermflow train` wrote."
        ) from error
    where = choose_device(device)
    network.eval().requires_grad_(False)
    network.to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Model(network, um_per_px, where)


def for_inference(model: Model, precision: torch.dtype) -> Model:
    """A copy with each batch norm folded into the convolution before it. It cannot be trained."""
    network = deepcopy(model.network)
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for position, (first, second) in enumerate(pairwise(list(layers))):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                layers[position] = fuse_conv_bn_eval(first, second)
                layers[position + 1] = nn.Identity()
    network.to(precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return replace(model, network=network, precision=precision)


def cached_model(path: Path, device: str) -> Model:
    """Ready for inference. It is loaded once per process, and again when the file changes."""
    version = path.stat().st_ctime_ns if path.exists() else 0
    return _load_version(path, choose_device(device).type, version)


@lru_cache(maxsize=2)
def _load_version(path: Path, device: str, _version: int) -> Model:
    # Folded on the CPU, so that every device starts from the same numbers.
    model = for_inference(load_model(path, "cpu"), torch.half if device == "cuda" else torch.float)
    return replace(model, network=model.network.to(device), device=torch.device(device))
