"""Muon (Jordan et al. 2024) for convolutions, with Adam for the rest.

PyTorch's own Muon takes only matrices and works in bfloat16, which many CPUs lack.
"""

import torch
from torch import Tensor, nn

_MUON_RATE, _ADAM_RATE = 0.012, 0.004
_MOMENTUM, _WEIGHT_DECAY = 0.92, 0.03


class Optimiser:
    """Its whole state is the flat dictionary `state`, so that a checkpoint needs no pickle."""

    def __init__(self, network: nn.Module) -> None:
        self.parameters = dict(network.named_parameters())
        self.state = {
            f"{moment}.{name}": torch.zeros_like(parameter)
            for name, parameter in self.parameters.items()
            for moment in (("mean",) if _is_hidden(parameter) else ("mean", "square"))
        }

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Take step `number`, counted from 1, at `rate` times the full learning rate."""
        for name, parameter in self.parameters.items():
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            mean = self.state[f"mean.{name}"].lerp_(gradient, 1 - _MOMENTUM)
            if _is_hidden(parameter):
                update = _orthogonalised(gradient.lerp(mean, _MOMENTUM).flatten(1))
                parameter.mul_(1 - rate * _MUON_RATE * _WEIGHT_DECAY)
                parameter.sub_(update.view(parameter.shape), alpha=rate * _MUON_RATE)
            else:
                square = self.state[f"square.{name}"].lerp_(gradient.square(), 0.01)
                spread = (square / (1 - 0.99**number)).sqrt() + 1e-8
                parameter.sub_(mean / (1 - _MOMENTUM**number) / spread, alpha=rate * _ADAM_RATE)


def _is_hidden(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and parameter.shape[-1] > 1


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1 by Newton-Schulz steps, on the small Gram matrix."""
    matrix = matrix / (matrix.norm() + 1e-7)
    gram = matrix @ matrix.T
    identity = torch.eye(len(gram), device=gram.device)
    product = identity
    for _ in range(5):
        factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix
