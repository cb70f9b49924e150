"""From the points of one cluster to lines that splicing can join end to end."""

from collections.abc import Iterator

import numpy as np
from scipy.signal import find_peaks
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import KDTree

from sperm_core.geometry.curves import arc_lengths, evenly_spaced, smoothed, xy

_CROSSING_UM = 1.0
"""The longest stretch that a cluster may have lost to a tail that crosses it."""
_MIN_LINE_UM = 1.0
_OWN_WIDTH_UM = 0.3
_CHORD_UM = 1.2
_HAIRPIN = np.radians(80)


def lines_of(points: np.ndarray, um_per_px: float) -> list[np.ndarray]:
    """Drop a cluster's spurs, and cut it where it forks, as at a shallow crossing of tails."""
    paths = [
        smoothed(evenly_spaced(path, um_per_px), sigma_points=2)
        for path in _longest_paths(points)
        if arc_lengths(path)[-1] >= _MIN_LINE_UM
    ]
    ends = np.array([path[[0, -1]] for path in paths])
    lines = []
    for number, path in enumerate(paths):
        distances = abs(path - np.delete(ends, number, axis=0).reshape(-1, 1))
        cuts = distances.argmin(axis=1)[distances.min(axis=1) < _CROSSING_UM]
        lines += _cut(path, [*cuts, *_hairpins(path, um_per_px)], round(_MIN_LINE_UM / um_per_px))
    return lines


def _longest_paths(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the longest path through each connected part, then the branches that it leaves out."""
    tree = KDTree(xy(points))
    # Squared, so that a path takes many short steps and jumps only where it must.
    steps = tree.sparse_distance_matrix(tree, _CROSSING_UM, output_type="coo_matrix").power(2)
    steps = steps.tocsr()
    parts = connected_components(steps, directed=False)[1]
    far_first = np.arange(len(points))
    for _ in range(2):
        starts = far_first[np.unique(parts[far_first], return_index=True)[1]]
        distance, previous, _ = dijkstra(
            steps, indices=starts, return_predecessors=True, min_only=True
        )
        far_first = np.argsort(-distance, kind="stable")
    covered = np.zeros(len(points), bool)
    for point in far_first:
        path = []
        while point >= 0 and not covered[point]:
            path.append(point)
            point = previous[point]
        if path:
            covered[np.concatenate(tree.query_ball_point(tree.data[path], _OWN_WIDTH_UM))] = True
            yield points[path]


def _hairpins(path: np.ndarray, um_per_px: float) -> np.ndarray:
    """Find where a path runs down one arm of a fork and up the other."""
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
