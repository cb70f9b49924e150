"""The networks in PyTorch: for training, for a GPU, and as the source of the ONNX graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from sperm_core.engines.parts.networks.field import FieldNetwork
from sperm_core.engines.parts.networks.fine import FineNetwork
from sperm_core.engines.parts.networks.head import HeadNetwork
from sperm_core.engines.parts.networks.layers import to_maps
from sperm_core.engines.parts.runtimes.model import Model
from sperm_core.engines.parts.runtimes.weights import NetworkWeights, read_weights

_DEVICE_THREAD = ThreadPoolExecutor(1)
"""It makes every call. The device then holds one tile at a time, and PyTorch plans each
convolution once: it keeps cuDNN's plans for each thread apart."""


class Networks(nn.Module):
    """Both networks, so that one file can hold them."""

    def __init__(self, is_fine: bool = False) -> None:
        super().__init__()
        self.field = FineNetwork() if is_fine else FieldNetwork()
        self.head = HeadNetwork()


class FieldMapper(nn.Module):
    """The field network as `Model.field` takes and gives its arrays."""

    def __init__(self, field: FieldNetwork | FineNetwork) -> None:
        super().__init__()
        self.field = field

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor]:
        pixels, logits = self.field.stained_logits(density)
        return pixels, to_maps(logits.float())


def load_networks(path: Path) -> Networks:
    """Load a weights file on the CPU, as it was trained."""
    return _networks(read_weights(path))


def pytorch_model(weights: NetworkWeights, device: str, precision: torch.dtype) -> Model:
    # Folded on the CPU, so that every device starts from the same numbers.
    networks = fold_batch_norms(_networks(weights))
    networks.to(device, precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Model(
        field=partial(_call, FieldMapper(networks.field), device, precision),
        heads=partial(_call, networks.head, device, precision),
        um_per_px=weights.um_per_px,
        precision=str(precision).removeprefix("torch."),
    )


def fold_batch_norms(networks: Networks) -> Networks:
    """Fold each into the convolution before it, in place. The result cannot be trained."""
    for layers in [module for module in networks.modules() if isinstance(module, nn.Sequential)]:
        for position, (first, second) in enumerate(pairwise(list(layers))):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                layers[position] = fuse_conv_bn_eval(first, second)
                layers[position + 1] = nn.Identity()
    return networks


def _networks(weights: NetworkWeights) -> Networks:
    networks = Networks(weights.is_fine)
    networks.load_state_dict({name: torch.tensor(array) for name, array in weights.tensors.items()})
    return networks.eval().requires_grad_(False)


def _call(
    network: nn.Module, device: str, precision: torch.dtype, array: np.ndarray
) -> list[np.ndarray]:
    @torch.inference_mode()
    def run() -> list[np.ndarray]:
        outputs = network(torch.from_numpy(array).to(device).to(precision))
        return [(out.float() if out.is_floating_point() else out).cpu().numpy() for out in outputs]

    return _DEVICE_THREAD.submit(run).result()
