"""How good a mask is likely to be: two logistic regressions on what the maps show of it."""

import math

import numpy as np

from sperm_core.base.sperm import Part, Sperm
from sperm_core.engines.parts.joins.costs import Weights
from sperm_core.engines.parts.maps import CENTRELINE, HEAD_CORE, LEVELS, PartMaps, channels_at
from sperm_core.geometry.tubes import Tube
from sperm_core.untangle.heads import Head

_USUAL_HEAD_UM2 = 10.0


def mask_features(
    maps: PartMaps, head: Head, tube: Tube | None, certainty: float, sperm: Sperm
) -> np.ndarray:
    """Describe a mask by bounded features, so that an odd sperm gets no extreme confidence."""
    seen = maps.channels[1 : HEAD_CORE + 1, *head.box].reshape(HEAD_CORE, -1)
    seen = seen.compress(head.mask.ravel(), axis=1) / np.float32(LEVELS)
    vacuole, core, n_px = seen[0], seen[-1], seen.shape[1]
    likeliest = seen[:3].max(axis=0)
    vacuole_um2, acrosome_um2, midpiece_um2, tail_um2 = (
        np.count_nonzero(sperm.parts == int(part)) * maps.field_um_per_px**2
        for part in (Part.VACUOLE, Part.ACROSOME, Part.MIDPIECE, Part.TAIL)
    )
    size = math.log(n_px * maps.um_per_px**2 / _USUAL_HEAD_UM2)
    rows, columns = head.box
    height, width = maps.channels.shape[1:]
    has_vacuole, surest, is_vacuole = vacuole_um2 > 0, float(vacuole.max()), vacuole == likeliest
    shared = vacuole[is_vacuole].sum()
    expected_vacuole_iou = shared / (vacuole.sum() + np.count_nonzero(is_vacuole) - shared + 1)
    ridge = channels_at(maps, tube.points[1::3], CENTRELINE) if tube else np.zeros((1, 1))
    return np.array(
        [
            seen[:3].sum() / n_px,
            likeliest.sum() / n_px,
            core.sum() / n_px,
            core.max(),
            min(max(size, -1.5), 0),
            0 in (rows.start, columns.start, height - rows.stop, width - columns.stop),
            math.tanh(acrosome_um2 / 3),
            has_vacuole,
            has_vacuole * surest,
            (not has_vacuole) * surest,
            math.tanh(vacuole_um2 * 2),
            math.tanh(midpiece_um2 / 1.5),
            math.tanh(tail_um2 / 8),
            tube is not None,
            tube.support if tube else 0,
            certainty,
            expected_vacuole_iou,
            ridge.sum() / ridge.shape[1],
        ],
        np.float32,
    )


def confidence(weights: Weights, features: np.ndarray) -> float:
    """Multiply the probability that this is a sperm by the mean IoU of its parts if it is."""
    logits = features @ weights["confidence.weight"] + weights["confidence.bias"]
    return math.prod(1 / (1 + math.exp(-logit)) for logit in logits.tolist())
