"""Where networks run."""

import logging
from functools import cache

from loky import cpu_count

from sperm_core.base.errors import InputError
from sperm_core.engines.driver import sleep_while_waiting, usable_gpus, why_gpu_is_unused
from sperm_core.engines.extra import require_extra


def check_device(name: str) -> None:
    """Refuse a device that is plainly not there. This neither imports PyTorch nor starts CUDA."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"'{name}' is not a device. Use auto, cpu or cuda.")
    if name == "cuda" and not usable_gpus():
        require_extra("--device cuda")
        missing = "PyTorch finds no CUDA GPU here. Use --device cpu or --device auto."
        raise InputError(why_gpu_is_unused() or missing)


@cache
def choose_device(name: str) -> str:
    """Give `cpu` or `cuda`. `auto` is CUDA where PyTorch can use it, which starts CUDA to try."""
    check_device(name)
    if name == "cpu" or not usable_gpus():
        return "cpu"
    import torch

    sleep_while_waiting()
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        cause = f"The GPU is not used: PyTorch says '{str(error).splitlines()[0]}'."
        if name == "cuda":
            raise InputError(f"{cause} Check `nvidia-smi`, or use --device cpu.") from error
        logging.getLogger(__name__).warning(cause)
        return "cpu"
    return "cuda"


def n_cores() -> int:
    """Count those that this process may use, within a container's quota."""
    return int(cpu_count())
