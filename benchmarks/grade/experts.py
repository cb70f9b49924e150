"""The score and the default verdict against experts' verdicts, each from a fit that left it out."""

from collections import Counter

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import sperm_core
from benchmarks.labelled_data import UM_PER_PX, data_folder
from benchmarks.markdown_table import print_table
from sperm_core.grade.defects import DEFECTS
from sperm_core.grade.grade import grade_slide
from sperm_core.grade.score import Score
from sperm_core.grade.settings import GradeSettings
from sperm_core.training.expert_crops import (
    NORMAL,
    NOT_SPERM,
    hushem_crops,
    judged_sperm,
    smids_crops,
)
from sperm_core.training.verdicts import Judged, fit_normality

_HEAD_AND_NECK = {*DEFECTS["head"], *DEFECTS["midpiece"]}


def print_agreement() -> None:
    crops = [*hushem_crops(data_folder("hushem")), *smids_crops(data_folder("smids"))]
    found = {
        crop: judged_sperm(crop) for crop in crops if crop.verdict != NOT_SPERM or crop.left_out
    }
    sperm = {crop: cell for crop, cell in found.items() if crop.verdict != NOT_SPERM}
    judged = [(crop, cell[0]) for crop, cell in sperm.items() if cell and cell[0].head_area_um2]
    table = pd.concat(
        _graded(
            [pair for pair in judged if pair[0].third == third],
            fit_normality([pair for pair in judged if pair[0].third != third]),
        )
        for third in range(3)
    )
    given = Counter((crop.source, crop.verdict == NORMAL) for crop in sperm)
    print_table(
        ["Experts said", "Crops", "Head measured", "Poor image", "Graded", "Assessed", "Passed"],
        [
            [
                f"{source}, {'normal' if is_normal else 'abnormal'}",
                given[source, is_normal],
                len(rows),
                rows.is_poor.sum(),
                rows.graded.sum(),
                rows.assessed.sum(),
                f"{rows.passed.sum()} ({rows.passed.sum() / rows.graded.sum():.1%} of graded)",
            ]
            for (source, is_normal), rows in table.groupby(["source", "is_normal"])
        ],
    )
    by_smids = fit_normality([pair for pair in judged if pair[0].source == "smids"])
    tests = {
        "SMIDS, each third left out in turn": table.query("source == 'smids'"),
        "SMIDS, the third that no network saw": table.query("source == 'smids' and left_out"),
        "HuSHeM, each third left out in turn": table.query("source == 'hushem'"),
        "HuSHeM, from a fit to SMIDS alone": _graded(judged, by_smids).query("source == 'hushem'"),
    }
    aucs = {name: roc_auc_score(rows.is_normal, rows.normality) for name, rows in tests.items()}
    print_table(["`normality`", "AUC"], [[name, f"{auc:.3f}"] for name, auc in aucs.items()])
    debris = [cell for crop, cell in found.items() if crop.verdict == NOT_SPERM]
    n_graded = sum(bool(cell and cell[1].graded) for cell in debris)
    print(f"{n_graded} of {len(debris)} left-out crops that are not sperm were graded.\n")
    shapes = [(crop, head) for crop, head in judged if crop.source == "hushem" and crop.left_out]
    n_right = sum(head.head_shape == crop.verdict for crop, head in shapes)
    print(f"`head_shape` is right for {n_right} of {len(shapes)} left-out heads.\n")
    _print_train()


def _graded(judged: Judged, score: Score) -> pd.DataFrame:
    """A crop shows little tail, so a sperm passes if its head and neck have no defect."""
    sperm = [cell for _, cell in judged]
    grades, _ = grade_slide(sperm, GradeSettings(), score)
    return pd.DataFrame(
        {
            "source": crop.source,
            "left_out": crop.left_out,
            "is_normal": crop.verdict == NORMAL,
            "normality": normality,
            "is_poor": grade.ungraded_reason == "poor_image",
            "graded": grade.graded,
            "assessed": grade.fully_assessed,
            "passed": grade.graded and _HEAD_AND_NECK.isdisjoint(grade.defects),
        }
        for (crop, _), grade, normality in zip(
            judged, grades, score.normality(score.penalties(sperm)), strict=True
        )
    )


def _print_train() -> None:
    images = sorted(data_folder("parsing", "train", "images").iterdir())
    sperm = [cell for image in images for cell in sperm_core.analyse(image, UM_PER_PX).measurements]
    grades, slide = grade_slide(sperm, GradeSettings())
    left = [bool(grade.defects) for grade in grades if grade.graded and not grade.fully_assessed]
    print(
        f"`train` as one slide: {slide.percent_normal:.1f}% normal of {slide.n_assessed}, "
        f"TZI {slide.tzi:.2f}, {slide.ungraded_counts.get('poor_image', 0)} in poor images. "
        f"Of {len(left)} graded but not fully assessed, {np.sum(left)} have a defect.\n"
    )
