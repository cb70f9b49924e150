"""The `attention` engine: the network of Chen et al. (2024), section III-A."""

from pathlib import Path

SHIPPED_WEIGHTS = Path(__file__).parent / "weights" / "attention.safetensors"
