"""Control charts of a source's slides, as the WHO manual has them for patients' means.

Patients differ, so what is judged is the mean of the latest six slides, without their highest and
lowest. Its limits come from the source's own earlier slides.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tasks.publishing.overview import FIGURES

WINDOW = 6
LEAST_BASELINE, _MOST_BASELINE = 10, 60


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    unit: str
    least_change: float
    """Limits are never closer to the baseline: as a logarithm, or for a share as a root."""
    check: str
    standard_errors: float = 3.2
    """More where a few patients lie far from all others."""


_OPTICS = "the objective, the camera and the pixel size"
MEASURES = (
    Measure("size", "Size of sperm", "µm", 0.043, _OPTICS),
    Measure("median_head_area_um2", "Head area", "µm²", 0.14, _OPTICS, 4.5),
    Measure("median_blur_um", "Blur", "µm", 0.17, "the focus, the oil and the lenses"),
    Measure("median_glass_level", "Brightness", "of 255", 0.1, "the lamp and the exposure"),
    Measure("median_stain_density", "Stain density", "OD", 0.23, "the stain and its times"),
    Measure("percent_normal", "Normal forms", "%", 1.3, "the smears, and who is referred", 4.5),
)


@dataclass(frozen=True)
class Chart:
    measure: Measure
    places: np.ndarray
    """Which of the source's slides have a value."""
    values: np.ndarray
    means: np.ndarray
    """One for each slide from the sixth on."""
    limits: tuple[float, float, float] | None
    """The lower one, the baseline and the upper one. None while there are too few slides."""
    alarms: list[int]
    """The place of each slide with which it went out of control."""
    is_out: bool

    @property
    def onset(self) -> int | None:
        return self.alarms[-1] if self.is_out else None


def series(figures: np.ndarray) -> dict[str, np.ndarray]:
    """Name the columns of slides x `FIGURES`, and add the size."""
    named = dict(zip(FIGURES, figures.T, strict=True))
    # Patients' heads differ by as much as a changed lens makes. Only the lens widens all parts.
    widths = named["median_midpiece_width_um"] * named["median_tail_width_um"]
    return named | {"size": np.cbrt(np.sqrt(named["median_head_area_um2"]) * widths)}


def chart(measure: Measure, values: np.ndarray) -> Chart:
    """Judge the slides in turn. Those that leave the window in control join the baseline."""
    is_share = measure.unit == "%"
    places = np.flatnonzero(values >= 0 if is_share else values > 0)
    values = values[places]
    if len(values) < WINDOW:
        return Chart(measure, places, values, values[:0], None, [], False)
    # On these scales the scatter is the same at any level.
    scaled, unscaled = (np.sqrt(values), np.square) if is_share else (np.log(values), np.exp)
    means = np.sort(sliding_window_view(scaled, WINDOW))[:, 1:-1].mean(axis=1)
    baseline = list(scaled[: LEAST_BASELINE - 1])
    centre, reach, alarms, is_out = 0.0, 0.0, [], False
    for first, mean in enumerate(means[LEAST_BASELINE:].tolist(), LEAST_BASELINE):
        if not is_out and len(baseline) < _MOST_BASELINE:
            baseline.append(scaled[first - 1])
            centre, reach = _limits(np.array(baseline), measure)
        # A chart that is out must come half way back, or one change would raise many alarms.
        was_out, is_out = is_out, abs(mean - centre) > (reach / 2 if is_out else reach)
        if is_out and not was_out:
            alarms.append(int(places[first + WINDOW - 1]))
    limits = np.array([centre - reach, centre, centre + reach])
    low, middle, high = unscaled(limits.clip(0, 10) if is_share else limits).tolist()
    found = (low, middle, high) if reach else None
    return Chart(measure, places, values, unscaled(means), found, alarms, is_out)


def _limits(baseline: np.ndarray, measure: Measure) -> tuple[float, float]:
    """Give the centre, and how far a window's mean may lie from it."""
    ordered, n_odd = np.sort(baseline), len(baseline) // 10
    # One odd slide must not widen the limits. This takes a sixth off a normal spread.
    tamed = baseline.clip(ordered[n_odd], ordered[-1 - n_odd])
    off = 1.2 * (tamed - tamed.mean())
    # Neighbours may be replicates of one patient, and then say less than two slides do.
    variance = (off @ off + 2 * max(off[1:] @ off[:-1], 0)) / (len(off) - 1)
    error = float(variance * (1.1 / WINDOW + 1 / len(off))) ** 0.5
    return float(tamed.mean()), max(measure.standard_errors * error, measure.least_change)
