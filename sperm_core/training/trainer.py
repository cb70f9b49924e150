"""The training loop: seeded, and resumable to the same weights."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from sperm_core.errors import InputError
from sperm_core.segment.model import choose_device, load_model, save_model
from sperm_core.segment.network import PartsNetwork
from sperm_core.synthetic import random_smear
from sperm_core.synthetic.clutter import CLUTTER, draw_clutter
from sperm_core.training.crops import random_crop
from sperm_core.training.dataset import (
    LabelledFields,
    content_digest,
    is_held_out,
    labelled_fields,
    read_field,
)
from sperm_core.training.examples import MODEL_UM_PER_PX, Example, make_example
from sperm_core.training.loss import maps_loss
from sperm_core.training.optimiser import Optimiser

CHECKPOINT, WEIGHTS = "checkpoint.safetensors", "parts.safetensors"
_BATCH = 8
_CHECKPOINT_STEPS = 100
_WARM_UP_STEPS = 50
_COOL_DOWN_SHARE = 0.4
_FINE_TUNING_RATE = 0.15
_REAL_PER_SYNTHETIC = 16


@dataclass(frozen=True)
class Recipe:
    """What a run must share with a checkpoint to resume from it."""

    data_digest: str
    um_per_px: float
    seed: int
    start_digest: str | None


def train(
    data: Path,
    out: Path,
    um_per_px: float,
    steps: int,
    seed: int = 0,
    device: str = "auto",
    start: Path | None = None,
) -> Iterator[tuple[int, float]]:
    """Yield each step's number and loss. Keeps a checkpoint and the weights so far in `out`.

    With `start`, fine-tune those weights.
    """
    files = labelled_fields(data)
    files = {image: masks for image, masks in files.items() if not is_held_out(image.stem)} or files
    where = choose_device(device)
    torch.manual_seed(seed)
    network = load_model(start, device).network if start else PartsNetwork()
    network.train().requires_grad_()
    network.to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    start_digest = content_digest({start: []}) if start else None
    recipe = Recipe(content_digest(files), um_per_px, seed, start_digest)
    optimiser = Optimiser(network)
    state = {**network.state_dict(), **optimiser.state}
    out.mkdir(parents=True, exist_ok=True)
    done = _resume(out / CHECKPOINT, state, recipe)
    if done >= steps:
        return

    examples = _examples(files, um_per_px)
    peak_rate = _FINE_TUNING_RATE if start else 1
    for step in range(done + 1, steps + 1):
        density, target, far = (array.to(where) for array in _batch(examples, seed, step))
        loss = maps_loss(network(density.permute(0, 3, 1, 2)), target, far)
        loss.backward()
        cooling = (steps - step + 1) / (_COOL_DOWN_SHARE * steps)
        optimiser.step(step, rate=peak_rate * min(step / _WARM_UP_STEPS, 1, cooling))
        if step % _CHECKPOINT_STEPS == 0 or step == steps:
            provenance = {"steps": step, "seed": seed, "n_fields": len(files)}
            save_model(network, MODEL_UM_PER_PX, provenance, out / "partial")
            (out / "partial").replace(out / WEIGHTS)
            tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
            progress = {"step": str(step), "recipe": json.dumps(asdict(recipe))}
            save_file(tensors, out / "partial", progress)
            (out / "partial").replace(out / CHECKPOINT)
        yield step, loss.item()


def _examples(files: LabelledFields, um_per_px: float) -> list[Example]:
    """The labelled fields, and a few drawn ones that teach what is not a sperm."""
    examples = [make_example(*read_field(*field), um_per_px) for field in files.items()]
    for number in range(len(examples) // _REAL_PER_SYNTHETIC):
        smear = random_smear(10_000 + number, n_sperm=8, n_clumps=10)
        examples.append(make_example(smear.image, smear.sperm, smear.um_per_px))
        if number % 2:
            clutter = draw_clutter(("noise", *CLUTTER)[number // 2 % 4], 10_000 + number)
            examples.append(make_example(clutter, [], MODEL_UM_PER_PX))
    return examples


def _resume(checkpoint: Path, state: dict[str, torch.Tensor], recipe: Recipe) -> int:
    """Load a checkpoint into `state`, if there is one, and say how many steps it has done."""
    if not checkpoint.exists():
        return 0
    with safe_open(checkpoint, "pt") as file:
        if json.loads(file.metadata()["recipe"]) != asdict(recipe):
            raise InputError(
                f"{checkpoint.parent} holds a training run with other data, other starting "
                "weights, another pixel size or another seed. Choose a new --out."
            )
        for name, tensor in state.items():
            tensor.copy_(file.get_tensor(name))
        return int(file.metadata()["step"])


def _batch(examples: list[Example], seed: int, step: int) -> list[torch.Tensor]:
    """Densities, targets, and where no sperm is near. Seeded by the step, so resuming is exact."""
    rng = np.random.default_rng([seed, step])
    densities, targets = zip(*(random_crop(examples, rng) for _ in range(_BATCH)), strict=True)
    far = [cv2.erode(target[..., 0].copy(), np.ones((9, 9))) > 0.99 for target in targets]
    return [torch.from_numpy(np.stack(arrays)) for arrays in (densities, targets, far)]
