"""A slide's summary, counted from the grades of its sperm."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from scipy.special import betaincinv

from sperm_core.base.flags import raised
from sperm_core.grade.defects import DEFECTS, OF_PART, UNSPECIFIED_DEFECT
from sperm_core.grade.results import Grade, SlideFlag, SlideSummary, Ungraded
from sperm_core.grade.settings import GradeSettings


def summarise(
    grades: Sequence[Grade],
    n_whole_tails: int,
    settings: GradeSettings,
    poor_field_share: float = 0,
) -> SlideSummary:
    """Sum up a slide. Percentages and indices count the fully assessed sperm only.

    A partly assessed sperm can prove abnormal but never normal. To keep those with a defect and
    drop those without would therefore bias the normal forms downwards, so both are left out.
    """
    assessed = [grade for grade in grades if grade.fully_assessed]
    n_graded = sum(grade.graded for grade in grades)
    n_normal = sum(not grade.defects for grade in assessed)
    reasons = Counter(grade.ungraded_reason for grade in grades if grade.ungraded_reason)
    n_free_heads = reasons[Ungraded.FREE_HEAD]
    # Poor fields may hide their sperm, so they count too. What is left need not be typical.
    is_mostly_poor = 2 * reasons[Ungraded.POOR_IMAGE] > len(grades) or poor_field_share > 0.5
    doubts = {
        SlideFlag.TOO_FEW_SPERM: len(assessed) < settings.min_sperm,
        SlideFlag.IMPLAUSIBLE_SCALE: Ungraded.IMPLAUSIBLE_SCALE in reasons,
        SlideFlag.POOR_IMAGE: Ungraded.POOR_IMAGE in reasons or is_mostly_poor,
        SlideFlag.MANY_FREE_HEADS: 100 * n_free_heads > settings.max_free_heads_per_100 * n_graded,
    }
    return SlideSummary(
        n_sperm=len(grades),
        n_graded=n_graded,
        n_assessed=len(assessed),
        n_normal=n_normal,
        n_whole_tails=n_whole_tails,
        n_free_heads=n_free_heads,
        ungraded_counts=dict(sorted(reasons.items())),
        free_heads_per_100=100 * n_free_heads / n_graded if n_graded else None,
        flags=raised(doubts),
        **(_rates(assessed, n_normal) if assessed and not is_mostly_poor else {}),
    )


def exact_interval_percent(hits: int, total: int) -> tuple[float, float]:
    """Give the 95% interval of a binomial proportion, after Clopper and Pearson (1934)."""
    low = betaincinv(hits, total - hits + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, total - hits, 0.975) if hits < total else 1
    return 100 * float(low), 100 * float(high)


def _rates(assessed: list[Grade], n_normal: int) -> dict[str, Any]:
    total, n_abnormal = len(assessed), len(assessed) - n_normal
    named = Counter(defect for grade in assessed for defect in grade.defects)
    # A sperm that a person only called abnormal says nothing of how many defects one has.
    n_unspecified = named[UNSPECIFIED_DEFECT]
    n_described = n_abnormal - n_unspecified
    by_part = {
        part: sum(any(defect in names for defect in grade.defects) for grade in assessed)
        for part, names in OF_PART.items()
    }
    n_head_defects = sum(named[name] for name in OF_PART["head"])
    low, high = exact_interval_percent(n_normal, total)
    return {
        "percent_normal": 100 * n_normal / total,
        "percent_normal_low": low,
        "percent_normal_high": high,
        **{f"percent_{part}_defects": 100 * count / total for part, count in by_part.items()},
        "defect_counts": {name: named[name] for names in DEFECTS.values() for name in names}
        | named,
        "tzi": sum(by_part.values()) / n_described if n_described else None,
        "sdi": (n_head_defects + n_unspecified + by_part["midpiece"] + by_part["tail"]) / total,
        "mai": (named.total() - n_unspecified) / n_described if n_described else None,
    }
