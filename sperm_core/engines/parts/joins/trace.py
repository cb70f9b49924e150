"""From maps and heads to each head's centreline."""

import numpy as np
from scipy import sparse

from sperm_core.engines.parts.joins.branches import STEP_UM, find_branches
from sperm_core.engines.parts.joins.choose import choose_routes
from sperm_core.engines.parts.joins.costs import Weights, embed, twins
from sperm_core.engines.parts.joins.graph import Graph, build_graph
from sperm_core.engines.parts.joins.nodes import cut_pieces
from sperm_core.engines.parts.joins.search import search_routes
from sperm_core.engines.parts.maps import PartMaps
from sperm_core.untangle.heads import Head, Trace


def field_graph(maps: PartMaps, heads: list[Head], max_gap_um: float) -> Graph | None:
    """Build the graph of heads and tail pieces, or give None if there is nothing to join."""
    branches = find_branches(maps) if heads else []
    return build_graph(maps, cut_pieces(branches), heads, max_gap_um) if branches else None


def trace_tails(graph: Graph | None, heads: list[Head], weights: Weights) -> list[Trace]:
    if graph is None:
        return [Trace(np.empty(0, complex), 1.0) for _ in heads]
    join_vectors, shared_log_odds = embed(
        weights,
        graph.looks.features,
        graph.join_features,
        (graph.joins.source, graph.joins.target),
        twins(len(graph.pieces), len(heads)),
        _add_up,
    )
    chosen = choose_routes(graph, search_routes(graph, weights, join_vectors), shared_log_odds)
    return [Trace(centreline(graph, route), certainty) for route, certainty in chosen]


def centreline(graph: Graph, route: np.ndarray) -> np.ndarray:
    joins = graph.joins[route]
    stretches = [joins.start[:1]]
    for step, n_points in enumerate((joins.gap_um / STEP_UM).astype(int).tolist()):
        if n_points:
            stretches.append(graph.joins[route[step]].bridges(n_points))
        stretches.append(graph.pieces.curve(int(joins.target[step])))
    return np.concatenate(stretches)


def _add_up(rows: np.ndarray, group: np.ndarray, n_groups: int) -> np.ndarray:
    members = np.ones(len(group), rows.dtype), group, np.arange(len(group) + 1)
    return sparse.csc_array(members, (n_groups, len(group))) @ rows
