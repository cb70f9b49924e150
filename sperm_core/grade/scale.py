"""Whether the sperm that were found fit the stated pixel size.

A size that is somewhat wrong stretches heads, midpieces and tails alike, which no disease does.
At one that is very wrong, the engine breaks heads into fragments whose median looks right. What
gives those away is their spread, and that few have a midpiece and a tail to match.
"""

from collections.abc import Sequence

import numpy as np

from sperm_core.base.flags import Flag
from sperm_core.grade.eligibility import reason_not_to_grade
from sperm_core.grade.results import Ungraded
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measurements import Measurements

# Wide enough for abnormal sperm: each holds for over 97% of the labelled training sperm.
_MIDPIECE_LENGTH_UM = (2.0, 8.0)
_TAIL_WIDTH_UM = (0.2, 0.8)
_TAIL_VISIBLE_LENGTH_UM = (0.0, 70.0)
_MIN_LONE_TAIL_UM = 5.0
_ENOUGH_WITNESSES = 3
_MIN_WITNESS_SHARE = 0.4

# A slide's typical sizes. The labelled training sperm have 3.7, 4.3 and 40 µm.
_USUAL_HEAD_UM, _USUAL_MIDPIECE_UM, _USUAL_TAIL_UM = (3.05, 4.25), (4.15, 4.6), (35.0, 44.0)
_MEDIAN_HEAD_UM = 3.7
_HUMAN_TAIL_UM = (35.0, 52.0)
_ENOUGH_FOR_A_MEDIAN = 5
_MOST_HEAD_FACTOR = 1.7


def scale_is_implausible(sperm: Sequence[Measurements], settings: GradeSettings) -> bool:
    heads = [cell for cell in sperm if cell.head_area_um2 is not None]
    if settings.scale_min_sperm_share and _all_parts_are_off(heads):
        return True
    return _are_fragments(heads, settings)


def _all_parts_are_off(sperm: Sequence[Measurements]) -> bool:
    """Tell whether heads, midpieces and any whole tails are all too long, or all too short."""
    midpieces = [cell.midpiece_length_um for cell in sperm if cell.midpiece_length_um]
    if len(midpieces) < _ENOUGH_FOR_A_MEDIAN:
        return False
    witnesses = [
        (np.median([_head_size_um(cell) for cell in sperm]), _USUAL_HEAD_UM),
        (np.median(midpieces), _USUAL_MIDPIECE_UM),
    ]
    if tails := [cell.tail_length_um for cell in sperm if cell.tail_length_um]:
        witnesses.append((_long_tail_um(tails), _USUAL_TAIL_UM))
    too_long = all(size > high for size, (_, high) in witnesses)
    return too_long or all(size < low for size, (low, _) in witnesses)


def _long_tail_um(lengths: list[float]) -> float:
    """Take the upper quartile, since tails are often broken or lost from sight but never longer."""
    return float(np.percentile(lengths, 75))


def _head_factor(sperm: Sequence[Measurements]) -> float:
    """Say how unusually large the heads are, if the tails vouch for the pixel size. Else give 1."""
    trusted = [cell for cell in sperm if Flag.UNCERTAIN_TAIL not in cell.flags]
    tails = [cell.tail_length_um for cell in trusted if cell.tail_length_um]
    low, high = _HUMAN_TAIL_UM
    if len(tails) < _ENOUGH_WITNESSES or not low <= _long_tail_um(tails) <= high:
        return 1
    factor = np.median([_head_size_um(cell) for cell in sperm]) / _MEDIAN_HEAD_UM
    return float(np.clip(factor, 1 / _MOST_HEAD_FACTOR, _MOST_HEAD_FACTOR))


def _are_fragments(heads: Sequence[Measurements], settings: GradeSettings) -> bool:
    """Most heads must be of human size, and most sperm with a flagellum so in every part."""
    factor = _head_factor(heads)

    def head_fits(cell: Measurements) -> bool:
        low, high = settings.scale_min_head_size_um, settings.scale_max_head_size_um
        return any(low <= _head_size_um(cell) / by <= high for by in (1, factor))

    if sum(map(head_fits, heads)) < settings.scale_min_head_share * len(heads):
        return True
    with_flagellum = [cell for cell in heads if reason_not_to_grade(cell) is None]
    n_free_heads = sum(reason_not_to_grade(cell) is Ungraded.FREE_HEAD for cell in heads)
    if not with_flagellum or not settings.scale_min_sperm_share:
        return False
    fitting = [cell for cell in with_flagellum if head_fits(cell) and _flagellum_fits(cell)]
    if len(fitting) < settings.scale_min_sperm_share * len(with_flagellum):
        return True
    # Among a few fragments, one or two fit by chance, but the engine seldom trusts their tails.
    n_witnesses = sum(Flag.UNCERTAIN_TAIL not in cell.flags for cell in fitting)
    return n_witnesses < min(
        _ENOUGH_WITNESSES, _MIN_WITNESS_SHARE * (len(with_flagellum) + n_free_heads)
    )


def _head_size_um(sperm: Measurements) -> float:
    return ((sperm.head_length_um or 0) * (sperm.head_width_um or 0)) ** 0.5


def _flagellum_fits(sperm: Measurements) -> bool:
    is_scrap = (sperm.tail_visible_length_um or 0) < _MIN_LONE_TAIL_UM
    if sperm.midpiece_width_um is None and (is_scrap or Flag.UNCERTAIN_TAIL in sperm.flags):
        return False
    return all(
        low <= value <= high
        for value, (low, high) in (
            (sperm.midpiece_length_um, _MIDPIECE_LENGTH_UM),
            (sperm.tail_width_um, _TAIL_WIDTH_UM),
            (sperm.tail_visible_length_um, _TAIL_VISIBLE_LENGTH_UM),
        )
        if value is not None
    )
