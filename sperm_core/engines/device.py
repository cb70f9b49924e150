"""Where networks run."""

import os

from sperm_core.base.errors import InputError
from sperm_core.engines.driver import count_gpus, why_gpu_is_unused
from sperm_core.engines.extra import require_extra


def choose_device(name: str) -> str:
    """Give `cpu` or `cuda`. `auto` is CUDA where PyTorch can use it."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"'{name}' is not a device. Use auto, cpu or cuda.")
    has_cuda = name != "cpu" and count_gpus() > 0
    if name == "cuda" and not has_cuda:
        require_extra("--device cuda")
        missing = "PyTorch finds no CUDA GPU here. Use --device cpu or --device auto."
        raise InputError(why_gpu_is_unused() or missing)
    return "cuda" if has_cuda else "cpu"


def n_cores() -> int:
    """Count those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
