"""Where networks run."""

import torch

from sperm_core.base.errors import InputError
from sperm_core.engines.driver import why_gpu_is_unused


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA where there is one."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"'{name}' is not a device. Use auto, cpu or cuda.")
    has_cuda = name != "cpu" and torch.cuda.is_available()
    if name == "cuda" and not has_cuda:
        missing = "PyTorch finds no CUDA GPU here. Use --device cpu or --device auto."
        raise InputError(why_gpu_is_unused() or missing)
    return torch.device("cuda" if has_cuda else "cpu")
