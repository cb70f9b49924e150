"""Shifts that would lay a head of one field on a similar head of another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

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
_SHORTLIST, _BORDER_SHORTLIST = 24, 6
_MOST_HEADS_FOR_ALL_PAIRS = 1000
"""In a larger slide, shortlists come from randomised k-d trees (Muja and Lowe, 2009)."""
_COMPONENTS = 24
_MOST_FITTED = 2000
_FOREST = {"algorithm": 1, "trees": 4}
_CHECKS = 256
_WHOLE = (2 * _PATCH_PX + 1,) * 2
_INWARDS = ((1, 0), (0, 1), (-1, 0), (0, -1))
_CENTRE_ERRORS_PX = list(product(range(4), (-1, 0, 1)))

_Heads = list[tuple[Place, View, np.ndarray]]


def suggest_shifts(views: Sequence[View], um_per_px: float) -> Iterator[Suggestion]:
    heads = [
        ((field, number), view, head)
        for field, view in enumerate(views)
        for number, head in enumerate(view.heads)
        if view.sperm[number].head_x_px is not None
    ]
    if len({field for (field, _), _, _ in heads}) < 2:
        return
    yield from _between_whole_heads(heads)
    yield from _at_borders(heads, um_per_px)


def _between_whole_heads(heads: _Heads) -> Iterator[Suggestion]:
    patches = _windows(heads, _WHOLE, [np.zeros(2)])
    fields = np.array([field for (field, _), _, _ in heads])
    shortlists = np.sort(_most_similar(patches, patches, _SHORTLIST))
    for number, (place, _, head) in enumerate(heads):
        candidates = shortlists[number][fields[shortlists[number]] < place[0]]
        matches = patches[candidates] @ patches[number]
        for earlier in candidates[_best(matches, _LEAST_MATCH, _MOST_MATCHES)]:
            other, _, other_head = heads[earlier]
            yield other, place, head - other_head


def _at_borders(heads: _Heads, um_per_px: float) -> Iterator[Suggestion]:
    """Slide a cut head's picture over other heads, since its centre is off."""
    wide = cache(lambda number: heads[number][1].patch(heads[number][2], 2 * _PATCH_PX))
    for own, candidates in sorted(_border_candidates(heads, um_per_px).items()):
        place, view, head = heads[own]
        patch, corner = view.patch(head, _PATCH_PX)
        matches, places = np.zeros(len(candidates)), np.zeros((len(candidates), 2))
        for rank, number in enumerate(candidates):
            area = wide(number)[0]
            fits = 0 < len(patch) <= len(area) and 0 < patch.shape[1] <= area.shape[1]
            if fits and heads[number][0][0] != place[0]:
                scores = cv2.matchTemplate(area, patch, cv2.TM_CCOEFF_NORMED)
                _, matches[rank], _, places[rank] = cv2.minMaxLoc(scores)
        for rank in _best(matches, _LEAST_BORDER_MATCH, _MOST_BORDER_MATCHES):
            other, other_view, _ = heads[candidates[rank]]
            found = (wide(candidates[rank])[1] + places[rank]) / other_view.shrink
            yield place, other, found - corner / view.shrink


def _border_candidates(heads: _Heads, um_per_px: float) -> dict[int, np.ndarray]:
    """List for each head at a border a shortlist of the heads that it may be."""
    by_side = defaultdict(list)
    for number, (_, view, head) in enumerate(heads):
        (x, y), (height, width) = head.tolist(), view.shape
        distances = [x, y, width - x, height - y]
        if min(distances) * um_per_px <= HEAD_RADIUS_UM:
            by_side[distances.index(min(distances))].append(number)
    candidates: dict[int, np.ndarray] = {}
    for side, numbers in by_side.items():
        inwards = np.array(_INWARDS[side])
        size = tuple(np.where(inwards, _PATCH_PX + 1, _WHOLE).tolist())
        middle = inwards * _PATCH_PX / 2
        # The true centre lies further out, and a little to either side.
        tries = [middle - out * inwards + by * inwards[::-1] for out, by in _CENTRE_ERRORS_PX]
        queries = _windows([heads[number] for number in numbers], size, tries)
        found = _most_similar(_windows(heads, size, [middle]), queries, _BORDER_SHORTLIST)
        candidates |= zip(numbers, map(np.unique, found.reshape(len(numbers), -1)), strict=True)
    return candidates


def _windows(heads: _Heads, size: tuple[int, ...], offsets: list[np.ndarray]) -> np.ndarray:
    """Cut the detail around each head at each offset, as rows of unit length."""
    shrinks = np.array([view.shrink for _, view, _ in heads])
    centres = (np.array([head for _, _, head in heads]) + 0.5) * shrinks - 0.5
    windows = np.array(
        [
            cv2.getRectSubPix(view.detail, size, centre).ravel()
            for (_, view, _), own in zip(heads, (centres[:, None] + offsets).tolist(), strict=True)
            for centre in own
        ]
    )
    return windows / (np.linalg.norm(windows, axis=1, keepdims=True) + 1e-6)


def _most_similar(patches: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Give for each query the positions of up to `count` patches, nearly always the best."""
    if len(patches) <= _MOST_HEADS_FOR_ALL_PAIRS:
        return (queries @ -patches.T).argpartition(min(count, len(patches)) - 1)[:, :count]
    sample = patches[:: -(-len(patches) // _MOST_FITTED)]
    axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][:_COMPONENTS].T
    cv2.setRNGSeed(1)
    points = patches @ axes
    forest = cv2.flann_Index(points, _FOREST)
    return forest.knnSearch(queries @ axes, count, params={"checks": _CHECKS})[0]


def _best(matches: np.ndarray, least: float, most: int) -> np.ndarray:
    (good,) = (matches > least).nonzero()
    return good if len(good) <= most else np.sort((-matches).argsort(kind="stable")[:most])
