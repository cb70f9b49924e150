from spermflow.cli import StorePath
from spermflow.console.terminal import say, warn


def sign(store: StorePath, sample: str, /, *, by: str, reason: str | None = None) -> None:
    """Freeze a sample's result under your name. Signing it again is an amendment.

    Example: `spermflow sign results p17 --by "Ana Silva"`

    Parameters
    ----------
    sample
        Its `sample_id`.
    by
        Your name. It is only typed, and proves nothing.
    reason
        Needed for an amendment, too few sperm, replicates that do not agree, or a missing slide.
    """
    from spermflow.report.templating import percent
    from tasks.review.sign import sign
    from tasks.store.store import open_store

    signature = sign(open_store(store), sample, by, reason, on_wait=warn)
    row, verb = signature.sample, "Signed" if signature.number == 1 else "Amended"
    say(
        f"{verb} {row['sample_id']}: {percent(row['percent_normal'])}% normal forms, "
        f"{row['n_normal']} of {row['n_assessed']} sperm."
    )
