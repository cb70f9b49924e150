"""A mask's skeleton, as branches of ordered pixels. It only guides the sub-pixel centreline."""

from dataclasses import dataclass

import cv2
import numpy as np

# Row and column steps to the eight neighbours, anticlockwise from the east.
_NEIGHBOURS = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])
_BITS = (1 << np.arange(8)).astype(np.uint8)
_PRUNING_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Branch:
    points: np.ndarray
    at_junction: tuple[bool, bool]
    """Whether the first and the last point meet other branches."""


def _removable(turn: int) -> np.ndarray:
    """Tell for each neighbourhood whether Guo and Hall's (1989) thinning deletes its pixel."""
    around = np.roll((np.arange(256)[:, None] & _BITS) > 0, turn, axis=1)
    side, corner = around[:, ::2], around[:, 1::2]
    next_side = np.roll(side, -1, axis=1)
    keeps_connection = (~side & (corner | next_side)).sum(axis=1) == 1
    pairs = np.minimum((side | corner).sum(axis=1), (corner | next_side).sum(axis=1))
    faces_away = (around[:, 1] | around[:, 2] | ~around[:, 7]) & around[:, 0]
    return keeps_connection & (pairs >= 2) & (pairs <= 3) & ~faces_away


_PASSES = (_removable(0), _removable(4))


def find_branches(mask: np.ndarray, spur_px: float) -> list[Branch]:
    """Find the branches of a uint8 mask with an empty margin, but no spurs under `spur_px`."""
    skeleton = mask.copy()
    pixels = np.flatnonzero(skeleton.view(bool))
    for _ in range(_PRUNING_ROUNDS + 1):
        pixels = _thin(skeleton, pixels[skeleton.ravel()[pixels] > 0])
        branches = _split_at_junctions(skeleton, pixels)
        spurs = [b.points for b in branches if sum(b.at_junction) == 1 and len(b.points) < spur_px]
        if not spurs:
            break
        points = np.concatenate(spurs)
        skeleton[points.imag.astype(int), points.real.astype(int)] = 0
    return branches


def _offsets(image: np.ndarray) -> np.ndarray:
    return (_NEIGHBOURS @ [image.shape[1], 1])[:, None]


def _thin(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Thin in place. Only `pixels` are visited, since a tail fills little of its box.

    `skimage.morphology.thin` visits the whole box, and takes 30 times as long on a tail.
    """
    flat, offsets = image.ravel(), _offsets(image)
    # Each pixel's neighbourhood, as a bit for each neighbour.
    codes = np.zeros_like(flat)
    codes[pixels] = (flat.take(pixels + offsets) * _BITS[:, None]).sum(axis=0, dtype=np.uint8)
    while True:
        before = len(pixels)
        for removable in _PASSES:
            remove = removable.take(codes.take(pixels))
            gone, pixels = pixels.compress(remove), pixels.compress(~remove)
            flat[gone] = 0
            np.subtract.at(codes, (gone - offsets).ravel(), _BITS.repeat(len(gone)))
        if len(pixels) == before:
            return pixels


def _split_at_junctions(skeleton: np.ndarray, pixels: np.ndarray) -> list[Branch]:
    degree = skeleton.ravel().take(pixels + _offsets(skeleton)).sum(axis=0)
    junctions = pixels[degree > 2]
    beside_junction = set((junctions + _offsets(skeleton)).ravel().tolist())
    paths = skeleton.copy()
    paths.ravel()[junctions] = 0
    contours, tree = cv2.findContours(paths, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    branches, width = [], skeleton.shape[1]
    for index, contour in enumerate(contours):
        if tree[0, index, 3] >= 0:
            continue
        # The contour of a path runs there and back; that of a ring never turns round.
        points = contour[:, 0] @ [1, 1j]
        around = np.concatenate([points[-1:], points, points[:1]])
        (turns,) = np.nonzero(around[:-2] == around[2:])
        if len(turns) > 1:
            points = points[turns[0] : turns[1] + 1]
        first, last = (end.real + end.imag * width for end in points[[0, -1]].tolist())
        branches.append(Branch(points, (first in beside_junction, last in beside_junction)))
    return branches
