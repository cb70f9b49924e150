"""Muon (Jordan et al. 2024) for convolutions and hidden matrices, with Adam for the rest.

PyTorch's own Muon takes only matrices and works in bfloat16, which many CPUs lack. Tensors are
worked on in groups, since a GPU spends longer on starting a small operation than on doing it.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

_MUON_RATE, _ADAM_RATE = 0.012, 0.004
_MOMENTUM, _WEIGHT_DECAY = 0.92, 0.03
_MIN_HIDDEN_ROWS = 64


class Optimiser:
    """Its whole state is the flat dictionary `state`, so that a checkpoint needs no pickle."""

    def __init__(self, network: nn.Module) -> None:
        self._others: list[Tensor] = []
        self._hidden: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in filter(lambda parameter: parameter.requires_grad, network.parameters()):
            (self._hidden[parameter.shape] if _is_hidden(parameter) else self._others).append(
                parameter
            )
        flat = torch.cat([parameter.detach().flatten() for parameter in self._others])
        self.state = {name: torch.zeros_like(flat) for name in ("mean", "square")}
        for shape, group in self._hidden.items():
            self.state[f"mean.{shape}"] = flat.new_zeros(len(group), shape[0], shape[1:].numel())

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Take step `number`, counted from 1, at `rate` times the full learning rate."""
        for shape, group in self._hidden.items():
            gradients = torch.stack([_taken_gradient(parameter) for parameter in group]).flatten(2)
            mean = self.state[f"mean.{shape}"].lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalised(gradients.lerp(mean, _MOMENTUM)).view(-1, *shape)
            for parameter, update in zip(group, updates, strict=True):
                parameter.mul_(1 - rate * _MUON_RATE * _WEIGHT_DECAY)
                parameter.sub_(update, alpha=rate * _MUON_RATE)

        gradient = torch.cat([_taken_gradient(parameter).flatten() for parameter in self._others])
        mean = self.state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        square = self.state["square"].lerp_(gradient.square(), 0.01)
        spread = (square / (1 - 0.99**number)).sqrt() + 1e-8
        change = rate * _ADAM_RATE / (1 - _MOMENTUM**number) * mean / spread
        changes = change.split([parameter.numel() for parameter in self._others])
        for parameter, own in zip(self._others, changes, strict=True):
            parameter.sub_(own.view(parameter.shape))


def _is_hidden(parameter: Tensor) -> bool:
    if parameter.ndim == 2:
        return len(parameter) >= _MIN_HIDDEN_ROWS
    return parameter.ndim == 4 and parameter.shape[-1] > 1


def _taken_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    return gradient


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Push all singular values towards 1 by Newton-Schulz steps, on the small Gram matrices."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    gram = matrices.bmm(matrices.mT)
    product = torch.eye(gram.shape[1], device=gram.device).expand_as(gram)
    diagonal = 3.4445 * product
    for _ in range(5):
        factor = diagonal.add(gram, alpha=-4.775).baddbmm(gram, gram, alpha=2.0315)
        product, gram = factor.bmm(product), factor.bmm(gram).bmm(factor)
    return product.bmm(matrices)
