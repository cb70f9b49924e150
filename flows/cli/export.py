from pathlib import Path
from typing import Literal

from flows.exit_status import DONE, DONE_EXCEPT
from flows.terminal import counted, say, warn
from sperm_core.errors import InputError


def export(store: Path, /, *, format: Literal["parsing", "labelme"], to: Path) -> int:
    """Write a store's masks as label files. A file that someone edited is never overwritten.

    Example: `spermflow export results --format labelme --to corrections`

    Parameters
    ----------
    store
        The folder that `--out` named.
    format
        `parsing` is one PNG per sperm. `labelme` is one file of polygons per field.
    to
        Each slide gets a folder in here.
    """
    from tasks.export_masks import export_masks
    from tasks.store.store import cause, open_store

    source = open_store(store)
    try:
        to.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {to}: {cause(error)}. Give --to another folder.") from error
    done = export_masks(source, format, to)
    say(f"{to} holds the masks of {counted(done.n_fields, 'field')}.")
    for message in done.skipped:
        warn(f"Not done: {message}")
    return DONE_EXCEPT if done.skipped else DONE
