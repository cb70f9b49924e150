"""Turning and mirroring a batch of crops where it lies, which is far quicker than drawing one."""

import torch
from torch import Tensor

from sperm_core.engines.parts.maps import CENTRELINE, FLOW, N_CHANNELS, N_ORIENTATIONS


def turned_crops(density: Tensor, target: Tensor, far: Tensor, way: int) -> list[Tensor]:
    """Mirror x, mirror y, and swap the two, as the three bits of `way` say."""
    arrays, angles = [density, target, far], torch.arange(N_ORIENTATIONS)
    order, signs = torch.arange(N_CHANNELS), torch.ones(N_CHANNELS)
    for bit, axis in ((1, 2), (2, 1)):
        if way & bit:
            arrays = [array.flip(axis) for array in arrays]
            order[CENTRELINE] = order[CENTRELINE][-angles % N_ORIENTATIONS]
            signs[FLOW.stop - axis] = -1
    if way & 4:
        arrays = [array.transpose(1, 2).contiguous() for array in arrays]
        order[CENTRELINE] = order[CENTRELINE][(N_ORIENTATIONS // 2 - angles) % N_ORIENTATIONS]
        order[FLOW], signs[FLOW] = order[FLOW].flip(0), signs[FLOW].flip(0)
    return [arrays[0], arrays[1][..., order] * signs.to(target), arrays[2]]
