"""Crowded fields, made by laying the labelled sperm of some fields over another."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from sperm_core.base.sperm import HEAD, Sperm
from sperm_core.preprocess.illumination import estimate_glass, optical_density
from sperm_core.training.dataset import read_field

Field = tuple[np.ndarray, list[Sperm]]

_HALO_UM = 0.45
_MAX_HEAD_OVERLAP = 0.05


def crowded_fields(
    files: list[tuple[Path, list[Path]]], um_per_px: float, every: int = 1
) -> Iterator[Field]:
    """Fill every so many of these images and masks to 10 to 20 sperm from the others."""
    for number in range(0, len(files), every):
        rng = np.random.default_rng(number)
        others = (read_field(*files[i]) for i in rng.permutation(len(files)) if i != number)
        yield crowd(read_field(*files[number]), others, int(rng.integers(10, 21)), um_per_px, rng)


def crowd(
    field: Field, donors: Iterator[Field], n_sperm: int, um_per_px: float, rng: np.random.Generator
) -> Field:
    """Add sperm to `field` until it holds `n_sperm`, or the donors run out.

    Donors are mirrored but never moved, so a tail that left its own field leaves this one.
    """
    image, sperm = field[0], list(field[1])
    shape = image.shape[:2]
    heads = np.zeros(shape, bool)
    for cell in sperm:
        heads[cell.box] |= cell.mask(*HEAD)
    added = np.zeros(image.shape, np.float32)
    while len(sperm) < n_sperm and (donor := next(donors, None)):
        if donor[0].shape != image.shape:
            continue
        mirror = tuple(slice(None, None, step) for step in rng.choice([1, -1], 2))
        taken, left_out = np.zeros(shape, np.uint8), np.zeros(shape, bool)
        arrivals: list[Sperm] = []
        for original in donor[1]:
            cell = Sperm.cropped(original.in_field(shape)[mirror])
            head = cell.mask(*HEAD)
            collides = (heads[cell.box] & head).sum() > _MAX_HEAD_OVERLAP * head.sum()
            if collides or len(sperm) + len(arrivals) == n_sperm:
                left_out[cell.box] |= head
            else:
                arrivals.append(cell)
                taken[cell.box] |= cell.parts > 0
        for cell in arrivals:
            heads[cell.box] |= cell.mask(*HEAD)
        sperm += arrivals
        size = (2 * round(_HALO_UM / 2 / um_per_px) + 1,) * 2
        halo = (cv2.dilate(taken, np.ones(size)) > 0) & ~left_out
        source = np.ascontiguousarray(donor[0][mirror])
        density = optical_density(source, estimate_glass(source, um_per_px))
        added += density * cv2.blur(halo.astype(np.float32), size)[..., None]
    return np.clip(image * np.exp(-added), 0, 255).round().astype(np.uint8), sperm
