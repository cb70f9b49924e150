"""Shifts that would lay a head of one field on a similar head of another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np
from numpy.typing import ArrayLike

from sperm_core.overlap.neighbours import most_similar
from sperm_core.overlap.view import HEAD_RADIUS_UM, Place, View

Suggestion = tuple[Place, Place, np.ndarray]
"""Two heads, and what to add to a place in the first's field to reach the second's."""

_PATCH_PX = 8
_LEAST_MATCH, _LEAST_BORDER_MATCH = 0.8, 0.7
_MOST_MATCHES, _MOST_BORDER_MATCHES = 4, 16
"""For each head. Any head resembles a share of all others, but none as much as itself. Without
these limits the shifts to verify would grow with the square of a slide's fields."""
_MOST_HEADS_FOR_ALL_PAIRS = 1000
"""In a larger slide, each head is compared only with a shortlist."""
_SHORTLIST, _BORDER_SHORTLIST = 24, 6
_WHOLE = (2 * _PATCH_PX + 1,) * 2
_INWARDS = ((1, 0), (0, 1), (-1, 0), (0, -1))
_CENTRE_ERRORS_PX = list(product(range(4), (-1, 0, 1)))

_Heads = list[tuple[Place, View, np.ndarray]]


def suggest_shifts(views: Sequence[View], um_per_px: float) -> Iterator[Suggestion]:
    heads = [
        ((field, number), view, head)
        for field, view in enumerate(views)
        for number, head in enumerate(view.heads)
        if np.isfinite(head).all()
    ]
    yield from _between_whole_heads(heads)
    yield from _at_borders(heads, um_per_px)


def _between_whole_heads(heads: _Heads) -> Iterator[Suggestion]:
    patches = _windows(heads, _WHOLE, [(0, 0)])
    fields = np.array([field for (field, _), _, _ in heads])
    is_large = len(heads) > _MOST_HEADS_FOR_ALL_PAIRS
    shortlists = np.sort(most_similar(patches, patches, _SHORTLIST)) if is_large else None
    for number, (place, _, head) in enumerate(heads):
        candidates = np.arange(len(heads)) if shortlists is None else shortlists[number]
        candidates = candidates[fields[candidates] < place[0]]
        matches = patches[candidates] @ patches[number]
        for earlier in candidates[_best(matches, _LEAST_MATCH, _MOST_MATCHES)]:
            other, _, other_head = heads[earlier]
            yield other, place, head - other_head


def _at_borders(heads: _Heads, um_per_px: float) -> Iterator[Suggestion]:
    """Slide a cut head's picture over other heads, since its centre is off."""
    wide = [view.patch(head, 2 * _PATCH_PX) for _, view, head in heads]
    for own, candidates in sorted(_border_candidates(heads, um_per_px).items()):
        place, view, head = heads[own]
        patch, corner = view.patch(head, _PATCH_PX)
        matches, places = np.zeros(len(candidates)), np.zeros((len(candidates), 2))
        for rank, number in enumerate(candidates):
            area = wide[number][0]
            fits = 0 < len(patch) <= len(area) and 0 < patch.shape[1] <= area.shape[1]
            if fits and heads[number][0][0] != place[0]:
                scores = cv2.matchTemplate(area, patch, cv2.TM_CCOEFF_NORMED)
                _, matches[rank], _, places[rank] = cv2.minMaxLoc(scores)
        for rank in _best(matches, _LEAST_BORDER_MATCH, _MOST_BORDER_MATCHES):
            other, other_view, _ = heads[candidates[rank]]
            found = (wide[candidates[rank]][1] + places[rank]) / other_view.shrink
            yield place, other, found - corner / view.shrink


def _border_candidates(heads: _Heads, um_per_px: float) -> dict[int, np.ndarray]:
    """List for each head at a border the heads that it may be: all, or a shortlist."""
    by_side = defaultdict(list)
    for number, (_, view, head) in enumerate(heads):
        distances = [*head, *(view.shape[::-1] - head)]
        if min(distances) * um_per_px <= HEAD_RADIUS_UM:
            by_side[int(np.argmin(distances))].append(number)
    candidates: dict[int, np.ndarray] = {}
    for side, numbers in by_side.items():
        if len(heads) <= _MOST_HEADS_FOR_ALL_PAIRS:
            candidates |= dict.fromkeys(numbers, np.arange(len(heads)))
            continue
        inwards = np.array(_INWARDS[side])
        size = tuple(np.where(inwards, _PATCH_PX + 1, _WHOLE).tolist())
        middle = inwards * _PATCH_PX / 2
        # The true centre lies further out, and a little to either side.
        tries = [middle - out * inwards + by * inwards[::-1] for out, by in _CENTRE_ERRORS_PX]
        queries = _windows([heads[number] for number in numbers], size, tries)
        found = most_similar(_windows(heads, size, [middle]), queries, _BORDER_SHORTLIST)
        candidates |= zip(numbers, map(np.unique, found.reshape(len(numbers), -1)), strict=True)
    return candidates


def _windows(heads: _Heads, size: tuple[int, ...], offsets: Sequence[ArrayLike]) -> np.ndarray:
    """Cut the detail around each head at each offset, as rows of unit length."""
    windows = np.zeros((len(heads) * len(offsets), size[0] * size[1]), np.float32)
    for window, ((_, view, head), offset) in zip(windows, product(heads, offsets), strict=True):
        centre = (head + 0.5) * view.shrink - 0.5 + offset
        window += cv2.getRectSubPix(view.detail, size, centre.tolist()).ravel()
        window /= np.linalg.norm(window) + 1e-6
    return windows


def _best(matches: np.ndarray, least: float, most: int) -> np.ndarray:
    good = np.flatnonzero(matches > least)
    return np.sort(good[np.argsort(-matches[good], kind="stable")[:most]])
