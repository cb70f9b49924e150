"""Rounding weights so that their errors cancel on real input (GPTQ, Frantar et al. 2023)."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_LARGEST = 64
"""Of an integer weight, in ONNX Runtime's reduced range."""
_PATCHES_PER_STRIP = 2000
_DAMPING = 0.01


@torch.no_grad()
def round_weights(
    network: nn.Module,
    run: Callable[[Tensor], object],
    densities: Sequence[np.ndarray],
    in_floats: tuple[str, ...] = (),
) -> None:
    """Move the weights of the convolutions onto their grids, so that quantising loses nothing."""
    moments: dict[nn.Conv2d, Tensor] = defaultdict(lambda: torch.zeros(()))

    def note(layer: nn.Conv2d, seen: tuple[Tensor]) -> None:
        patches = functional.unfold(seen[0], layer.kernel_size).transpose(1, 2).flatten(0, 1)
        patches = patches[:: 1 + len(patches) // _PATCHES_PER_STRIP]
        moments[layer] = moments[layer] + (patches.T @ patches).double()

    layers = [
        layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d) and not name.startswith(in_floats)
    ]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    for density in densities:
        run(torch.from_numpy(density))
    for hook in hooks:
        hook.remove()
    for layer, moment in moments.items():
        layer.weight.copy_(_rounded(layer.weight.flatten(1), moment).view_as(layer.weight))


def _rounded(weights: Tensor, moment: Tensor) -> Tensor:
    """Round one input's weights at a time. Those of the later inputs make up for the error."""
    largest, largest_at = weights.abs().max(dim=1)
    step = largest / _LARGEST
    levels = (weights / step[:, None]).double()
    original = levels.clone()
    damped = moment + _DAMPING * moment.diag().mean() * torch.eye(len(moment))
    shares = torch.linalg.cholesky(torch.linalg.inv(damped), upper=True)
    for column, share in enumerate(shares):
        # Each row's largest weight stays, since the quantiser takes its step from that.
        wanted = torch.where(largest_at == column, original[:, column], levels[:, column])
        whole = wanted.round().clamp(-_LARGEST, _LARGEST)
        levels -= torch.outer(levels[:, column] - whole, share / share[column])
    return levels.round() * step[:, None]
