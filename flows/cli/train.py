from pathlib import Path
from statistics import fmean
from typing import Annotated

from cyclopts import Parameter, validators
from rich.progress import Progress

from flows.cli.run import Device
from flows.terminal import messages, say

_STEPS, _FINE_TUNING_STEPS = 14_200, 1_000
_STEPS_PER_LINE = 500


def train(
    data: Path,
    /,
    *,
    out: Path,
    um_per_px: float | None = None,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    steps: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    device: Device = "auto",
) -> None:
    """Train the `parts` network. The same command resumes a run that was stopped.

    Example: `spermflow train data/parsing/train --out model --um-per-px 0.053`

    Parameters
    ----------
    data
        A folder of LabelMe files, or one with `images/` and their masks in `parsing/`.
    out
        A folder for the checkpoint and the weights.
    um_per_px
        The size of a pixel of those images, in µm. Required.
    start
        Fine-tune these weights: a file, or `shipped`.
    steps
        How many batches to train on. By default 14200, or 1000 with `--from`.
    seed
        Fixes the initial weights and every crop.
    device
        Where to train.
    """
    from sperm_core.pixel_size import checked_um_per_px

    um_per_px = checked_um_per_px(um_per_px)

    from sperm_core.segment.settings import SHIPPED_WEIGHTS
    from sperm_core.training import trainer

    weights = SHIPPED_WEIGHTS if start == "shipped" else Path(start) if start else None
    steps = steps or (_FINE_TUNING_STEPS if weights else _STEPS)
    losses = []
    with Progress(console=messages, refresh_per_second=1, redirect_stdout=False) as progress:
        bar = progress.add_task("Reading labels", total=steps)
        for step, loss in trainer.train(data, out, um_per_px, steps, seed, device, weights):
            losses.append(loss)
            progress.update(bar, completed=step, description="Training")
            if step % _STEPS_PER_LINE == 0:
                messages.print(f"step {step}: mean loss {fmean(losses[-_STEPS_PER_LINE:]):.3f}")
    say(f"Use the weights with --set segment.weights={out / trainer.WEIGHTS}")
