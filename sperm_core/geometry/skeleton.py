"""Thinning a mask to lines, and following them.

Images are uint8, 0 or 1, with an empty margin. Lines fill little of them, so only the pixels of
the mask are visited, as a list of flat indices. scikit-image visits all, and takes far longer.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from sperm_core.geometry.curves import from_xy

# Row and column steps to the eight neighbours, anticlockwise from the east.
_NEIGHBOURS = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])
_BITS = (1 << np.arange(8)).astype(np.uint8)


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


def neighbours(image: np.ndarray, pixels: np.ndarray | int) -> np.ndarray:
    """Give the flat indices around these: 8 x pixels."""
    return (_NEIGHBOURS[:, :1] * image.shape[1] + _NEIGHBOURS[:, 1:]) + pixels


def thin(image: np.ndarray) -> np.ndarray:
    """Thin in place, and list the junctions that are left."""
    flat = image.ravel()
    (pixels,) = flat.view(bool).nonzero()
    offsets = neighbours(image, 0)
    # Each pixel's neighbourhood, as a bit for each neighbour.
    codes = np.zeros(flat.shape, np.uint8)
    codes[pixels] = np.add.reduce(flat.take(pixels + offsets) * _BITS[:, None], dtype=np.uint8)
    turn = idle = 0
    while idle < 2:
        remove = _PASSES[turn % 2].take(codes.take(pixels))
        gone = pixels.compress(remove)
        turn, idle = turn + 1, 0 if len(gone) else idle + 1
        if len(gone):
            pixels, flat[gone] = pixels.compress(~remove), 0
            np.subtract.at(codes, (gone - offsets).ravel(), _BITS.repeat(len(gone)))
    return pixels[np.bitwise_count(codes.take(pixels)) > 2]


def paths(lines: np.ndarray, least_px: float = 0) -> Iterator[np.ndarray]:
    """Follow each line of a skeleton that has no junctions. Points are x + iy."""
    contours, tree = cv2.findContours(lines, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    for index, contour in enumerate(contours):
        if len(contour) < 2 * least_px or tree[0, index, 3] >= 0:
            continue
        # The contour of a line runs there and back; that of a ring never turns round.
        points = from_xy(contour)
        around = np.concatenate([points[-1:], points, points[:1]])
        (turns,) = (around[:-2] == around[2:]).nonzero()
        yield points[turns[0] : turns[1] + 1] if len(turns) > 1 else points
