from pathlib import Path


def demo(*, out: Path = Path("spermflow-demo")) -> int:
    """Analyse two synthetic slides, and compare the results with what was drawn.

    Example: `spermflow demo --out demo-store`

    Parameters
    ----------
    out
        The store to make.
    """
    from spermflow.demo import run_demo

    return run_demo(out)
