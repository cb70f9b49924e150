from pathlib import Path
from typing import Literal

from sperm_core.base.wording import counted, listed
from spermflow.cli import AnalysisName, Since, StorePath
from spermflow.console.terminal import say, warn
from tasks.errors import DONE, DONE_EXCEPT

Format = Literal["parquet", "csv", "xlsx", "fhir", "crops", "parsing", "labelme", "coco", "geojson"]


def export(
    store: StorePath,
    /,
    *,
    format: Format,
    to: Path,
    analysis: AnalysisName = None,
    since: Since = None,
) -> int:
    """Write a store's tables or masks for other tools. An edited file is never overwritten.

    Example: `spermflow export results --format xlsx --to for-the-lab`

    Parameters
    ----------
    format
        `parquet`, `csv` and `xlsx` are the tables. `fhir` is a Bundle for each signed sample.
        `crops` is a picture and a mask of each sperm, with a table.
        The others are masks, in a folder per slide.
    to
        The folder to write to.
    """
    from tasks.results.exports.export import export
    from tasks.results.published import open_to_read

    target = export(open_to_read(store, warn, analysis), format, to, since)
    what = "field" if format in ("parsing", "labelme") else "file"
    say(f"Exported {counted(target.n_written, what)} to {to}.")
    if not target.skipped:
        say(f"Cursor: {target.provenance['cursor']}")
    if target.missing_images:
        warn(
            f"Cannot read {listed(sorted(target.missing_images))}. Without the images, other "
            "programs may not show the masks in their place. Put them back, and export again."
        )
    for message in target.skipped:
        warn(f"Not done: {message}")
    return DONE_EXCEPT if target.skipped else DONE
