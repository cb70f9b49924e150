import json
import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sperm_core.base.errors import InputError
from sperm_core.base.wording import listed
from spermflow.cli import Json, StorePath
from spermflow.cli.lab.agreement import in_words
from spermflow.console.terminal import say, warn


def calibrate(
    store: StorePath,
    /,
    *,
    to: Path,
    reader: Annotated[tuple[str, ...], Parameter(negative="")] = (),
    as_json: Json = False,
) -> None:
    """Fit the grade of head and neck to your lab's blind readings.

    Example: `spermflow calibrate results --to our-lab.json`

    Parameters
    ----------
    to
        The file to write. Give it to `spermflow run` as `--set grade.calibration=FILE`.
    reader
        Whose readings count. Give it once for each. It is needed if several people have read.
    as_json
        Print the result as JSON.
    """
    from sperm_core.grade.calibration import read_calibration
    from tasks.results.published import open_to_read
    from tasks.review.calibrate import calibrate
    from tasks.storage.locations import local_only

    try:
        earlier = read_calibration(to) if local_only(to, "--to").exists() else None
    except InputError:
        raise InputError("--to must be a new local file or an earlier calibration.") from None
    result = calibrate(open_to_read(store, warn), reader)
    fitted, before, after = result.calibration, result.before, result.after
    if earlier and earlier.id != fitted.id:
        kept = to.replace(to.with_stem(f"{to.stem}-{earlier.id}"))
        warn(f"The earlier calibration is kept as {kept}.")
    to.parent.mkdir(parents=True, exist_ok=True)
    to.write_text(f"{fitted.model_dump_json()}\n", "utf-8")

    if as_json:
        about = fitted.model_dump(include={"n_sperm", "n_normal", "rules_off"})
        about |= {"calibration_id": fitted.id, "n_left_out": result.n_left_out}
        about |= {"readers": result.readers}
        print(json.dumps(about | {"before": vars(before), "after": vars(after)}))
    else:
        say(f"Calibration {fitted.id}, from {fitted.n_sperm} sperm, {fitted.n_normal} normal.")
        say(f"Read by {listed(result.readers, 20)}.")
        if result.n_left_out:
            say(f"Left out: {result.n_left_out} that are not assessed, not sperm or not found.")
        say(f"The engine against your readers, with no calibration:\n  {in_words(before)}")
        say(f"With this one, by cross-validation:\n  {in_words(after)}")
        if fitted.rules_off:
            say(f"Your readers do not go by these limits: {', '.join(fitted.rules_off)}.")
        setting = shlex.quote(f"grade.calibration={to}")
        say(f"To use it, repeat your `spermflow run` with: --set {setting} --replace")
    if (after.kappa or 0) < (before.kappa or 0):
        warn("It agrees with your readers less well than the default grade does.")
