"""Shifts that would lay a head of one field on a similar head of another."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from sperm_core.overlap.view import HEAD_RADIUS_UM, Place, View

Suggestion = tuple[Place, Place, np.ndarray]
"""Two heads, and what to add to a place in the first's field to reach the second's."""

_PATCH_PX = 8
_LEAST_MATCH, _LEAST_BORDER_MATCH = 0.8, 0.7


def suggest_shifts(views: Sequence[View], um_per_px: float) -> Iterator[Suggestion]:
    heads = [
        ((field, number), view, head)
        for field, view in enumerate(views)
        for number, head in enumerate(view.heads)
        if np.isfinite(head).all()
    ]
    yield from _between_whole_heads(heads)
    yield from _at_borders(heads, um_per_px)


def _between_whole_heads(heads: list[tuple[Place, View, np.ndarray]]) -> Iterator[Suggestion]:
    size = (2 * _PATCH_PX + 1,) * 2
    patches = np.zeros((len(heads), size[0] * size[1]), np.float32)
    for patch, (_, view, head) in zip(patches, heads, strict=True):
        centre = (head + 0.5) * view.shrink - 0.5
        patch += cv2.getRectSubPix(view.detail, size, centre.tolist()).ravel()
        patch /= np.linalg.norm(patch) + 1e-6
    for number, (place, _, head) in enumerate(heads):
        for earlier in np.flatnonzero(patches[:number] @ patches[number] > _LEAST_MATCH):
            other, _, other_head = heads[earlier]
            if other[0] != place[0]:
                yield other, place, head - other_head


def _at_borders(
    heads: list[tuple[Place, View, np.ndarray]], um_per_px: float
) -> Iterator[Suggestion]:
    """A cut head's centre is off, so its picture is slid over each other head."""
    wide = [view.patch(head, 2 * _PATCH_PX) for _, view, head in heads]
    for place, view, head in heads:
        if min(*head, *(view.shape[::-1] - head)) * um_per_px > HEAD_RADIUS_UM:
            continue
        patch, corner = view.patch(head, _PATCH_PX)
        for (other, other_view, _), (area, area_corner) in zip(heads, wide, strict=True):
            if other[0] != place[0] and patch.size and np.less_equal(patch.shape, area.shape).all():
                _, match, _, at = cv2.minMaxLoc(
                    cv2.matchTemplate(area, patch, cv2.TM_CCOEFF_NORMED)
                )
                if match > _LEAST_BORDER_MATCH:
                    yield (
                        place,
                        other,
                        (area_corner + at) / other_view.shrink - corner / view.shrink,
                    )
