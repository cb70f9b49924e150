"""Histograms of a slide's measurements, with the reference range of each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tasks.storage.parquet import Row

_N_BINS = 30


@dataclass(frozen=True)
class Histogram:
    """Positions and heights are in percent of the plot."""

    title: str
    bars: list[float]
    ticks: dict[str, float]
    band: tuple[float, float]
    reference: str
    n: int
    median: float | None


def histograms(graded: list[Row], thresholds: dict[str, Any]) -> list[Histogram]:
    def limits(name: str, unit: str) -> tuple[float, float]:
        return thresholds[f"{name}_min_{unit}"], thresholds[f"{name}_max_{unit}"]

    who, ours = "WHO, Papanicolaou", "limits applied"
    charts = [
        ("head_length_um", "Head length, µm", (2, 8), (3.7, 4.7), who),
        ("head_width_um", "Head width, µm", (1.5, 4.5), (2.5, 3.2), who),
        ("head_ellipticity", "Head length / width", (1, 2.5), (1.3, 1.8), who),
        ("head_area_um2", "Head area, µm²", (3, 21), limits("head", "area_um2"), ours),
        ("acrosome_fraction", "Acrosome's share", (0, 0.9), limits("acrosome", "fraction"), ours),
        ("midpiece_length_um", "Midpiece length, µm", (0, 9), (3.3, 5.2), who),
        ("midpiece_width_um", "Midpiece width, µm", (0, 1.5), (0.5, 0.7), who),
        (
            "tail_length_um",
            "Whole tails, µm",
            (0, 60),
            (thresholds["tail_min_length_um"], np.inf),
            ours,
        ),
    ]
    return [
        _histogram(
            [row[column] for row in graded if row[column] is not None], title, axis, band, source
        )
        for column, title, axis, band, source in charts
    ]


def _histogram(
    values: list[float],
    title: str,
    axis: tuple[float, float],
    band: tuple[float, float],
    source: str,
) -> Histogram:
    """Values beyond the axis go in its end bins."""
    counts, _ = np.histogram(np.clip(values, *axis), _N_BINS, axis)
    low, high = np.interp(band, axis, (0, 100)).round(1).tolist()
    span = f"{band[0]:g} or more" if np.isinf(band[1]) else f"{band[0]:g}–{band[1]:g}"
    return Histogram(
        title=title,
        bars=(100 * counts / max(counts.max(), 1)).round(1).tolist(),
        ticks={f"{tick:g}": 100 * step / 3 for step, tick in enumerate(np.linspace(*axis, 4))},
        band=(low, high),
        reference=f"{span} ({source})",
        n=len(values),
        median=float(np.median(values)) if values else None,
    )
