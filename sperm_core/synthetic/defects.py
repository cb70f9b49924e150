"""Synthetic sperm with one named defect, of a size and in a place that vary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sperm_core.synthetic.geometry import random_geometry
from sperm_core.synthetic.smear import Smear, draw_smear, scattered

Rng = np.random.Generator
_MARGIN_UM = 8.0
_TAIL_UM = 38.0
_KNOTS_UM = np.linspace(0, _TAIL_UM, 191)


def _either_way(rng: Rng, least: float, most: float) -> float:
    return float(rng.choice([-1, 1]) * rng.uniform(least, most))


def _bent_by(start_um: float, curvature_per_um: float, turn: float) -> dict[str, Any]:
    """Describe a tail that is straight but for one arc."""
    in_arc = (start_um < _KNOTS_UM) & (start_um + turn / abs(curvature_per_um) > _KNOTS_UM)
    return {"tail_length_um": _TAIL_UM, "tail_curvature_per_um": tuple(in_arc * curvature_per_um)}


def _cytoplasm(rng: Rng) -> dict[str, Any]:
    diameter = rng.uniform(2.6, 3.6)
    at_um = rng.uniform(diameter / 2 - 0.3, 3.0)
    return {"cytoplasm_diameter_um": diameter, "cytoplasm_at_um": at_um}


def _coiled_at_neck(rng: Rng) -> dict[str, Any]:
    """Describe a thick ring beside the head, in which the tail goes round several times."""
    curvature = _either_way(rng, 0.35, 0.9)
    ovals = 1 + rng.uniform(0, 0.6) * np.cos(2 * curvature * _KNOTS_UM + rng.uniform(0, 7))
    return {
        "neck_bend": -np.sign(curvature) * rng.uniform(-0.8, 1.5),
        "midpiece_length_um": rng.uniform(0.3, 2),
        "tail_length_um": rng.uniform(20, _TAIL_UM),
        "tail_width_um": rng.uniform(0.5, 0.9),
        "tail_curvature_per_um": tuple(curvature * ovals),
    }


def _break(rng: Rng) -> dict[str, Any]:
    start = rng.uniform(7, 24)
    return {"break_um": (start, start + rng.uniform(1.0, 2.5))}


FORMS: dict[str, Callable[[Rng], dict[str, Any]]] = {
    "coiled_tail": lambda rng: _bent_by(rng.uniform(0, 14), _either_way(rng, 0.35, 0.7), np.inf),
    "hairpin_tail": lambda rng: _bent_by(rng.uniform(14, 26), _either_way(rng, 0.8, 1.6), np.pi),
    "short_tail": lambda rng: {"tail_length_um": rng.uniform(6, 16)},
    "broken_tail": _break,
    "multiple_tails": lambda rng: {"second_tail_turn": _either_way(rng, 0.3, 0.8)},
    "double_head": lambda rng: {"second_head_turn": _either_way(rng, 0.9, 1.6)},
    "excess_cytoplasm": _cytoplasm,
    "thick_midpiece": lambda rng: {"midpiece_width_um": rng.uniform(1.1, 1.4)},
    "bent_midpiece": lambda rng: {"neck_bend": _either_way(rng, 0.95, 1.5)},
    "irregular_midpiece": lambda rng: {"midpiece_length_um": rng.uniform(8.5, 12.3)},
    "vacuolated_head": lambda rng: {"vacuole_diameter_um": rng.uniform(1.45, 1.7)},
}
"""For each defect, what to change in a `SpermGeometry` to give it that defect."""


def smear_with(defect: str | None, seed: int, um_per_px: float = 0.08) -> Smear:
    """Draw one sperm with a defect of `FORMS`, or with none, in a field that just holds it."""
    rng = np.random.default_rng(seed)
    usual = replace(random_geometry(rng, 0, 0), head_length_um=4.6, head_width_um=2.8)
    form = replace(usual, **(FORMS[defect](rng) if defect else {}))
    twin = replace(form, neck_bend=form.neck_bend + form.second_tail_turn)
    points = np.vstack([[0, 0], form.flagellum()[0], twin.flagellum()[0]])
    x_um, y_um = _MARGIN_UM - points.min(axis=0)
    width, height = ((np.ptp(points, axis=0) + 2 * _MARGIN_UM) / um_per_px).astype(int).tolist()
    placed = replace(form, head_x_um=x_um, head_y_um=y_um)
    return draw_smear([placed], (height, width), um_per_px, seed=seed)


def smear_of_defects(seed: int, n_sperm: int = 7, um_per_px: float = 0.053) -> Smear:
    """Draw a field in which each sperm has a defect of `FORMS`, in a stain of any strength."""
    rng = np.random.default_rng([seed, 2])
    shape = round(54 / um_per_px), round(68 / um_per_px)
    forms = []
    for usual in scattered(rng, n_sperm, shape, um_per_px):
        changes = list(FORMS.values())[rng.integers(len(FORMS))](rng)
        form = replace(replace(usual, midpiece_length_um=rng.uniform(2, 7)), **changes)
        waves = np.interp(_KNOTS_UM, np.linspace(0, _TAIL_UM, 7), rng.normal(0, 0.05, 7))
        if len(form.tail_curvature_per_um) == len(waves):
            form = replace(form, tail_curvature_per_um=tuple(form.tail_curvature_per_um + waves))
        if rng.random() < 0.08:
            # Real twin tails mostly run side by side.
            form = replace(form, second_tail_turn=_either_way(rng, 0.04, 0.2))
        elif rng.random() < 0.18:
            form = replace(usual, **_coiled_at_neck(rng))
        forms.append(form)
    return draw_smear(forms, shape, um_per_px, 6, seed, tail_stain=np.exp(rng.uniform(-1.2, 1.3)))
