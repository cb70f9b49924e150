"""How good a mask is likely to be: two logistic regressions on what the maps show of it."""

import numpy as np
from scipy.special import expit

from sperm_core.base.sperm import LEARNED_PARTS, Part, Sperm
from sperm_core.engines.parts.joins.costs import Weights
from sperm_core.engines.parts.maps import CENTRELINE, HEAD_CORE, LEVELS, PartMaps, channels_at
from sperm_core.geometry.tubes import Tube
from sperm_core.untangle.heads import Head

_USUAL_HEAD_UM2 = 10.0


def mask_features(
    maps: PartMaps, head: Head, tube: Tube | None, certainty: float, sperm: Sperm
) -> np.ndarray:
    """Describe a mask by bounded features, so that an odd sperm gets no extreme confidence."""
    seen = np.array([part[head.box][head.mask] for part in maps.channels[: HEAD_CORE + 1]]) / LEVELS
    in_head = seen[1 : Part.MIDPIECE]
    px_um2 = maps.field_um_per_px**2
    area_um2 = {part: np.count_nonzero(sperm.parts == int(part)) * px_um2 for part in LEARNED_PARTS}
    size = np.log(seen.shape[1] * maps.um_per_px**2 / _USUAL_HEAD_UM2)
    rows, columns = head.box
    height, width = maps.channels.shape[1:]
    has_vacuole = area_um2[Part.VACUOLE] > 0
    vacuole = seen[Part.VACUOLE].max()
    is_vacuole = in_head.argmax(axis=0) == 0
    shared = seen[Part.VACUOLE, is_vacuole].sum()
    expected_vacuole_iou = shared / (seen[Part.VACUOLE].sum() + is_vacuole.sum() - shared + 1)
    return np.array(
        [
            in_head.sum(axis=0).mean(),
            in_head.max(axis=0).mean(),
            seen[HEAD_CORE].mean(),
            seen[HEAD_CORE].max(),
            np.clip(size, -1.5, 0),
            0 in (rows.start, columns.start, height - rows.stop, width - columns.stop),
            np.tanh(area_um2[Part.ACROSOME] / 3),
            has_vacuole,
            has_vacuole * vacuole,
            (not has_vacuole) * vacuole,
            np.tanh(area_um2[Part.VACUOLE] * 2),
            np.tanh(area_um2[Part.MIDPIECE] / 1.5),
            np.tanh(area_um2[Part.TAIL] / 8),
            tube is not None,
            tube.support if tube else 0,
            certainty,
            expected_vacuole_iou,
            channels_at(maps, tube.points, CENTRELINE).sum(axis=0).mean() if tube else 0,
        ],
        np.float32,
    )


def confidence(weights: Weights, features: np.ndarray) -> float:
    """Multiply the probability that this is a sperm by the mean IoU of its parts if it is."""
    return float(expit(features @ weights["confidence.weight"] + weights["confidence.bias"]).prod())
