"""Training the `attention` network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sperm_core.attention.model import load_model
from sperm_core.attention.network import AttentionNetwork
from sperm_core.errors import InputError
from sperm_core.sperm import Sperm
from sperm_core.training.attention.loss import attention_loss
from sperm_core.training.attention.scenes import Scene, box_of, make_scene, random_view

_MASKS_PER_VIEW = 5
_BOX_ERROR = 0.03
_MOST_TRIES = 100


@dataclass(frozen=True)
class AttentionCourse:
    backbone: str = "small"
    batch: int = 2
    crop_px: int = 512
    weights_name: str = "attention.safetensors"

    def network(self, start: Path | None) -> AttentionNetwork:
        return load_model(start, "cpu").network if start else AttentionNetwork(self.backbone)

    def describe(self, network: AttentionNetwork) -> dict[str, str]:
        return {"backbone": network.backbone}

    def example(self, image: np.ndarray, sperm: list[Sperm], um_per_px: float) -> Scene:
        return make_scene(image, sperm, um_per_px)

    def draw_batch(self, examples: list[Scene], rng: np.random.Generator) -> list[np.ndarray]:
        for _ in range(_MOST_TRIES):
            views = [random_view(examples, rng, self.crop_px) for _ in range(self.batch)]
            if any(masks for _, masks in views):
                break
        else:
            raise InputError("Too few of these fields hold a labelled head to train on.")
        true_boxes, rough_boxes, chosen = [], [], []
        for _, masks in views:
            boxes = np.array([box_of(mask) for mask in masks], np.float32).reshape(-1, 4)
            # The same number each time, since a GPU is slow on shapes that it has not seen.
            picks = np.resize(rng.permutation(len(masks)), _MASKS_PER_VIEW if masks else 0)
            # A detector's boxes are not exact, and refinement is there to see beyond them.
            sides = np.tile(boxes[picks, 2:] - boxes[picks, :2], 2)
            errors = np.clip(rng.laplace(0, _BOX_ERROR, sides.shape), -0.25, 0.25)
            true_boxes.append(boxes)
            rough_boxes.append((boxes[picks] + errors * sides).astype(np.float32))
            chosen += [masks[pick] for pick in picks]
        densities = np.stack([density for density, _ in views]).astype(np.float16)
        return [densities, np.stack(chosen), *true_boxes, *rough_boxes]

    def loss(self, network: AttentionNetwork, batch: list[Tensor]) -> Tensor:
        density, masks, *boxes = batch
        density = density.permute(0, 3, 1, 2).to(torch.float32)
        return attention_loss(network, density, boxes[: self.batch], boxes[self.batch :], masks)
