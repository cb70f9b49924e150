"""The networks in PyTorch: for training, for a GPU, and as the source of the ONNX graphs."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from sperm_core.engines.parts.maps import LEVELS
from sperm_core.engines.parts.networks.field import FieldNetwork
from sperm_core.engines.parts.networks.head import HeadNetwork
from sperm_core.engines.parts.networks.layers import softmax, to_maps
from sperm_core.engines.parts.runtimes.model import HEADS_PER_FIELD, Model
from sperm_core.engines.parts.runtimes.weights import NetworkWeights, read_weights


class Networks(nn.Module):
    """Both networks, so that one file can hold them."""

    def __init__(self) -> None:
        super().__init__()
        self.field = FieldNetwork()
        self.head = HeadNetwork()


class FieldMapper(nn.Module):
    """The field network, with the steps after it that every device takes."""

    def __init__(self, field: FieldNetwork, reads_all: bool = False) -> None:
        super().__init__()
        self.field, self.reads_all = field, reads_all

    def forward(self, density: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the flat indices of the cells that may be stained, their maps, and a sum of those.

        The maps are channels x pixels, in percent, with background first. The sum shows overflow.
        """
        cells, logits = self.field.stained_logits(density, self.reads_all)
        maps = to_maps(logits.float().T[None])[0]
        return cells, (maps * LEVELS + 0.5).floor().to(torch.int8), maps.sum()


class HeadMapper(nn.Module):
    """The head network, averaged over each crop and its mirror image."""

    def __init__(self, head: HeadNetwork) -> None:
        super().__init__()
        self.head = head

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Give the probability of each pixel's part, and each crop's logit of being a sperm."""
        logits, is_sperm = self.head(torch.cat([crops, crops.flip(2)]))
        upright, mirrored = softmax(logits.float()).chunk(2)
        return (upright + mirrored.flip(2)) / 2, is_sperm.float().reshape(2, -1).mean(dim=0)


def load_networks(path: Path) -> Networks:
    """Load a weights file on the CPU, as it was trained."""
    return _networks(read_weights(path))


def pytorch_model(
    weights: NetworkWeights, device: str, precision: torch.dtype, batch: int = 1
) -> Model:
    # Folded on the CPU, so that every device starts from the same numbers.
    networks = fold_batch_norms(_networks(weights))
    networks.to(device, precision, memory_format=torch.channels_last)  # type: ignore[call-overload]
    field, heads = FieldMapper(networks.field, reads_all=batch > 1), HeadMapper(networks.head)

    @torch.inference_mode()
    def map_fields(density: np.ndarray) -> list[np.ndarray]:
        return [out.cpu().numpy() for out in field(_sent(density, device, precision))]

    @torch.inference_mode()
    def map_heads(crops: np.ndarray) -> list[np.ndarray]:
        # cuDNN picks its kernels by the size of a batch, and they round differently.
        full = np.zeros((batch * HEADS_PER_FIELD, *crops.shape[1:]), np.float32)
        full[: len(crops)] = crops
        return [out[: len(crops)].cpu().numpy() for out in heads(_sent(full, device, precision))]

    return Model(
        field=map_fields,
        heads=map_heads,
        um_per_px=weights.um_per_px,
        precision=str(precision).removeprefix("torch."),
        batch=batch,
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


def _sent(array: np.ndarray, device: str, precision: torch.dtype) -> Tensor:
    # In one step, the CPU would do the converting.
    return torch.from_numpy(array).to(device).to(precision)
