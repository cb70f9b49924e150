"""Heads against the experts' masks of SCIAN-SpermSegGS (Chang et al. 2014)."""

import numpy as np
from PIL import Image
from scipy import ndimage

import sperm_core
from benchmarks.labelled_data import data_folder
from benchmarks.markdown_table import print_table
from sperm_core.base.sperm import HEAD, Part

_UM_PER_PX = 0.19
_LEAST_HEAD_PX = 50


def print_masks() -> None:
    folder, heads, n_masked, n_poor, n_sperm = data_folder("scian"), [], 0, 0, 0
    for image in sorted((folder / "images").iterdir()):
        head, acrosome, nucleus = (
            np.asarray(Image.open(folder / part / image.name).convert("L")) >= 128
            for part in ("head", "acrosome", "nucleus")
        )
        found = sperm_core.analyse(image, _UM_PER_PX)
        n_sperm += found.summary.n_sperm
        n_poor += found.summary.ungraded_counts.get("poor_image", 0)
        masks = [cell.in_field(head.shape) for cell in found.sperm]
        numbers, count = ndimage.label(head)
        for truth in (numbers == number for number in range(1, count + 1)):
            if truth.sum() < _LEAST_HEAD_PX:
                continue
            n_masked += 1
            best = int(np.argmax([np.isin(mask[truth], HEAD).sum() for mask in masks]))
            parts, share = masks[best], found.measurements[best].acrosome_fraction
            overlap = _dice(np.isin(parts, HEAD), truth)
            if overlap > 0.5 and share is not None:
                # Their acrosome includes its vacuoles.
                cap = _dice(np.isin(parts, (Part.VACUOLE, Part.ACROSOME)), acrosome & truth)
                rest = _dice(parts == Part.NUCLEUS, nucleus & truth)
                heads.append([share, acrosome[truth].mean(), overlap, cap, rest])
    print_table(
        ["Heads", "Acrosome's share", "Experts' share", "Dice: head", "Acrosome", "Nucleus"],
        [[f"{len(heads)} of {n_masked}", *(f"{mean:.4f}" for mean in np.mean(heads, axis=0))]],
    )
    print(f"{n_poor} of {n_sperm} sperm are in poor images.\n")


def _dice(first: np.ndarray, second: np.ndarray) -> float:
    return (2 * (first & second).sum() + 1e-9) / (first.sum() + second.sum() + 1e-9)
