"""The shipped weights on real micrographs."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import rows


def test_val_scores_as_the_model_card_says(data, run, cli, store):
    val = data / "parsing" / "val"
    run(val / "images", um_per_px=0.053)
    scores = json.loads(cli("evaluate", store, "--labels", val / "parsing").out)
    assert not any(row["duplicate_of"] for row in rows(store, "sperm"))
    carded = {"miou": 75.5, "ap_vol": 75.7, "ap_50": 97.9, "pcp_50": 89.0, "whole_iou": 79.7}
    assert all(scores[name] >= score - 0.3 for name, score in carded.items()), scores


def test_an_independent_scorer_gives_the_same_scores(data, run, cli, store, tmp_path):
    val, scorer = data / "parsing" / "val", data.parent / "tools" / "score.py"
    if not scorer.exists():
        pytest.skip(f"there is no independent scorer at {scorer}")
    images, labels = tmp_path / "images", tmp_path / "labels"
    for folder in (images, labels):
        folder.mkdir()
    for image in sorted((val / "images").iterdir())[::8]:
        shutil.copy(image, images)
        for mask in (val / "parsing").glob(f"{image.stem}-*.png"):
            shutil.copy(mask, labels)
    run(images, um_per_px=0.053)
    scores = json.loads(cli("evaluate", store, "--labels", labels).out)
    assert scores["n_truth"] > 40
    cli("export", store, "--format", "parsing", "--to", tmp_path / "masks")
    command = [sys.executable, scorer, labels, tmp_path / "masks" / "images"]
    assert scores == pytest.approx(json.loads(subprocess.check_output(command)), abs=0.1)


def test_the_cameras_own_tiff_runs(data, run, store):
    run(data / "camera", um_per_px=0.053)
    (tiff,) = (data / "camera").glob("*.tiff")
    n_labelled = len(list(data.glob(f"parsing/train/parsing/{tiff.stem}-*.png")))
    assert rows(store, "slides")[0]["n_sperm"] == pytest.approx(n_labelled, abs=1)
