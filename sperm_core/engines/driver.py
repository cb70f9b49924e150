"""Whether this machine's NVIDIA driver can run the installed PyTorch, without importing that."""

import ctypes
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def why_gpu_is_unused() -> str | None:
    """Give cause and remedy if there is a driver, but one of an older CUDA than PyTorch needs."""
    driver, needed = _cuda_of_driver(), _cuda_of_torch()
    if not 0 < driver < needed:
        return None
    return (
        f"The GPU is not used: its driver supports CUDA {driver}, and this PyTorch needs CUDA "
        f"{needed}. Update the NVIDIA driver, or install a PyTorch built for CUDA {driver}."
    )


def _cuda_of_driver() -> int:
    version = ctypes.c_int(0)
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            ctypes.CDLL(library).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _cuda_of_torch() -> int:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return 0
    text = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(r"^cuda\b.*= ['\"](\d+)\.", text, re.MULTILINE)
    return int(found[1]) if found else 0
