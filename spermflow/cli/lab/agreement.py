import json
from typing import TYPE_CHECKING

from sperm_core.base.wording import counted
from spermflow.cli import Json, StorePath
from spermflow.console.terminal import say, warn

if TYPE_CHECKING:
    from sperm_core.metrics.agreement import Agreement


def agreement(store: StorePath, /, *, analysis: str | None = None, as_json: Json = False) -> None:
    """Show how well the blind readers and the engine agree on normal or not, two by two.

    Example: `spermflow agreement results`

    Parameters
    ----------
    analysis
        The name or id of the analysis whose verdicts are the engine's. By default the current one.
    as_json
        Print the result as JSON.
    """
    from tasks.results.published import open_to_read
    from tasks.review.judged import FLATTERED, read_judged

    judged = read_judged(open_to_read(store, warn, analysis), "blind")
    pairs = list(judged.pairs())
    if as_json:
        rows = [{"a": a, "b": b, **vars(pair)} for a, b, pair in pairs]
        print(json.dumps({"pairs": rows, "n_unmatched": len(judged.unmatched)}))
    else:
        for a, b, pair in pairs:
            say(f"{a} and {b}, on {pair.n} sperm:\n  {in_words(pair)}\n  {judged.compared(a, b)}")
    if not pairs:
        warn(
            "There are no blind readings to compare. Make some with `spermflow review`, or add "
            "them with `spermflow verdicts --add FILE --blind`."
        )
    if judged.is_calibrated:
        warn(FLATTERED)
    if judged.unmatched:
        warn(
            f"Left out {counted(len(judged.unmatched), 'reading')} of sperm that are no longer "
            "found. `spermflow verdicts --blind` lists them."
        )


def in_words(pair: "Agreement") -> str:
    kappa = (
        "κ is undefined, since every verdict is the same"
        if pair.kappa is None
        else f"κ {pair.kappa:.2f} (95% interval {pair.kappa_low:.2f} to {pair.kappa_high:.2f})"
    )
    return (
        f"{kappa}. Normal forms {pair.percent_normal_a:.1f}% against {pair.percent_normal_b:.1f}%: "
        f"bias {pair.bias:+.1f} points ({pair.bias_low:+.1f} to {pair.bias_high:+.1f})."
    )
