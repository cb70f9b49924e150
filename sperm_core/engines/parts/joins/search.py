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
    history = np.empty((len(head), 0), int)
    heads, scores = [], []
    routes: list[np.ndarray] = []
    target = graph.joins.target

    for _ in range(_MAX_STEPS):
        owner, join = graph.options(walkers.node)
        logits = step_logits(weights, join_vectors[join], walkers[owner].features(graph, join))
        stops = np.flatnonzero(np.diff(owner, prepend=-1))
        # A tail may cross itself, but it never runs along itself.
        logits[
            ((target[history] // 2)[owner] == target[join, None] // 2).any(axis=1)
            & (target[join] != walkers.node[owner])
        ] = -np.inf
        total = score[owner] + logits - np.logaddexp.reduceat(logits, stops)[owner]
        heads.append(head)
        scores.append(total[stops])
        routes.extend(history)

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
        history = np.column_stack([history[parent], join[kept]])
    return _best(np.concatenate(heads), np.concatenate(scores), routes)


def _best(head: np.ndarray, score: np.ndarray, routes: list[np.ndarray]) -> list[Routes]:
    """The first of these are the routes with no joins, in the order of their heads."""
    order, best = np.lexsort((-score, head)), []
    for tailless, own in enumerate(np.split(order, np.flatnonzero(np.diff(head[order])) + 1)):
        has_tail = own != tailless
        kept = own[~has_tail | (np.cumsum(has_tail) <= _ROUTES_PER_HEAD)]
        best.append(Routes([routes[number] for number in kept], score[kept]))
    return best
