"""Loading a weights file into the runtime that suits the device."""

from functools import lru_cache
from pathlib import Path

from sperm_core.engines.device import choose_device
from sperm_core.engines.parts.runtimes.model import Model
from sperm_core.engines.parts.runtimes.weights import read_weights
from sperm_core.engines.versions import file_version

_GPU_BATCH = 8


def cached_model(path: Path, device: str, int8: bool = True) -> Model:
    """Load it once per process, and again when the file changes."""
    return _load_version(path, choose_device(device), int8, file_version(path))


@lru_cache(maxsize=2)
def _load_version(path: Path, device: str, int8: bool, _version: object) -> Model:
    weights = read_weights(path)
    if device == "cpu":
        from sperm_core.engines.parts.runtimes.onnx_runtime import onnx_model

        return onnx_model(weights, int8)
    import torch

    from sperm_core.engines.parts.runtimes.pytorch import pytorch_model

    return pytorch_model(weights, device, torch.half, _GPU_BATCH)
