"""How often each defect is found: on model-labelled real sperm, and on drawn ones."""

from pathlib import Path

import numpy as np
import pandas as pd

import sperm_core
from benchmarks.labelled_data import UM_PER_PX, data_folder
from benchmarks.markdown_table import print_table
from sperm_core.grade.grade import grade_slide
from sperm_core.grade.settings import GradeSettings
from sperm_core.synthetic.defects import FORMS, smear_with

LIST_FILE = Path(__file__).parent / "model_labelled.csv"
KINDS = (
    "coiled_tail",
    "hairpin_tail",
    "excess_cytoplasm",
    "multiple_tails",
    "broken_tail",
    "double_head",
)
_SMIDS_UM_PER_PX = 0.09
_SAME_HEAD_UM = 2.0
_N_DRAWN = 20
# One odd sperm alone would pass for a wrong pixel size.
_ANY_SCALE = GradeSettings(scale_min_sperm_share=0, scale_min_head_share=0)


def _defects_by_place(image: np.ndarray | Path, um_per_px: float) -> dict[complex, tuple[str, ...]]:
    sperm = sperm_core.analyse(image, um_per_px).measurements
    grades, _ = grade_slide(sperm, _ANY_SCALE)
    return {
        complex(cell.head_x_px or 0, cell.head_y_px or 0): grade.defects
        for cell, grade in zip(sperm, grades, strict=True)
    }


def print_real() -> pd.DataFrame:
    """Count a sperm that is not found, or not graded, as a miss."""
    listed = pd.read_csv(LIST_FILE)
    named = {}
    for file, rows in listed.groupby("file"):
        um_per_px = _SMIDS_UM_PER_PX if file.startswith("smids") else UM_PER_PX
        found = _defects_by_place(data_folder() / file, um_per_px)
        for row in rows.itertuples():
            near = (
                defects
                for place, defects in found.items()
                if abs(place - complex(row.x_px, row.y_px)) * um_per_px < _SAME_HEAD_UM
            )
            named[row.Index] = next(near, ())
    listed["named"] = pd.Series(named)

    def share(label: str, *defects: str) -> str:
        hits = [not set(defects).isdisjoint(names) for names in listed.named[listed.label == label]]
        return f"{sum(hits)} of {len(hits)} ({np.mean(hits):.1%})" if hits else "no example"

    rows = [[f"`{kind}`", share(kind, kind), share("none", kind)] for kind in KINDS]
    either = KINDS[:2]
    rows += [[f"`{kind}`, under either name", share(kind, *either), ""] for kind in either]
    print_table(["Model-labelled", "Found", "Given to sperm with none"], rows)
    return listed


def print_drawn() -> None:
    def found(drawn: str | None) -> list[set[str]]:
        smears = (smear_with(drawn, seed) for seed in range(_N_DRAWN))
        fields = (_defects_by_place(smear.image, smear.um_per_px) for smear in smears)
        return [{name for defects in field.values() for name in defects} for field in fields]

    plain = found(None)
    print_table(
        ["Drawn", f"Found, of {_N_DRAWN}", f"Given to {_N_DRAWN} drawn without it"],
        [
            [f"`{kind}`", *(sum(kind in names for names in some) for some in (found(kind), plain))]
            for kind in FORMS
        ],
    )
