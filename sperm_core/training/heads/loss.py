"""How wrong the head network is, and how far a change of look moves its answer."""

import torch
from torch import Tensor
from torch.nn import functional

from sperm_core.base.sperm import Part

_STEADINESS = 2.0


def heads_loss(logits: Tensor, sperm_logits: Tensor, target: Tensor, is_sperm: Tensor) -> Tensor:
    """The logits are of each pair's first look, then of its second. Outlined pairs come first."""
    log_parts = logits.unflatten(0, (-1, 2)).log_softmax(dim=2)
    outlined, truth = log_parts[: len(target)], target.permute(0, 3, 1, 2)[:, None]
    entropy = -(truth * outlined).sum(dim=2).mean()
    parts, pooled = outlined.exp(), (0, 3, 4)
    dice = (2 * (parts * truth).sum(pooled) + 20) / (parts.sum(pooled) + truth.sum(pooled) + 20)

    # The first look teaches the second, and is itself left to the labels.
    teacher = log_parts[:, 0].detach()
    drift = (teacher.exp() * (teacher - log_parts[:, 1])).sum(dim=1).mean(dim=(1, 2))
    both = torch.repeat_interleave(is_sperm, 2)
    mistaken = functional.binary_cross_entropy_with_logits(sperm_logits, both)
    return (
        3 * (entropy + _STEADINESS * (drift * is_sperm).mean())
        + 0.5 * (1 - dice[:, Part.VACUOLE :]).mean()
        + 0.15 * mistaken
    )
