"""What a training run leaves in its folder: weights to use, and a checkpoint to resume from."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from sperm_core.base.errors import InputError

CHECKPOINT = "checkpoint.safetensors"


def save_weights(network: nn.Module, about: dict[str, Any], file: Path) -> None:
    # Half precision halves the file, and moves no map by a whole percent.
    tensors = {
        name: tensor.to(torch.half) if tensor.ndim > 1 else tensor
        for name, tensor in network.state_dict().items()
    }
    _save_whole(tensors, {"spermflow": json.dumps(about)}, file)


def save_checkpoint(
    state: dict[str, Tensor], step: int, conditions: dict[str, Any], out: Path
) -> None:
    _save_whole(state, {"step": str(step), "recipe": json.dumps(conditions)}, out / CHECKPOINT)


def resume(state: dict[str, Tensor], conditions: dict[str, Any], out: Path) -> int:
    """Load the checkpoint into `state`, if there is one, and say how many steps it has done."""
    if not (out / CHECKPOINT).exists():
        return 0
    with safe_open(out / CHECKPOINT, "pt") as file:
        theirs = json.loads(file.metadata()["recipe"])
        if differing := [name for name in conditions if theirs.get(name) != conditions[name]]:
            raise InputError(
                f"{out} holds a training run that differs in its {', '.join(differing)}. "
                "Choose a new --out."
            )
        for name, tensor in state.items():
            tensor.copy_(file.get_tensor(name))
        return int(file.metadata()["step"])


def _save_whole(tensors: dict[str, Tensor], metadata: dict[str, str], file: Path) -> None:
    partial = file.with_name("partial")
    save_file(
        {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial, metadata
    )
    partial.replace(file)
