"""The learned costs: a small message-passing network over the graph, and a judge of each step.

The same lines run on NumPy arrays here and on PyTorch tensors in training.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Array = Any
Weights = Mapping[str, Array]
ROUNDS = 3


def embed(
    weights: Weights,
    node_features: Array,
    join_features: Array,
    ends: tuple[Array, Array],
    reverse: Array,
    add_up: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """Give a vector for each join, and the log odds that each node holds more than one tail.

    A join is judged against its rivals: the others out of its source, those into its target, and
    those that would run through either the other way. `ends` is each join's source and target,
    and `reverse` each node's twin. `add_up` sums rows of joins by source, then by target.
    """
    source, target = ends
    nodes = _relu(_dense(weights, "node", node_features))
    joins = _relu(_dense(weights, "join", join_features))
    for turn in range(ROUNDS):
        joins = _relu(
            _dense(weights, f"keep{turn}", joins)
            + _dense(weights, f"source{turn}", nodes)[source]
            + _dense(weights, f"target{turn}", nodes)[target]
        )
        outgoing, incoming = add_up(joins).reshape(2, len(nodes), -1) / 4
        heard = _relu(
            _dense(weights, f"out{turn}", outgoing) + _dense(weights, f"in{turn}", incoming)
        )
        nodes = nodes + heard + _dense(weights, f"twin{turn}", heard)[reverse]
    last = (
        _dense(weights, "keep", joins)
        + _dense(weights, "source", nodes)[source]
        + _dense(weights, "target", nodes)[target]
    )
    shared = _dense(weights, "shared", _relu(nodes))[:, 0]
    return last, (shared + shared[reverse]) / 2


def step_logits(weights: Weights, joins: Array, walker_features: Array) -> Array:
    """Score each option. A softmax over one walker's options gives their probabilities."""
    hidden = _relu(joins + _dense(weights, "walker", walker_features))
    return _dense(weights, "logit", _relu(_dense(weights, "judge", hidden)))[:, 0]


def twins(n_pieces: int, n_heads: int) -> np.ndarray:
    return np.concatenate([np.arange(n_pieces) ^ 1, n_pieces + np.arange(n_heads)])


def _dense(weights: Weights, name: str, inputs: Array) -> Array:
    outputs = inputs @ weights[f"{name}.weight"]
    outputs += weights[f"{name}.bias"]
    return outputs


def _relu(values: Array) -> Array:
    if isinstance(values, np.ndarray):
        # NumPy compares with an array twice as fast as with a number.
        return np.maximum(values, np.zeros(values.shape, values.dtype))
    return values.relu()
