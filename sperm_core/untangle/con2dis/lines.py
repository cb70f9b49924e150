"""From the points of one cluster to lines that splicing can join end to end."""

from collections.abc import Iterator

import numpy as np
from scipy.signal import find_peaks
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from sperm_core.curves import arc_lengths
from sperm_core.untangle.curves import evenly_spaced, smoothed, xy

_CROSSING_UM = 1.0
"""The longest stretch that a cluster may have lost to a tail that crosses it."""
_MIN_LINE_UM = 1.0
_OWN_WIDTH_UM = 0.3
_CHORD_UM = 1.2
_HAIRPIN = np.radians(80)


def lines_of(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """A cluster forks where two tails meet at a shallow angle, and is cut there. Spurs go."""
    paths = [
        smoothed(evenly_spaced(path, um_per_px), sigma_points=2)
        for path in _longest_paths(points)
        if arc_lengths(path)[-1] >= _MIN_LINE_UM
    ]
    lines = []
    for path in paths:
        others = [end for other in paths if other is not path for end in other[[0, -1]]]
        cuts = [abs(path - end).argmin() for end in others if abs(path - end).min() < _CROSSING_UM]
        lines += _cut(path, [*cuts, *_hairpins(path, um_per_px)], round(_MIN_LINE_UM / um_per_px))
    return lines


def _longest_paths(points: np.ndarray) -> Iterator[np.ndarray]:
    """A longest path, then one among the points that are left, and so on."""
    while len(points):
        tree = KDTree(xy(points))
        # Squared, so that a path takes many short steps and jumps only where it must.
        steps = tree.sparse_distance_matrix(tree, _CROSSING_UM, output_type="coo_matrix").power(2)
        end = np.intp(0)
        for _ in range(2):
            distance, previous = dijkstra(steps.tocsr(), indices=end, return_predecessors=True)
            end = np.argmax(np.where(np.isfinite(distance), distance, -1))
        path = [end]
        while previous[path[-1]] >= 0:
            path.append(previous[path[-1]])
        yield points[path]
        points = points[KDTree(xy(points[path])).query(tree.data)[0] > _OWN_WIDTH_UM]


def _hairpins(path: np.ndarray, um_per_px: float) -> np.ndarray:
    """Where a path runs down one arm of a fork and up the other."""
    step = max(1, round(_CHORD_UM / um_per_px))
    chords = path[step:] - path[:-step]
    turns = abs(np.angle(chords[step:] * chords[:-step].conj()))
    return find_peaks(turns, height=_HAIRPIN, distance=2 * step)[0] + step


def _cut(path: np.ndarray, cuts: list[np.intp], min_points: int) -> list[np.ndarray]:
    kept = [0]
    for cut in sorted(map(int, cuts)):
        if kept[-1] + min_points < cut < len(path) - min_points - 1:
            kept.append(cut)
    return np.split(path, kept[1:])
