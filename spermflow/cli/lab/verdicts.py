import json
from collections import Counter
from typing import TYPE_CHECKING

from sperm_core.base.errors import InputError
from sperm_core.base.wording import counted
from spermflow.cli import Json, StorePath
from spermflow.console.terminal import say, warn
from tasks.errors import DONE, DONE_EXCEPT

if TYPE_CHECKING:
    from tasks.review.judged import Judged
    from tasks.review.verdict_file import Added


def verdicts(
    store: StorePath,
    /,
    *,
    add: str | None = None,
    blind: bool = False,
    as_json: Json = False,
) -> int:
    """Add people's verdicts from a sheet, or list those that the store has.

    Example: `spermflow verdicts results --add checked.xlsx`

    Parameters
    ----------
    add
        A CSV or xlsx file with the columns `slide_id`, `field_id`, `x_px` and `y_px` or
        `sperm_id`, `verdict`, `reader`, and if you like `defects`.
    blind
        They are blind readings of a random sample. These change no result, and feed `agreement`
        and `calibrate`.
    as_json
        Without `--add`: print every verdict in force.
    """
    from tasks.results.published import open_to_read
    from tasks.review.judged import read_judged
    from tasks.review.verdict_file import add_sheet
    from tasks.storage.locations import check_reach, parse_location
    from tasks.store.people.verdicts import Kind
    from tasks.store.store import open_store

    if add is not None and as_json:
        raise InputError("--json lists the store's verdicts. Leave it out with --add.")
    kind: Kind = "blind" if blind else "overruling"
    noun = "blind reading" if blind else "verdict"
    if add is not None:
        sheet = parse_location(add)
        check_reach(sheet)
        return _show_added(add_sheet(open_store(store), sheet, kind), noun)
    judged = read_judged(open_to_read(store, warn), kind)
    if as_json:
        _print_json(judged)
    else:
        _show_counts(judged, noun)
    return DONE


def _show_added(added: "Added", noun: str) -> int:
    known = f" The store had {added.n_known} already." if added.n_known else ""
    say(f"Added {counted(added.n_new, noun)}.{known}")
    if added.n_not_counted:
        warn(
            f"Of these, {added.n_not_counted} are on sperm that are not graded, such as free heads "
            "or those cut by the border. They are kept, and count if the sperm is graded later."
        )
    if added.left_out:
        warn(f"Left out {counted(len(added.left_out), 'row')}:")
    for number, why in added.left_out:
        warn(f"  row {number}: {why}.")
    return DONE_EXCEPT if added.left_out else DONE


def _show_counts(judged: "Judged", noun: str) -> None:
    readers = Counter(reader for sperm in judged.sperm for reader in sperm.verdicts)
    for reader, count in sorted(readers.items()):
        say(f"{reader}: {counted(count, noun)}")
    if not readers:
        say(f"No sperm has a {noun}. Give some with `spermflow review`, or with --add.")
    if judged.unmatched:
        warn("These are kept, but the current analysis does not find their sperm:")
    for lost in judged.unmatched:
        where = f"{lost.slide_id}/{lost.field_id}" if lost.slide_id else "an image that is gone"
        verdict = lost.verdict
        warn(
            f"  {where}, x {verdict.x_px:.0f}, y {verdict.y_px:.0f}: {verdict.verdict}, by "
            f"{verdict.reader} on {verdict.at[:10]}"
        )


def _print_json(judged: "Judged") -> None:
    columns = {"image", "x_px", "y_px", "verdict", "defects", "reader", "at"}
    matched = [
        {name: sperm.row[name] for name in ("slide_id", "field_id", "sperm_id")}
        | verdict.model_dump(include=columns)
        for sperm in judged.sperm
        for verdict in sperm.verdicts.values()
    ]
    unmatched = [
        {"slide_id": lost.slide_id, "field_id": lost.field_id}
        | lost.verdict.model_dump(include=columns)
        for lost in judged.unmatched
    ]
    print(json.dumps({"verdicts": matched, "unmatched": unmatched}))
