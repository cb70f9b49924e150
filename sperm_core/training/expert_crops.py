"""Crops of single sperm that experts judged: SMIDS (Ilhan 2020) and HuSHeM (Shaker 2017)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sperm_core.field_analysis import analyse
from sperm_core.formats.images import decode_image
from sperm_core.grade.results import Grade
from sperm_core.measure.measurements import Measurements

NORMAL, NOT_SPERM = "normal", "not-sperm"
CENTRAL_UM = 3.5
"""The judged head lies this near the middle of its crop."""

_RUN = 50
"""Neighbours in SMIDS may share a patient, so its crops are left out in runs of this many."""


@dataclass(frozen=True)
class Crop:
    file: Path
    source: str
    verdict: str
    """`NORMAL`, `NOT_SPERM`, or the source's name for what is wrong."""
    um_per_px: float
    """Inferred from the sizes of heads. Neither source states it."""
    third: int

    @property
    def left_out(self) -> bool:
        """Tell whether this is in the third that no network trains on."""
        return self.third == 2


def smids_crops(folder: Path) -> list[Crop]:
    return [
        Crop(file, "smids", file.parent.name, 0.09, (int(file.stem) - 1) // _RUN % 3)
        for file in sorted(folder.glob("*/*"))
    ]


def hushem_crops(folder: Path) -> list[Crop]:
    return [
        Crop(file, "hushem", file.parent.name.split("_")[1].lower(), 0.095, number % 3)
        for number, file in enumerate(sorted(folder.glob("*/*")))
    ]


def judged_sperm(crop: Crop) -> tuple[Measurements, Grade] | None:
    """Analyse a crop, and give the sperm in its middle."""
    image = decode_image(crop.file)
    found = analyse(image, crop.um_per_px)
    middle = complex(image.shape[1], image.shape[0]) / 2
    places = np.array([complex(m.head_x_px or 0, m.head_y_px or 0) for m in found.measurements])
    distance_um = abs(places - middle) * crop.um_per_px
    if distance_um.min(initial=np.inf) > CENTRAL_UM:
        return None
    return found.measurements[distance_um.argmin()], found.grades[distance_um.argmin()]
