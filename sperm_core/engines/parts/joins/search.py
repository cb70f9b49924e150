"""The likeliest routes from each head, by beam search. All heads advance together."""

from dataclasses import dataclass

import numpy as np

from sperm_core.engines.parts.joins.costs import Weights, step_logits
from sperm_core.engines.parts.joins.graph import Graph
from sperm_core.engines.parts.joins.walkers import Walkers

_BEAM = 24
_ROUTES_PER_HEAD = 60
_MIN_LOG_PROBABILITY = -14.0
_MAX_LENGTH_UM = 120.0
_MAX_STEPS = 60


@dataclass(frozen=True, eq=False)
class Routes:
    """One head's candidates, the likeliest first. The route with no joins is among them."""

    joins: list[np.ndarray]
    log_probability: np.ndarray


def search_routes(graph: Graph, weights: Weights, join_vectors: np.ndarray) -> list[Routes]:
    walkers = Walkers.at_heads(graph)
    head = np.arange(len(graph.heads))
    score = np.zeros(len(head))
    history = np.empty((0, len(head)), int)
    heads, scores = [], []
    routes: list[np.ndarray] = []
    target = graph.joins.target
    piece = (target // 2).astype(np.int32)

    for _ in range(_MAX_STEPS):
        owner, join = graph.options(walkers.node)
        features = walkers.features(graph, owner, join)
        logits = step_logits(weights, join_vectors.take(join, axis=0), features)
        (stops,) = np.nonzero(target[join] == walkers.node[owner])
        # A tail may cross itself, but it never runs along itself.
        is_retraced = (piece[history].take(owner, axis=1) == piece[join]).any(axis=0)
        is_retraced[stops] = False
        logits[is_retraced] = -np.inf
        total = score[owner] + logits - np.logaddexp.reduceat(logits, stops)[owner]
        heads.append(head)
        scores.append(total[stops])
        routes.extend(history.T)

        total[stops] = -np.inf
        alive = (total > _MIN_LOG_PROBABILITY) & (walkers.length_um[owner] < _MAX_LENGTH_UM)
        kept = np.flatnonzero(alive)
        kept = kept[np.lexsort((-total[kept], head[owner[kept]]))]
        of_head = head[owner[kept]]
        kept = kept[np.arange(len(kept)) - np.searchsorted(of_head, of_head) < _BEAM]
        if not len(kept):
            break
        parent = owner[kept]
        walkers = walkers[parent].advanced(graph, join[kept])
        head, score = head[parent], total[kept]
        history = np.vstack([history.take(parent, axis=1), join[kept]])
    return _best(np.concatenate(heads), np.concatenate(scores), routes)


def _best(head: np.ndarray, score: np.ndarray, routes: list[np.ndarray]) -> list[Routes]:
    """Choose the best routes. The first of those given have no joins, and are in head order."""
    order, best = np.lexsort((-score, head)), []
    for tailless, own in enumerate(np.split(order, np.flatnonzero(np.diff(head[order])) + 1)):
        has_tail = own != tailless
        kept = own[~has_tail | (np.cumsum(has_tail) <= _ROUTES_PER_HEAD)]
        best.append(Routes([routes[number] for number in kept], score[kept]))
    return best
