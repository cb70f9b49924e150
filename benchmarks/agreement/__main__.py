"""Measurements and grades on `val`, against those from the published labels.

python -m benchmarks.agreement [table-two] [speed] [measurements] [grades]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import cohen_kappa_score
from torchvision.models import resnet50

import sperm_core
from benchmarks.agreement.table_two import TABLE_FIELD, TABLE_TWO
from benchmarks.labelled_data import FIELD, UM_PER_PX, data_folder, published_labels
from benchmarks.markdown_table import print_table
from sperm_core.base.sperm import Sperm
from sperm_core.formats.labelme import decode_labelme
from sperm_core.grade.defects import DEFECTS
from sperm_core.grade.grade import grade_slide
from sperm_core.grade.results import Grade, SlideSummary
from sperm_core.grade.settings import GradeSettings
from sperm_core.measure.measure import measure_masks
from sperm_core.measure.measurements import Measurements
from sperm_core.measure.settings import MeasureSettings

REFERENCE = "Published labels"
OTHERS = ("Engine", "Person 2", "Person 3")
COLUMNS = {
    "head_length_um": 2,
    "head_width_um": 2,
    "head_ellipticity": 2,
    "head_area_um2": 2,
    "acrosome_area_um2": 2,
    "nucleus_area_um2": 2,
    "vacuole_count": 2,
    "vacuole_area_um2": 2,
    "head_midpiece_angle_deg": 1,
    "midpiece_width_um": 2,
    "midpiece_max_angle_deg": 1,
    "tail_length_um": 1,
    "tail_visible_length_um": 1,
    "tail_width_um": 2,
    "tail_max_angle_deg": 1,
    "tail_mean_curvature_per_um": 3,
}
"""With the decimals to print."""
RATES = {
    "percent_normal": 1,
    "percent_head_defects": 1,
    "percent_midpiece_defects": 1,
    "percent_tail_defects": 1,
    "tzi": 2,
    "sdi": 2,
    "mai": 2,
}
_MATCH_UM = 1.5
_N_GROUPS = 8
_TIMINGS = 3


@dataclass(frozen=True)
class Reading:
    """One source's view of all fields, graded as one slide."""

    fields: list[list[Measurements]]
    sperm: list[Measurements]
    grades: list[Grade]
    summary: SlideSummary


@cache
def _labels() -> dict[str, list[Sperm]]:
    return published_labels("val")


def _measure(sperm: list[Sperm]) -> list[Measurements]:
    return measure_masks(sperm, FIELD, UM_PER_PX, MeasureSettings())


def _read_field(source: str, field: str) -> list[Measurements]:
    if source == REFERENCE:
        return _measure(_labels()[field])
    if source == "Engine":
        (image,) = data_folder("parsing", "val", "images").glob(f"{field}.*")
        return sperm_core.analyse(image, um_per_px=UM_PER_PX).measurements
    file = data_folder("parsing", "val", f"labelme-{source[-1]}") / f"{field}.json"
    return _measure(decode_labelme(file.read_bytes(), file.name, FIELD).sperm)


@cache
def _reading(source: str) -> Reading:
    fields = [_read_field(source, field) for field in _labels()]
    sperm = [one for field in fields for one in field]
    return Reading(fields, sperm, *grade_slide(sperm, GradeSettings()))


@cache
def _pairs(source: str) -> list[tuple[int, int]]:
    """Indices of the reference's and the source's sperm whose heads are in the same place."""

    def places(reading: Reading) -> np.ndarray:
        # Fields are laid far apart in a row, and headless sperm far from everything.
        return np.array(
            [
                complex(one.head_x_px or np.inf, one.head_y_px or 0) + 2 * FIELD[1] * number
                for number, field in enumerate(reading.fields)
                for one in field
            ]
        )

    with np.errstate(invalid="ignore"):
        distances = abs(places(_reading(REFERENCE))[:, None] - places(_reading(source)))
    distances = np.fmin(distances * UM_PER_PX, _MATCH_UM)
    rows, columns = linear_sum_assignment(distances)
    return [(i, j) for i, j in zip(rows, columns, strict=True) if distances[i, j] < _MATCH_UM]


def _bias_and_limits(pairs: list[tuple[float | None, float | None]], decimals: int) -> str:
    """Bland and Altman: the mean difference, and 1.96 standard deviations either side of it."""
    differences = np.array([b - a for a, b in pairs if a is not None and b is not None])
    bias, reach = differences.mean(), 1.96 * differences.std(ddof=1)
    low, high = bias - reach, bias + reach
    return f"{bias:+z.{decimals}f} ({low:+z.{decimals}f} to {high:+z.{decimals}f})"


def measurements() -> None:
    reference = _reading(REFERENCE).sperm

    def values(source: str, name: str) -> list[tuple[float | None, float | None]]:
        other = _reading(source).sperm
        return [(getattr(reference[i], name), getattr(other[j], name)) for i, j in _pairs(source)]

    rows = [
        ["sperm matched / found", len(reference)]
        + [f"{len(_pairs(source))} / {len(_reading(source).sperm)}" for source in OTHERS],
        ["tails whole in both", _count_whole(reference)]
        + [sum(None not in pair for pair in values(source, "tail_length_um")) for source in OTHERS],
    ]
    for name, decimals in COLUMNS.items():
        mean = np.mean([value for one in reference if (value := getattr(one, name)) is not None])
        cells = [_bias_and_limits(values(source, name), decimals) for source in OTHERS]
        rows.append([f"`{name}`", f"{mean:.{decimals}f}", *cells])
    print_table(["", "Published labels, mean", *OTHERS], rows)

    def errors(source: str, name: str) -> np.ndarray:
        """Infinite where the published labels give a value and the source does not."""
        return np.array([abs(b / a - 1) if b else np.inf for a, b in values(source, name) if a])

    rows = [
        [f"median error of `{name}`", *(f"{np.median(errors(s, name)):.1%}" for s in OTHERS)]
        for name in ("head_length_um", "head_width_um")
    ]
    tails = [errors(source, "tail_length_um") for source in OTHERS]
    rows += [
        ["whole tails within 10%, null as a miss", *(f"{np.mean(e <= 0.1):.0%}" for e in tails)],
        ["the same, where whole in both", *(f"{np.mean(e[e < np.inf] <= 0.1):.0%}" for e in tails)],
    ]
    print_table(["", *OTHERS], rows)


def _count_whole(sperm: list[Measurements]) -> int:
    return sum(one.tail_length_um is not None for one in sperm)


def grades() -> None:
    summaries = [_reading(source).summary for source in (REFERENCE, *OTHERS)]
    counts = dict.fromkeys(["n_sperm", "n_graded", "n_assessed", "n_free_heads"], 0)
    print_table(
        ["All fields as one slide", REFERENCE, *OTHERS],
        [
            [f"`{name}`", *(f"{getattr(summary, name):.{decimals}f}" for summary in summaries)]
            for name, decimals in (counts | RATES).items()
        ],
    )

    def group_rates(source: str, name: str) -> list[float | None]:
        fields = _reading(source).fields
        groups = (
            [one for field in fields[first::_N_GROUPS] for one in field]
            for first in range(_N_GROUPS)
        )
        return [getattr(grade_slide(group, GradeSettings())[1], name) for group in groups]

    rows = []
    for name, decimals in RATES.items():
        truth = group_rates(REFERENCE, name)
        pairs = [list(zip(truth, group_rates(source, name), strict=True)) for source in OTHERS]
        rows.append([f"`{name}`", *(_bias_and_limits(some, decimals) for some in pairs)])
    print_table([f"{_N_GROUPS} groups of fields", *OTHERS], rows)

    verdicts = {"normal or not": sum(DEFECTS.values(), ())}
    verdicts |= {f"{part} defect or not": names for part, names in DEFECTS.items()}
    # The labels have no class for it.
    del verdicts["cytoplasm defect or not"]
    print_table(
        ["Sperm by sperm", *OTHERS],
        [
            [verdict, *(_same_verdict(source, set(names)) for source in OTHERS)]
            for verdict, names in verdicts.items()
        ],
    )
    _print_selection_effect()


def _print_selection_effect() -> None:
    """Whether the sperm that the engine cannot assess are more often abnormal."""
    reference, engine = _reading(REFERENCE).grades, _reading("Engine").grades
    counted = {i for i, j in _pairs("Engine") if engine[j].fully_assessed}
    known = {i for i, grade in enumerate(reference) if grade.fully_assessed}
    kept, left_out = (
        [reference[i].is_normal for i in some] for some in (known & counted, known - counted)
    )
    print(
        f"By the published labels, {np.mean(kept):.1%} of the {len(kept)} sperm that the engine "
        f"counts are normal, and {np.mean(left_out):.1%} of the {len(left_out)} left out.\n"
    )


def _same_verdict(source: str, defects: set[str]) -> str:
    both = [(_reading(REFERENCE).grades[i], _reading(source).grades[j]) for i, j in _pairs(source)]
    first, second = np.transpose(
        [
            [defects.isdisjoint(grade.defects) for grade in pair]
            for pair in both
            if all(grade.fully_assessed for grade in pair)
        ]
    )
    return f"{np.mean(first == second):.0%}, κ {cohen_kappa_score(first, second):.2f}"


def table_two() -> None:
    field = _measure(_labels()[TABLE_FIELD])
    names = ("head_length_um", "head_width_um", "tail_length_um")

    def cell(ours: float | None, paper: float | None) -> str:
        if ours is None or paper is None:
            return "null" if ours is None else f"{ours:.2f}"
        return f"{ours:.2f} ({paper:.2f}, {ours / paper - 1:+.1%})"

    print_table(
        ["Sperm", *(f"`{name}` (paper, difference)" for name in names)],
        [
            [number, *(cell(getattr(paper.find_in(field), n), getattr(paper, n)) for n in names)]
            for number, paper in enumerate(TABLE_TWO, 1)
        ],
    )


def speed() -> None:
    def seconds(work: Callable[[], object]) -> float:
        """The fastest of a few runs, in CPU time."""
        times = []
        for _ in range(_TIMINGS):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
        return min(times)

    fields = _labels().values()
    network, image = resnet50().eval(), torch.rand(1, 3, *FIELD)
    with torch.inference_mode():
        one_pass = seconds(lambda: network(image))
    measuring = seconds(lambda: [_measure(field) for field in fields])
    print(
        f"Measuring {sum(map(len, fields))} sperm takes {measuring:.1f} CPU-seconds, as long as "
        f"{measuring / one_pass:.1f} passes of a ResNet-50 over a field ({one_pass:.1f} s each).\n"
    )


def main() -> None:
    parts = {"table-two": table_two, "speed": speed, "measurements": measurements, "grades": grades}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
