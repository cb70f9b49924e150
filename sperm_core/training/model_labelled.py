"""The model-labelled list of defects: how its images are split, and how a row finds its sperm.

A row gives a `file` in the data folder, a point in the head (`x_px`, `y_px`), a `label` and its
`part`. The label is a defect's name or one of the three below. Where a droplet could be made out,
`cytoplasm_outline` gives x and y of each corner of a rough polygon round it.
"""

import hashlib
from collections.abc import Sequence
from pathlib import PurePosixPath

from sperm_core.measure.measurements import Measurements

NONE = "none"
"""The whole sperm was seen, and has none of the listed defects."""
NO_CYTOPLASM = "no_cytoplasm"
"""Only the neck was judged. Its stain is debris, a thick midpiece or another sperm."""
UNCLEAR = "unclear"
"""The neck may or may not have excess cytoplasm."""
TRAINING, TEST = "training", "test"

_RUN = 50
"""Neighbours in SMIDS may share a patient, so runs of this many stay together."""
SAME_HEAD_UM = 2.0


def part_of(file: str) -> str:
    """Say which half an image of `train` or SMIDS is in, from its name alone."""
    stem = PurePosixPath(file).stem
    if file.startswith("smids"):
        return TEST if (int(stem) - 1) // _RUN % 2 else TRAINING
    return TRAINING if hashlib.sha256(stem.encode()).digest()[0] % 2 else TEST


def um_per_px_of(file: str) -> float:
    return 0.09 if file.startswith("smids") else 0.053


def sperm_at(point: complex, sperm: Sequence[Measurements], um_per_px: float) -> int | None:
    """Give the index of the sperm whose head lies at x + iy, if there is one."""
    apart_um = {
        index: abs(complex(cell.head_x_px, cell.head_y_px) - point) * um_per_px
        for index, cell in enumerate(sperm)
        if cell.head_x_px is not None and cell.head_y_px is not None
    }
    nearest = min(apart_um, key=apart_um.__getitem__, default=None)
    return nearest if nearest is not None and apart_um[nearest] < SAME_HEAD_UM else None
