"""Where the benchmarks find the real, labelled images."""

import os
from pathlib import Path

from sperm_core.base.sperm import Shape, Sperm
from sperm_core.formats.parsing import group_masks, read_masks

DATA = Path(os.environ.get("SPERMFLOW_DATA", Path(__file__).parents[2] / "shared" / "data"))
FIELD: Shape = (1024, 1280)
UM_PER_PX = 0.053


def data_folder(*names: str) -> Path:
    folder = DATA.joinpath(*names)
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Set SPERMFLOW_DATA; see docs/developing.md.")
    return folder


def published_labels(split: str) -> dict[str, list[Sperm]]:
    """The sperm of each field, by the field's name."""
    masks = group_masks(data_folder("parsing", split, "parsing").iterdir())
    return {field: read_masks(masks[field], FIELD) for field in sorted(masks)}
