"""Tangents from a mixture of probabilistic principal component analysers (Tipping and Bishop 1999).

In the plane, an analyser with one latent dimension is a Gaussian that has one variance along its
axis and a smaller one, the noise, across it. Its M-step is then in closed form.
"""

import numpy as np
from scipy.spatial import KDTree

from sperm_core.geometry.curves import xy

_ANALYSER_SPACING_UM = 1.2
_MIN_VARIANCE_UM2 = 0.05**2
_EM_STEPS = 20
_NEAR_ANALYSERS = 6
"""The others have no say in a point, which keeps the cost linear."""


def fit_tangents(points: np.ndarray) -> np.ndarray:
    """Fit each point's unit tangent: the axis of the analyser most likely to have made it."""
    means = _spread_out(points)
    n_near = min(_NEAR_ANALYSERS, len(means))
    near = KDTree(xy(means)).query(xy(points), k=list(range(1, n_near + 1)))[1]
    responsibility = np.zeros(near.shape)
    responsibility[:, 0] = 1

    def total(values: np.ndarray | float) -> np.ndarray:
        weighted = (responsibility * values).ravel()
        real, imag = (np.bincount(near.ravel(), w, len(means)) for w in xy(weighted).T)
        return real + 1j * imag

    for _ in range(_EM_STEPS):
        weight = total(1.0).real + 1e-9
        offset = points[:, None] - (total(points[:, None]) / weight)[near]
        spread, stretch = total(abs(offset) ** 2).real / weight, total(offset**2) / weight
        axis = np.exp(0.5j * np.angle(stretch))
        along = np.maximum((spread + abs(stretch)) / 2, _MIN_VARIANCE_UM2)
        noise = np.maximum((spread - abs(stretch)) / 2, _MIN_VARIANCE_UM2)

        local = offset / axis[near]
        surprise = (local.real**2 / along[near] + local.imag**2 / noise[near]) / 2
        log_joint = np.log(weight / np.sqrt(along * noise))[near] - surprise
        responsibility = np.exp(log_joint - log_joint.max(axis=1, keepdims=True))
        responsibility /= responsibility.sum(axis=1, keepdims=True)
    return axis[near[np.arange(len(points)), responsibility.argmax(axis=1)]]


def _spread_out(points: np.ndarray) -> np.ndarray:
    """Choose a subset with no two points closer than the spacing, and no point further from all."""
    tree = KDTree(xy(points))
    covered, chosen = np.zeros(len(points), bool), []
    for index in range(len(points)):
        if not covered[index]:
            chosen.append(index)
            covered[tree.query_ball_point(tree.data[index], _ANALYSER_SPACING_UM)] = True
    return points[chosen]


def local_tangents(points: np.ndarray) -> np.ndarray:
    """Give the principal axis of each point's neighbours. At a crossing it is neither tail's."""
    near = KDTree(xy(points)).query_ball_point(xy(points), _ANALYSER_SPACING_UM / 2)
    stretch = [np.sum((points[group] - points[group].mean()) ** 2) for group in near]
    return np.exp(0.5j * np.angle(stretch))
