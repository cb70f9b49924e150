"""Random crops of the examples, with the maps that the network should give for them."""

from collections.abc import Iterable
from functools import cache

import cv2
import numpy as np
from scipy.spatial import KDTree

from sperm_core.base.sperm import HEAD, LEARNED_PARTS, Part
from sperm_core.engines.parts.maps import (
    CENTRELINE,
    FLOW,
    HEAD_CORE,
    N_CHANNELS,
    N_ORIENTATIONS,
    TIP,
)
from sperm_core.geometry.curves import unit
from sperm_core.training.appearance import (
    add_droplet,
    counterstain,
    darken_heads,
    free_heads,
    rephotograph,
    reshape_heads,
    restain,
)
from sperm_core.training.examples import Example
from sperm_core.training.parts.stretch import Stretch

_RIDGE_SIGMA_PX = 1.3
_TIP_SIGMA_PX = 3.0
_PASTE_CHANCE, _CROWD_CHANCE, _HEAD_PAIR_CHANCE = 0.22, 0.14, 0.06
_ODD_HEAD_CHANCE, _DARK_HEAD_CHANCE, _FREE_HEAD_CHANCE, _DROPLET_CHANCE = 0.25, 0.08, 0.06, 0.06
_COUNTERSTAIN_CHANCE = 0.2
_HEAD_PAIR_PX = (18, 34)
"""Between the centres of two heads that touch, or lie partly on each other."""


def random_crop(
    examples: list[Example], rng: np.random.Generator, side_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw optical density and target maps, both channels last."""
    is_pair, is_crowd = rng.random() < _HEAD_PAIR_CHANCE, rng.random() < _CROWD_CHANCE
    first = complex(*rng.uniform(-0.3, 0.3, 2)) * side_px
    density, target = _layer(examples, first, rng, side_px, head_chance=1 if is_pair else 0.35)
    for _ in range(rng.integers(3, 7) if is_crowd else is_pair or rng.random() < _PASTE_CHANCE):
        # Densities add, so laying one crop's sperm over another makes true crossings.
        apart_px = rng.uniform(*_HEAD_PAIR_PX) if is_pair else rng.uniform(0, 0.45 * side_px)
        place = (first if is_pair else 0) + apart_px * np.exp(2j * np.pi * rng.random())
        more_density, more = _layer(examples, place, rng, side_px, 1 if is_pair else 0.35)
        cores = cv2.dilate(target[..., HEAD_CORE].copy(), np.ones((4, 4))) * more[..., HEAD_CORE]
        if cores.sum() < 1:
            outline = cv2.dilate(_cover(more, LEARNED_PARTS), np.ones((7, 7)))
            density += more_density * cv2.blur(outline, (5, 5))[..., None]
            _overlay(target, more)
        is_pair = False
    target[..., 0] = np.clip(1 - _cover(target, LEARNED_PARTS), 0, 1)
    if rng.random() < (0.6 if is_crowd else _COUNTERSTAIN_CHANCE):
        return rephotograph(counterstain(density, target, rng), rng), target
    return rephotograph(restain(density, _cover(target, HEAD), rng), rng), target


def _layer(
    examples: list[Example],
    place: complex,
    rng: np.random.Generator,
    side_px: int,
    head_chance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Cut one crop, and now and then give its sperm a form that is rare in the labels."""
    density, target = _cut(*_subject(examples, rng, head_chance), place, rng, side_px)
    is_odd, is_free = rng.random(2) < (_ODD_HEAD_CHANCE, _FREE_HEAD_CHANCE)
    if rng.random() < (0.55 if is_odd or is_free else _DARK_HEAD_CHANCE):
        darken_heads(density, target, rng)
    if is_odd or (is_free and rng.random() < 0.5):
        reshape_heads(density, target, rng)
    if is_free:
        free_heads(density, target, rng)
    elif rng.random() < _DROPLET_CHANCE:
        add_droplet(density, target, rng)
    return density, target


def _subject(
    examples: list[Example], rng: np.random.Generator, head_chance: float
) -> tuple[Example, complex, Stretch]:
    """Choose what a crop shows. Mostly that is sperm, which cover 3% of a field, or else dirt."""
    example = examples[rng.integers(len(examples))]
    if rng.random() < head_chance and len(example.heads):
        return example, rng.choice(example.heads), Stretch()
    draw = rng.random()
    if draw < 0.2 and (folded := [other for other in examples if len(other.folds)]):
        example = folded[rng.integers(len(folded))]
        return example, rng.choice(example.folds), Stretch()
    if draw < 0.35 and example.midpieces:
        neck, end = example.midpieces[rng.integers(len(example.midpieces))]
        stretch = Stretch.random(neck, end, rng)
        return example, stretch.apply(np.array([neck, end])).mean(), stretch
    if draw < 0.75 and example.flagella:
        flagellum = example.flagella[rng.integers(len(example.flagella))]
        if flagellum.tip is not None and rng.random() < 0.4:
            return example, flagellum.tip, Stretch()
        return example, rng.choice(flagellum.points), Stretch()
    if draw < 0.78 and (dirty := [other for other in examples if len(other.blots)]):
        example = dirty[rng.integers(len(dirty))]
        return example, rng.choice(example.blots), Stretch()
    y, x = rng.integers(example.image.shape[:2], size=(300, 2)).T
    darkness = -example.image[y, x].sum(axis=1, dtype=int)
    darkest = np.argmax(np.where(example.coverage[y, x].any(axis=1), -np.inf, darkness))
    return example, complex(x[darkest], y[darkest]), Stretch()


def _cover(target: np.ndarray, parts: Iterable[Part]) -> np.ndarray:
    """How much of each pixel these parts cover. Far quicker than a sum over the last axis."""
    return target @ np.bincount(list(parts), minlength=N_CHANNELS).astype(np.float32)


@cache
def _pixels(side_px: int) -> np.ndarray:
    return np.arange(side_px)[None, :] + 1j * np.arange(side_px)[:, None]


def _overlay(target: np.ndarray, more: np.ndarray) -> None:
    target[..., FLOW] = np.clip(target[..., FLOW] + more[..., FLOW], -1, 1)
    np.maximum(target[..., : FLOW.start], more[..., : FLOW.start], out=target[..., : FLOW.start])
    # Heads hide midpieces, and midpieces hide tails.
    room = np.ones(target.shape[:2], np.float32)
    for part in LEARNED_PARTS:
        target[..., part] = np.minimum(target[..., part], room)
        room -= target[..., part]


def _cut(
    example: Example,
    centre: complex,
    stretch: Stretch,
    place: complex,
    rng: np.random.Generator,
    side_px: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Cut a turned, mirrored and rescaled square, with `centre` at `place` from its middle."""
    turn = np.exp(rng.normal(0, 0.1) + 1j * rng.uniform(0, 2 * np.pi))
    middle = complex(side_px - 1, side_px - 1) / 2 + place
    mirror = np.conj if rng.random() < 0.5 else np.asarray

    def in_crop(points: np.ndarray) -> np.ndarray:
        return mirror(stretch.apply(points) - centre) * turn + middle

    source = stretch.undo(centre + mirror((_pixels(side_px) - middle) / turn))
    top, left = max(0, int(source.imag.min()) - 2), max(0, int(source.real.min()) - 2)
    window = slice(top, int(source.imag.max()) + 3), slice(left, int(source.real.max()) + 3)
    x, y = (source.real - left).astype(np.float32), (source.imag - top).astype(np.float32)
    density = cv2.remap(example.density(*window), x, y, cv2.INTER_CUBIC)
    target = np.zeros((side_px, side_px, N_CHANNELS), np.float32)
    for first in (0, 3):
        layers = np.ascontiguousarray(example.coverage[window][..., first : first + 3])
        target[..., 1 + first : 4 + first] = cv2.remap(layers, x, y, cv2.INTER_LINEAR) / 255
    assert example.coverage.shape[2] == HEAD_CORE

    sperm_pixels = np.argwhere(cv2.dilate(_cover(target, LEARNED_PARTS), np.ones((3, 3))) > 0)
    for flagellum in example.flagella:
        points = in_crop(flagellum.points)
        directions = unit(in_crop(flagellum.points + flagellum.directions) - points)
        _draw_centreline(target, sperm_pixels, points, directions)
        if flagellum.tip is not None:
            tip = in_crop(np.array(flagellum.tip))
            x, y = (
                np.exp(-0.5 * ((np.arange(side_px) - at) / _TIP_SIGMA_PX) ** 2)
                for at in (tip.real, tip.imag)
            )
            if x.max() * y.max() > 0.01:
                target[..., TIP] = np.maximum(target[..., TIP], np.outer(y, x))
    return density, target


def _draw_centreline(
    target: np.ndarray, pixels: np.ndarray, points: np.ndarray, directions: np.ndarray
) -> None:
    reach = 3.3 * _RIDGE_SIGMA_PX
    xy = np.column_stack([points.real, points.imag])
    if not ((xy > -reach) & (xy < len(target) + reach)).all(axis=1).any():
        return
    distance, nearest = KDTree(xy).query(pixels[:, ::-1], distance_upper_bound=reach)
    close = np.isfinite(distance)
    rows, columns = pixels[close].T
    direction = directions[nearest[close]]
    offset = (columns + 1j * rows - points[nearest[close]]) / direction
    # The points of a stretched midpiece lie up to 5 px apart.
    beyond_end = np.maximum(abs(offset.real) - 2, 0)
    ridge = np.exp(-0.5 * (offset.imag**2 + beyond_end**2) / _RIDGE_SIGMA_PX**2)

    steps = np.angle(direction)[:, None] / np.pi * N_ORIENTATIONS - np.arange(N_ORIENTATIONS)
    steps_away = abs((steps + N_ORIENTATIONS / 2) % N_ORIENTATIONS - N_ORIENTATIONS / 2)
    share = ridge[:, None] * np.maximum(1 - steps_away, 0)
    target[rows, columns, CENTRELINE] = np.maximum(target[rows, columns, CENTRELINE], share)
    flow = target[rows, columns, FLOW] + np.column_stack([direction.real, direction.imag])
    target[rows, columns, FLOW] = np.clip(flow, -1, 1)
