"""The grade of the same fields in other looks."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import spermflow
from benchmarks.grade.looks import write_looks
from benchmarks.labelled_data import data_folder
from benchmarks.markdown_table import print_table
from sperm_core.grade.results import WITHHOLDING

_SAME_HEAD_UM = 1.0


def print_looks(sheet: Path | None) -> None:
    with TemporaryDirectory() as folder:
        images = sorted(data_folder("parsing", "val", "images").iterdir())
        sheet = sheet or write_looks(images, Path(folder))
        results = spermflow.run(sheet, out=Path(folder) / "store", direct=True)
        slides = results.slides.set_index("slide_id")
        sizes = results.fields[["slide_id", "field_id", "width_px", "height_px"]]
        sperm = results.sperm.merge(sizes).query("fully_assessed")
    from_middle = (
        sperm.head_x_px - sperm.width_px / 2 + 1j * (sperm.head_y_px - sperm.height_px / 2)
    )
    # A look that keeps the image's size but states another pixel size moves no head.
    plain = sperm[sperm.slide_id == "plain"]
    same_size = sperm.width_px == plain.width_px.iloc[0]
    stated = sperm.slide_id.map(slides.um_per_px)
    sperm["place"] = from_middle * stated.mask(same_size, slides.um_per_px["plain"])
    plain = sperm[sperm.slide_id == "plain"]

    rows = []
    for look, slide in slides.iterrows():
        figures = [f"{slide.percent_normal:.1f}", f"{slide.tzi:.2f}"]
        figures.append(f"{_percent_changed(plain, sperm[sperm.slide_id == look]):.2f}")
        why = [f"`{flag}`" for flag in WITHHOLDING if flag in slide["flags"]]
        has_figure = pd.notna(slide.percent_normal)
        rows.append(
            [look, slide.n_assessed, *(figures if has_figure else ["none"] * 3), *(why or [""])]
        )
    print_table(["Look", "Assessed", "Normal, %", "TZI", "Verdicts changed, %", "Flag"], rows)


def _percent_changed(plain: pd.DataFrame, other: pd.DataFrame) -> float:
    """Compare the sperm that both assess, turned or mirrored in whichever way pairs most."""
    pairs = plain.merge(other, on="field_id")
    first, second = pairs.place_x.to_numpy(), pairs.place_y.to_numpy()
    ways = [place * 1j**turn for place in (second, second.conj()) for turn in range(4)]
    same = pairs[max((abs(first - way) < _SAME_HEAD_UM for way in ways), key=np.sum)]
    return 100 * float((same.is_normal_x != same.is_normal_y).mean()) if len(same) else np.nan
