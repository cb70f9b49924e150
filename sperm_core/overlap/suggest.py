"""Shifts that would lay a head of one field on a similar head of another."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from sperm_core.overlap.view import HEAD_RADIUS_UM, Place, View

Suggestion = tuple[Place, Place, np.ndarray]
"""Two heads, and what to add to a place in the first's field to reach the second's."""

_PATCH_PX = 8
_LEAST_MATCH, _LEAST_BORDER_MATCH = 0.8, 0.7
_MOST_MATCHES, _MOST_BORDER_MATCHES = 4, 16
"""For each head. Any head resembles a share of all others, but none as much as itself. Without
these limits the shifts to verify would grow with the square of a slide's fields."""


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
    fields = np.array([field for (field, _), _, _ in heads])
    for (place, _, head), patch in zip(heads, patches, strict=True):
        matches = patches[: np.searchsorted(fields, place[0])] @ patch
        for earlier in _best(matches, _LEAST_MATCH, _MOST_MATCHES):
            other, _, other_head = heads[earlier]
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
        matches, places = np.zeros(len(heads)), np.zeros((len(heads), 2))
        for number, (area, _) in enumerate(wide):
            fits = 0 < len(patch) <= len(area) and 0 < patch.shape[1] <= area.shape[1]
            if fits and heads[number][0][0] != place[0]:
                scores = cv2.matchTemplate(area, patch, cv2.TM_CCOEFF_NORMED)
                _, matches[number], _, places[number] = cv2.minMaxLoc(scores)
        for number in _best(matches, _LEAST_BORDER_MATCH, _MOST_BORDER_MATCHES):
            other, other_view, _ = heads[number]
            found = (wide[number][1] + places[number]) / other_view.shrink
            yield place, other, found - corner / view.shrink


def _best(matches: np.ndarray, least: float, most: int) -> np.ndarray:
    good = np.flatnonzero(matches > least)
    return np.sort(good[np.argsort(-matches[good], kind="stable")[:most]])
