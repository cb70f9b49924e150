"""Training the `parts` network."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from torch import Tensor

from sperm_core.base.sperm import Sperm
from sperm_core.engines.parts.model import load_model
from sperm_core.engines.parts.network import PartsNetwork
from sperm_core.training.examples import Example, make_example
from sperm_core.training.parts.crops import random_crop
from sperm_core.training.parts.loss import maps_loss


@dataclass(frozen=True)
class PartsRecipe:
    batch: int = 8
    crop_px: int = 128
    weights_name: str = "parts.safetensors"

    def network(self, start: Path | None) -> PartsNetwork:
        return load_model(start, "cpu").network.requires_grad_() if start else PartsNetwork()

    def describe(self, network: PartsNetwork) -> dict[str, str]:
        return {}

    def example(self, image: np.ndarray, sperm: list[Sperm], um_per_px: float) -> Example:
        return make_example(image, sperm, um_per_px)

    def draw_batch(self, examples: list[Example], rng: np.random.Generator) -> list[np.ndarray]:
        """Densities, targets, and where no sperm is near."""
        crops = [random_crop(examples, rng, self.crop_px) for _ in range(self.batch)]
        densities, targets = zip(*crops, strict=True)
        far = [cv2.erode(target[..., 0].copy(), np.ones((9, 9))) > 0.99 for target in targets]
        return [np.stack(arrays) for arrays in (densities, targets, far)]

    def loss(self, network: PartsNetwork, batch: list[Tensor]) -> Tensor:
        density, target, far = batch
        return maps_loss(network(density.permute(0, 3, 1, 2)).float(), target, far)
