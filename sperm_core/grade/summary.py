"""A slide's summary, counted from the grades of its sperm."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from scipy.special import betaincinv, stdtrit

from sperm_core.base.flags import Flag, raised
from sperm_core.grade.defects import DEFECTS, OF_PART, UNSPECIFIED_DEFECT
from sperm_core.grade.results import WITHHOLDING, Grade, SlideFlag, SlideSummary, Ungraded
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measurements import Measurements


def summarise_slide(
    sperm: Sequence[Measurements],
    grades: Sequence[Grade],
    settings: GradeSettings,
    poor_field_share: float = 0,
    tiles: Sequence[str] = (),
) -> SlideSummary:
    """Sum up a slide. Percentages and indices count the fully assessed sperm only.

    A partly assessed sperm can prove abnormal but never normal. To keep those with a defect and
    drop those without would therefore bias the normal forms downwards, so both are left out.
    For a scan, `tiles` names the tile of each sperm.
    """
    each = list(zip(sperm, grades, strict=True))
    counted = [(cell, grade) for cell, grade in each if grade.fully_assessed]
    seen_um = [cell.tail_visible_length_um for cell, _ in counted if cell.tail_visible_length_um]
    normal = [cell for cell, grade in counted if not grade.defects]
    n_little = sum(Flag.LITTLE_TAIL_SEEN in cell.flags for cell in normal)
    n_graded = sum(grade.graded for grade in grades)
    reasons = Counter(grade.ungraded_reason for grade in grades if grade.ungraded_reason)
    n_free_heads = reasons[Ungraded.FREE_HEAD]
    # Poor fields may hide their sperm, so they count too. What is left need not be typical.
    is_mostly_poor = 2 * reasons[Ungraded.POOR_IMAGE] > len(grades) or poor_field_share > 0.5
    doubts = {
        SlideFlag.TOO_FEW_SPERM: len(counted) < settings.min_sperm,
        **{flag: flag in reasons for flag in WITHHOLDING},
        SlideFlag.POOR_IMAGE: Ungraded.POOR_IMAGE in reasons or is_mostly_poor,
        SlideFlag.MANY_FREE_HEADS: 100 * n_free_heads > settings.max_free_heads_per_100 * n_graded,
    }
    return SlideSummary(
        n_sperm=len(grades),
        n_graded=n_graded,
        n_assessed=len(counted),
        n_normal=len(normal),
        n_whole_tails=sum(grade.graded and cell.tail_length_um is not None for cell, grade in each),
        median_tail_seen_um=median(seen_um) if seen_um else None,
        n_normal_little_tail=n_little if seen_um else None,
        n_free_heads=n_free_heads,
        ungraded_counts=dict(sorted(reasons.items())),
        free_heads_per_100=100 * n_free_heads / n_graded if n_graded else None,
        flags=raised(doubts),
        **(_rates(grades, tiles) if counted and not is_mostly_poor else {}),
    )


def _n_effective(grades: Sequence[Grade], tiles: Sequence[str]) -> float | None:
    """Say how many independent sperm the tiles are worth, after Korn and Graubard (1998)."""
    counted = [pair for pair in zip(tiles, grades, strict=bool(tiles)) if pair[1].fully_assessed]
    sizes = Counter(tile for tile, _ in counted)
    normal = Counter(tile for tile, grade in counted if not grade.defects)
    if len(sizes) < 2:
        return None
    total, share = len(counted), normal.total() / len(counted)
    scatter = sum((normal[tile] - share * size) ** 2 for tile, size in sizes.items())
    # Few tiles say little of how much tiles differ, so Student's t stands in for 1.96.
    scatter *= len(sizes) / (len(sizes) - 1) * (stdtrit(len(sizes) - 1, 0.975) / 1.96) ** 2
    worth = share * (1 - share) * total**2 / scatter if scatter else total
    return float(min(max(worth, len(sizes)), total))


def exact_interval_percent(
    hits: float, total: float, n_effective: float | None = None
) -> tuple[float, float]:
    """Give the 95% interval of a binomial proportion, after Clopper and Pearson (1934)."""
    if n_effective:
        hits, total = hits / total * n_effective, n_effective
    low = betaincinv(hits, total - hits + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, total - hits, 0.975) if hits < total else 1
    return 100 * float(low), 100 * float(high)


def _rates(grades: Sequence[Grade], tiles: Sequence[str]) -> dict[str, Any]:
    assessed = [grade for grade in grades if grade.fully_assessed]
    total, n_normal = len(assessed), sum(not grade.defects for grade in assessed)
    named = Counter(defect for grade in assessed for defect in grade.defects)
    # A sperm that a person only called abnormal says nothing of how many defects one has.
    n_unspecified = named[UNSPECIFIED_DEFECT]
    n_described = total - n_normal - n_unspecified
    by_part = {
        part: sum(any(defect in names for defect in grade.defects) for grade in assessed)
        for part, names in OF_PART.items()
    }
    of_part = {part: sum(named[name] for name in names) for part, names in OF_PART.items()}
    n_parts, n_anomalies = sum(by_part.values()), sum(of_part.values()) - of_part["cytoplasm"]
    n_effective = _n_effective(grades, tiles)
    low, high = exact_interval_percent(n_normal, total, n_effective)
    return {
        "percent_normal": 100 * n_normal / total,
        "percent_normal_low": low,
        "percent_normal_high": high,
        "n_effective": n_effective,
        **{f"percent_{part}_defects": 100 * count / total for part, count in by_part.items()},
        "defect_counts": {name: named[name] for names in DEFECTS.values() for name in names}
        | named,
        "tzi": n_parts / n_described if n_described else None,
        "sdi": (n_parts - by_part["head"] + of_part["head"] + n_unspecified) / total,
        "mai": n_anomalies / n_described if n_described else None,
    }
