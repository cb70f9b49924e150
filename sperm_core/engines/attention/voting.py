"""Many boxes claim each sperm, and their preliminary masks vote on its shape.

Suppressing boxes by their overlap does not suit sperm: the boxes of neighbours overlap, and those
of one sperm, cut short at different crossings, may not.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sperm_core.base.sperm import Part, Shape
from sperm_core.engines.attention.network import reprojected

_GRID_PX = 4
_HEAD_CELLS = 7
_MIN_HEAD_COVER = 0.2
_SAME_HEAD_PX = 20
_MOST_VOTERS = 6
_SHARPNESS = 8


def claims(preliminary: Tensor, boxes: Tensor, shape: Shape) -> dict[complex, list[int]]:
    """Find, for each head at x + iy, the boxes whose masks hold it. The boxes come best first."""
    grid = shape[0] // _GRID_PX, shape[1] // _GRID_PX
    found: dict[complex, list[int]] = {}
    for number in range(len(boxes)):
        parts = reprojected(preliminary[number, None], boxes[number, None] / _GRID_PX, grid)
        head = parts[:, : Part.MIDPIECE - 1].sum(dim=1)
        cover = functional.avg_pool2d(head, _HEAD_CELLS, 1, _HEAD_CELLS // 2)
        if cover.max() >= _MIN_HEAD_COVER:
            y, x = divmod(int(cover.argmax()), grid[1])
            place = complex(x + 0.5, y + 0.5) * _GRID_PX
            known = (other for other in found if abs(other - place) < _SAME_HEAD_PX)
            found.setdefault(next(known, place), []).append(number)
    return {place: voters[:_MOST_VOTERS] for place, voters in found.items()}


def voted(preliminary: Tensor, boxes: Tensor, scores: Tensor, shape: Shape) -> Tensor:
    """Average the masks, put back on a canvas. A better box has a larger say."""
    say = torch.softmax(_SHARPNESS * scores.log(), dim=0)[:, None, None, None]
    return (say * reprojected(preliminary, boxes, shape)).sum(dim=0, keepdim=True)
