"""Random crops of the examples, with the maps that the network should give for them."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from sperm_core.segment.maps import (
    CENTRELINE,
    FLOW,
    HEAD_CORE,
    N_CHANNELS,
    N_ORIENTATIONS,
    PARTS,
    TIP,
)
from sperm_core.sperm import Part
from sperm_core.training.appearance import darken_heads, rephotograph, restain
from sperm_core.training.examples import Example

CROP_PX = 128
_RIDGE_SIGMA_PX = 1.3
_TIP_SIGMA_PX = 3.0
_PASTE_CHANCE, _DARK_HEAD_CHANCE = 0.3, 0.1

_PIXELS = np.arange(CROP_PX)[None, :] + 1j * np.arange(CROP_PX)[:, None]


def random_crop(examples: list[Example], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Optical density and target maps, both channels last."""
    density, target = _cut(examples[rng.integers(len(examples))], rng, head_chance=0.4)
    if rng.random() < _DARK_HEAD_CHANCE:
        darken_heads(density, target, rng)
    if rng.random() < _PASTE_CHANCE:
        # Densities add, so laying one crop's sperm over another makes true crossings.
        more_density, more = _cut(examples[rng.integers(len(examples))], rng, head_chance=0.2)
        heads = [maps[..., 1 : Part.MIDPIECE].sum(axis=2) for maps in (target, more)]
        if (heads[0] * heads[1]).sum() < 60:
            outline = cv2.dilate(more[..., 1 : PARTS.stop].sum(axis=2), np.ones((7, 7)))
            density += more_density * cv2.blur(outline, (5, 5))[..., None]
            _overlay(target, more)
    target[..., 0] = np.clip(1 - target[..., 1 : PARTS.stop].sum(axis=2), 0, 1)
    return rephotograph(restain(density, target, rng), rng), target


def _overlay(target: np.ndarray, more: np.ndarray) -> None:
    target[..., FLOW] = np.clip(target[..., FLOW] + more[..., FLOW], -1, 1)
    np.maximum(target[..., : FLOW.start], more[..., : FLOW.start], out=target[..., : FLOW.start])
    # Heads hide midpieces, and midpieces hide tails.
    room = np.ones(target.shape[:2], np.float32)
    for part in Part:
        target[..., part] = np.minimum(target[..., part], room)
        room -= target[..., part]


def _cut(
    example: Example, rng: np.random.Generator, head_chance: float
) -> tuple[np.ndarray, np.ndarray]:
    """A turned, mirrored and rescaled square of one example."""
    centre = _choose_centre(example, rng, head_chance)
    turn = np.exp(rng.normal(0, 0.1) + 1j * rng.uniform(0, 2 * np.pi))
    middle = complex(CROP_PX - 1, CROP_PX - 1) / 2
    mirror = np.conj if rng.random() < 0.5 else np.asarray

    source = centre + mirror((_PIXELS - middle) / turn)
    top, left = max(0, int(source.imag.min()) - 2), max(0, int(source.real.min()) - 2)
    window = slice(top, int(source.imag.max()) + 3), slice(left, int(source.real.max()) + 3)
    x, y = (source.real - left).astype(np.float32), (source.imag - top).astype(np.float32)
    density = cv2.remap(example.density(*window), x, y, cv2.INTER_CUBIC)
    target = np.zeros((CROP_PX, CROP_PX, N_CHANNELS), np.float32)
    for first in (0, 3):
        layers = np.ascontiguousarray(example.coverage[window][..., first : first + 3])
        target[..., 1 + first : 4 + first] = cv2.remap(layers, x, y, cv2.INTER_LINEAR) / 255
    assert example.coverage.shape[2] == HEAD_CORE

    on_sperm = cv2.dilate(target[..., 1 : PARTS.stop].sum(axis=2), np.ones((3, 3))) > 0
    for flagellum in example.flagella:
        points = mirror(flagellum.points - centre) * turn + middle
        directions = mirror(flagellum.directions) * turn / abs(turn)
        _draw_centreline(target, on_sperm, points, directions)
        if flagellum.tip is not None:
            distance = abs(_PIXELS - (mirror(flagellum.tip - centre) * turn + middle))
            if distance.min() < 3 * _TIP_SIGMA_PX:
                peak = np.exp(-0.5 * (distance / _TIP_SIGMA_PX) ** 2)
                target[..., TIP] = np.maximum(target[..., TIP], peak)
    return density, target


def _choose_centre(example: Example, rng: np.random.Generator, head_chance: float) -> complex:
    """Mostly near sperm, which cover 3% of a field; sometimes on dirt or bare glass."""
    height, width = example.image.shape[:2]
    draw = rng.random()
    if draw < head_chance and len(example.heads):
        centre = rng.choice(example.heads)
    elif draw < 0.85 and example.flagella:
        centre = rng.choice(np.concatenate([one.points for one in example.flagella]))
    else:
        y, x = rng.integers((height, width), size=(300, 2)).T
        darkness = -example.image[y, x].sum(axis=1, dtype=int)
        darkest = np.argmax(np.where(example.coverage[y, x].any(axis=1), -np.inf, darkness))
        centre = complex(x[darkest], y[darkest])
    centre += complex(*rng.uniform(-0.3, 0.3, 2)) * CROP_PX
    return complex(np.clip(centre.real, 0, width - 1), np.clip(centre.imag, 0, height - 1))


def _draw_centreline(
    target: np.ndarray, on_sperm: np.ndarray, points: np.ndarray, directions: np.ndarray
) -> None:
    reach = 3 * _RIDGE_SIGMA_PX
    xy = np.column_stack([points.real, points.imag])
    if not ((xy > -reach) & (xy < CROP_PX + reach)).all(axis=1).any():
        return
    pixels = np.argwhere(on_sperm)
    distance, nearest = KDTree(xy).query(pixels[:, ::-1], distance_upper_bound=reach)
    close = np.isfinite(distance)
    rows, columns = pixels[close].T
    direction = directions[nearest[close]]
    offset = (_PIXELS[rows, columns] - points[nearest[close]]) / direction
    beyond_end = np.maximum(abs(offset.real) - 1, 0)
    ridge = np.exp(-0.5 * (offset.imag**2 + beyond_end**2) / _RIDGE_SIGMA_PX**2)

    steps = np.angle(direction)[:, None] / np.pi * N_ORIENTATIONS - np.arange(N_ORIENTATIONS)
    steps_away = abs((steps + N_ORIENTATIONS / 2) % N_ORIENTATIONS - N_ORIENTATIONS / 2)
    share = ridge[:, None] * np.maximum(1 - steps_away, 0)
    target[rows, columns, CENTRELINE] = np.maximum(target[rows, columns, CENTRELINE], share)
    flow = target[rows, columns, FLOW] + np.column_stack([direction.real, direction.imag])
    target[rows, columns, FLOW] = np.clip(flow, -1, 1)
