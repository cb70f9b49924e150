"""One route for each head, such that two tails share a piece only where it looks shared.

The heads are the variables of a Markov random field, and their routes its states. Loopy belief
propagation gives each route's probability, and with it the certainty of the one chosen.
"""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from sperm_core.engines.parts.joins.graph import Graph
from sperm_core.engines.parts.joins.search import Routes

_SHARING_COST = 0.6
"""Neighbouring pieces tell of the same bundle, so their log odds count only in part."""
_SHARING_UM = 4.0
_SWEEPS = 8
_SAME_TAIL_IOU = 0.8


def choose_routes(
    graph: Graph, candidates: list[Routes], shared_log_odds: np.ndarray
) -> list[tuple[np.ndarray, float]]:
    """Give each head the joins of its route, and the probability that it is about right."""
    length_um = graph.pieces.length_um
    uses = [_uses(graph, routes) for routes in candidates]
    odds_against = np.logaddexp(0, -shared_log_odds[: len(length_um)])
    cost = _SHARING_COST * odds_against * length_um / _SHARING_UM
    beliefs = _propagate([routes.log_probability for routes in candidates], _clashes(uses, cost))

    chosen = []
    for routes, (pieces, use), belief in zip(candidates, uses, beliefs, strict=True):
        common = (use * length_um[2 * pieces]) @ use.T + 1e-6
        iou = common / (common.diagonal() + common.diagonal()[:, None] - common)
        # Many routes differ by a detail. Take the one that is nearest to them all.
        best = int(np.argmax(iou @ belief + 0.1 * belief))
        chosen.append((routes.joins[best], float(belief[iou[best] > _SAME_TAIL_IOU].sum())))
    return chosen


def _uses(graph: Graph, routes: Routes) -> tuple[np.ndarray, np.ndarray]:
    """List the undirected pieces in any route, and routes x those pieces: which uses which."""
    visited = graph.joins.target[np.concatenate(routes.joins)] // 2
    pieces, column = np.unique(visited, return_inverse=True)
    use = np.zeros((len(routes.joins), len(pieces)))
    use[np.repeat(np.arange(len(use)), list(map(len, routes.joins))), column] = 1
    return pieces, use


def _clashes(
    uses: list[tuple[np.ndarray, np.ndarray]], cost: np.ndarray
) -> dict[tuple[int, int], np.ndarray]:
    """Give each two heads that could share a piece the cost of each pair of their routes."""
    heads = np.repeat(np.arange(len(uses)), [len(pieces) for pieces, _ in uses])
    reach = sparse.csr_array(
        (np.ones(len(heads)), (heads, np.concatenate([pieces for pieces, _ in uses]))),
        (len(uses), len(cost)),
    )
    clashes = {}
    for first, second in zip(*(reach @ reach.T).nonzero(), strict=True):
        if first >= second:
            continue
        (mine, my_use), (theirs, their_use) = uses[first], uses[second]
        pieces, here, there = np.intersect1d(mine, theirs, assume_unique=True, return_indices=True)
        clashes[first, second] = (my_use[:, here] * cost[2 * pieces]) @ their_use[:, there].T
    return clashes


def _propagate(
    priors: list[np.ndarray], clashes: dict[tuple[int, int], np.ndarray]
) -> list[np.ndarray]:
    """Let one head after another send its messages, to all its rivals at once."""
    # Routes that do not exist pad all heads to one length.
    n_routes = max(map(len, priors))
    beliefs = np.full((len(priors), n_routes), -np.inf)
    for belief, prior in zip(beliefs, priors, strict=True):
        belief[: len(prior)] = prior
    # Edge 2i + 1 is edge 2i backwards.
    pairs = np.array(list(clashes), int).reshape(-1, 2)
    senders, receivers = pairs.ravel(), pairs[:, ::-1].ravel()
    costs = [table for cost in clashes.values() for table in (cost, cost.T)]
    outgoing = [(sender, np.flatnonzero(senders == sender)) for sender in np.unique(senders)]
    tables = [_compatible([costs[edge] for edge in edges], n_routes) for _, edges in outgoing]
    messages = np.zeros((len(senders), n_routes))
    for _ in range(_SWEEPS):
        for (sender, edges), compatible in zip(outgoing, tables, strict=True):
            opinions = beliefs[sender] - messages[edges ^ 1]
            odds = np.exp(opinions - opinions.max(axis=1, keepdims=True), dtype=np.float32)
            sent = np.log(odds[:, None] @ compatible)[:, 0]
            beliefs[receivers[edges]] += sent - messages[edges]
            messages[edges] = sent
    return [belief[: len(prior)] for belief, prior in zip(softmax(beliefs, 1), priors, strict=True)]


def _compatible(costs: list[np.ndarray], n_routes: int) -> np.ndarray:
    padded = np.zeros((len(costs), n_routes, n_routes), np.float32)
    for table, cost in zip(padded, costs, strict=True):
        table[: len(cost), : cost.shape[1]] = cost
    return np.exp(-np.minimum(padded, 50))
