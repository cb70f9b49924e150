"""Telling a short tail from one that only goes out of sight, whoever drew the mask."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import cv2
import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.base.sperm import FLAGELLUM, HEAD, Sperm
from sperm_core.geometry.pose import points_of
from sperm_core.geometry.sampling import grey_at
from sperm_core.measure.measurements import Measurements

_DOUBTED_UM = 23.0
"""Longer tails mostly do end where their mask does."""
_NEAR_EDGE_UM = 2.5
"""Tails fade towards the edge of a field, and people stop drawing before it."""
_NEAR_HEAD_UM = 0.9
_AROUND_UM = np.arange(1.3, 4, 0.1)[:, None] * np.exp(1j * np.linspace(-1.9, 1.9, 65))
_MOST_STAIN_AHEAD = 0.45
"""As a share of the flagellum's own."""


def with_tip_checked(
    measured: Measurements,
    sperm: Sperm,
    field: Iterable[Sperm],
    to_edge_px: Callable[[np.ndarray], np.ndarray],
    um_per_px: float,
) -> Measurements:
    """Withhold the length of a short tail that ends at another's head, or near the edge."""
    tip = _doubted_tip(measured, sperm)
    if tip is None or Flag.TAIL_TIP_UNSEEN in measured.flags:
        return measured
    may_leave = to_edge_px(np.array([tip]))[0] * um_per_px < _NEAR_EDGE_UM
    reach = round(_NEAR_HEAD_UM / um_per_px)
    near = Sperm(round(tip.imag) - reach, round(tip.real) - reach, np.ones((2 * reach + 1,) * 2))
    others = (other for other in field if other is not sperm and near.meets_box_of(other))
    if may_leave or any(near.on(other, *HEAD).any() for other in others):
        return _with_tip_unseen(measured)
    return measured


def with_glass_checked(
    measured: Measurements, sperm: Sperm, image: np.ndarray, um_per_px: float
) -> Measurements:
    """Withhold it too if stain goes on beyond the tip, as among other tails or in debris."""
    tip = _doubted_tip(measured, sperm)
    if tip is None or Flag.TAIL_TIP_UNSEEN in measured.flags:
        return measured
    own = points_of(sperm, *FLAGELLUM)
    last = own[abs(own - tip) <= abs(own - tip).min() + 2 / um_per_px]
    fan = tip + np.exp(1j * np.angle(tip - last.mean())) * _AROUND_UM / um_per_px
    light = cv2.GaussianBlur(grey_at(image, fan), (0, 0), 1.2)
    glass = np.percentile(light, 75)
    # Stain that goes on crosses each of the nearest arcs. A speck does not.
    ahead = glass - light[:11].min(axis=1).max()
    on_it = glass - np.median(grey_at(image, own[:: len(own) // 200 + 1]))
    return _with_tip_unseen(measured) if ahead > _MOST_STAIN_AHEAD * on_it else measured


def _with_tip_unseen(measured: Measurements) -> Measurements:
    flags = (*measured.flags, Flag.TAIL_TIP_UNSEEN.value)
    return replace(measured, tail_length_um=None, flags=flags)


def _doubted_tip(measured: Measurements, sperm: Sperm) -> complex | None:
    """Give where a short tail or a stump ends, as x + iy."""
    if measured.centreline_x_px and measured.centreline_y_px:
        is_short = (measured.tail_length_um or np.inf) < _DOUBTED_UM
        tip = complex(measured.centreline_x_px[-1], measured.centreline_y_px[-1])
        return tip if is_short else None
    stump = points_of(sperm, *FLAGELLUM)
    if not len(stump) or measured.head_x_px is None or measured.head_y_px is None:
        return None
    return complex(stump[abs(stump - complex(measured.head_x_px, measured.head_y_px)).argmax()])
