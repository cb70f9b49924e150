"""Whether this machine has an NVIDIA GPU that the installed PyTorch can use."""

import ctypes
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from sperm_core.engines.extra import HOW_TO_INSTALL, has_pytorch


def count_gpus() -> int:
    """Count those that PyTorch can use. Without a driver, spend no seconds on importing it."""
    if not _cuda_of_driver() or not _cuda_of_torch():
        return 0
    import torch

    # A GPU whose driver is too old for this PyTorch is counted all the same.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_gpu_is_unused() -> str | None:
    """Give cause and remedy if there is a driver, but no PyTorch that can use it."""
    driver, needed = _cuda_of_driver(), _cuda_of_torch()
    if not driver or 0 < needed <= driver:
        return None
    if not has_pytorch():
        return f"The GPU is not used, since that needs the `torch` extra. {HOW_TO_INSTALL}"
    if not needed:
        return "The GPU is not used: this PyTorch is for CPUs. Install one that is built for CUDA."
    return (
        f"The GPU is not used: its driver supports CUDA {driver}, and this PyTorch needs CUDA "
        f"{needed}. Update the NVIDIA driver, or install a PyTorch built for CUDA {driver}."
    )


@cache
def _cuda_of_driver() -> int:
    version = ctypes.c_int(0)
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


@cache
def _cuda_of_torch() -> int:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return 0
    text = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(r"^cuda\b.*= ['\"](\d+)\.", text, re.MULTILINE)
    return int(found[1]) if found else 0
