"""Whether the sperm that were found fit the stated pixel size.

A median would do for labels, whose sizes all move together. But the engine resamples by the stated
size, and at a wrong one it breaks heads into fragments whose median looks right. What gives them
away is their spread, and that few have a midpiece and a tail to match.
"""

from collections.abc import Sequence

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


def scale_is_implausible(sperm: Sequence[Measurements], settings: GradeSettings) -> bool:
    """Most heads must be of human size, and most sperm with a flagellum so in every part."""
    heads = [cell for cell in sperm if cell.head_area_um2 is not None]
    if sum(_head_fits(cell, settings) for cell in heads) < settings.scale_min_head_share * len(
        heads
    ):
        return True
    with_flagellum = [cell for cell in heads if reason_not_to_grade(cell) is None]
    n_free_heads = sum(reason_not_to_grade(cell) is Ungraded.FREE_HEAD for cell in heads)
    if not with_flagellum or not settings.scale_min_sperm_share:
        return False
    fitting = [
        cell for cell in with_flagellum if _head_fits(cell, settings) and _flagellum_fits(cell)
    ]
    if len(fitting) < settings.scale_min_sperm_share * len(with_flagellum):
        return True
    # Among a few fragments, one or two fit by chance, but the engine seldom trusts their tails.
    n_witnesses = sum(Flag.UNCERTAIN_TAIL not in cell.flags for cell in fitting)
    return n_witnesses < min(
        _ENOUGH_WITNESSES, _MIN_WITNESS_SHARE * (len(with_flagellum) + n_free_heads)
    )


def _head_fits(sperm: Measurements, settings: GradeSettings) -> bool:
    size_um = ((sperm.head_length_um or 0) * (sperm.head_width_um or 0)) ** 0.5
    return settings.scale_min_head_size_um <= size_um <= settings.scale_max_head_size_um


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
