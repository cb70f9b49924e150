"""The networks in PyTorch: for training, for a GPU, and as the source of the ONNX graphs."""

import math
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from sperm_core.engines.parts.heads.network import HeadNetwork
from sperm_core.engines.parts.maps import LEAST_STAINED, LEVELS, PARTS
from sperm_core.engines.parts.network import PartsNetwork, to_maps
from sperm_core.engines.parts.runtimes.model import Model
from sperm_core.engines.parts.runtimes.weights import NetworkWeights, read_weights

_LEAST_LEAD = math.log((LEAST_STAINED - 1) / LEVELS / (PARTS.stop - 1))
"""Where no part's logit is this far above that of background, all together stay too unlikely."""
_ONE_AT_A_TIME = Lock()


class Networks(PartsNetwork):
    """The field network, with the head network beside it so that one file can hold both."""

    def __init__(self) -> None:
        super().__init__()
        self.head = HeadNetwork()


class FieldMapper(nn.Module):
    """The field network as `Model.field` takes and gives its arrays."""

    def __init__(self, network: PartsNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(density[None].permute(0, 3, 1, 2))[0].flatten(1).T
        pixels = torch.nonzero(may_be_stained(logits))[:, 0]
        return pixels, to_maps(logits.index_select(0, pixels).float())


def may_be_stained(logits: Tensor) -> Tensor:
    """Mark the rows of pixels x `N_CHANNELS` that are not surely glass."""
    lead = logits[:, 1 : PARTS.stop].amax(dim=1) - logits[:, 0]
    # An overflow must not pass for glass.
    return ~((lead <= _LEAST_LEAD) & (lead > -math.inf))


def load_networks(path: Path) -> Networks:
    """Load a weights file on the CPU, as it was trained."""
    return _networks(read_weights(path))


def pytorch_model(weights: NetworkWeights, device: str, precision: torch.dtype) -> Model:
    # Folded on the CPU, so that every device starts from the same numbers.
    networks = fold_batch_norms(_networks(weights))
    networks.to(device, precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Model(
        field=partial(_call, FieldMapper(networks), device, precision),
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
    networks = Networks()
    networks.load_state_dict({name: torch.tensor(array) for name, array in weights.tensors.items()})
    return networks.eval().requires_grad_(False)


def _call(
    network: nn.Module, device: str, precision: torch.dtype, array: np.ndarray
) -> list[np.ndarray]:
    # In turn, so that the device holds one tile however many threads feed it.
    with _ONE_AT_A_TIME, torch.inference_mode():
        outputs = network(torch.from_numpy(array).to(device).to(precision))
        return [(out.float() if out.is_floating_point() else out).cpu().numpy() for out in outputs]
