"""What rules and the score look at, and how each is said to a person."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from sperm_core.base.flags import Flag
from sperm_core.measure.measurements import Measurements


@dataclass(frozen=True)
class Quantity:
    of: Callable[[Measurements], float | None]
    """Gives None where it was not measured."""
    sentence: str
    """Has `{}` for the number and its unit."""
    unit: str = ""
    decimals: int = 2

    def compared(self, value: float, limit: float) -> tuple[str, str]:
        """Say the value in a sentence, and the limit, with enough digits to tell them apart."""
        factor = 100 if self.unit == "%" else 1
        for decimals in range(self.decimals, self.decimals + 6):
            said, bound = (
                f"{factor * number:.{decimals}f}{self.unit}" for number in (value, limit)
            )
            if said != bound:
                break
        return self.sentence.format(said), bound


def _ratio(above: str, below: str) -> Callable[[Measurements], float | None]:
    def ratio(sperm: Measurements) -> float | None:
        numerator, denominator = getattr(sperm, above), getattr(sperm, below)
        return numerator / denominator if numerator is not None and denominator else None

    return ratio


def _width_at(index: int) -> Callable[[Measurements], float | None]:
    return lambda sperm: sperm.head_width_profile[index] if sperm.head_width_profile else None


def _midpiece_per_head(sperm: Measurements) -> float | None:
    """Compare with the head's mean diameter, since a tapered head's length says nothing of it."""
    if sperm.midpiece_length_um is None or not sperm.head_area_um2:
        return None
    return sperm.midpiece_length_um / (1.128 * sperm.head_area_um2**0.5)


def _midpiece_is_missing(sperm: Measurements) -> float | None:
    is_missing = not {Flag.NO_MIDPIECE, Flag.DEGENERATE_MIDPIECE}.isdisjoint(sperm.flags)
    return None if is_missing and Flag.HEAD_NEAR_BORDER in sperm.flags else float(is_missing)


_COLUMNS = {
    "head_count": ("It has {} heads", "", 0),
    "head_area_um2": ("The head's area is {}", " µm²", 1),
    "head_ellipticity": ("The head is {} times as long as it is wide", "", 2),
    "head_taper": ("The head is {} narrower at the back than at the front", "%", 0),
    "head_asymmetry": ("The head's two sides differ by {} of its area", "%", 1),
    "acrosome_fraction": ("The acrosome covers {} of the head", "%", 0),
    "vacuole_count": ("The number of vacuoles is {}", "", 0),
    "nucleus_vacuole_count": ("The number of vacuoles behind the acrosome is {}", "", 0),
    "head_midpiece_angle_deg": ("The midpiece leaves the head at an angle of {}", "°", 0),
    "midpiece_offset_um": ("The midpiece joins the head {} off its axis", " µm", 2),
    "midpiece_length_um": ("The midpiece is {} long", " µm", 1),
    "midpiece_width_um": ("The midpiece is {} wide", " µm", 2),
    "midpiece_max_angle_deg": ("The midpiece turns by {}", "°", 0),
    "tail_length_um": ("The tail is {} long", " µm", 1),
    "tail_branch_length_um": ("The tail has {} of side branches", " µm", 1),
    "tail_max_angle_deg": ("The tail has a kink of {}", "°", 0),
    "tail_winding_deg": ("The tail winds through {}", "°", 0),
    "tail_break_um": ("The tail has a break of {}", " µm", 2),
    "tail_loop_um": ("The tail closes a loop that is {} round", " µm", 1),
    "tail_fold_gap_um": ("The tail folds back, and runs {} from itself", " µm", 1),
    "tail_width_variation": ("The tail's width varies by {}", "%", 0),
}
QUANTITIES = {name: Quantity(attrgetter(name), *words) for name, words in _COLUMNS.items()} | {
    "vacuole_fraction": Quantity(
        _ratio("vacuole_area_um2", "head_area_um2"), "Vacuoles cover {} of the head", "%", 0
    ),
    "largest_vacuole_fraction": Quantity(
        _ratio("vacuole_largest_area_um2", "head_area_um2"),
        "One vacuole covers {} of the head",
        "%",
        0,
    ),
    "cytoplasm_fraction": Quantity(
        _ratio("cytoplasm_area_um2", "head_area_um2"),
        "The cytoplasm has {} of the head's area",
        "%",
        0,
    ),
    "head_rear_width": Quantity(
        _width_at(3), "Just behind its middle, the head has {} of its full width", "%", 0
    ),
    "head_base_width": Quantity(
        _width_at(5), "Next to the neck, the head still has {} of its full width", "%", 0
    ),
    "head_outline_misfit": Quantity(
        lambda sperm: sperm.head_regularity and sperm.head_regularity - 1,
        "The head falls {} short of filling an oval",
        "%",
        1,
    ),
    "midpiece_missing": Quantity(_midpiece_is_missing, "{} of the midpiece is missing", "%", 0),
    "midpiece_relative_width": Quantity(
        _ratio("midpiece_width_um", "head_width_um"),
        "The midpiece is {} as wide as the head",
        "%",
        0,
    ),
    "midpiece_relative_length": Quantity(
        _midpiece_per_head, "The midpiece is {} times as long as the head's mean diameter"
    ),
    "midpiece_relative_offset": Quantity(
        _ratio("midpiece_offset_um", "head_width_um"),
        "The midpiece joins the head off its axis by {} of the head's width",
        "%",
        0,
    ),
}
