"""The `parts` engine: a network maps a field's parts, and learned joins trace the tails."""

from pathlib import Path

SHIPPED_WEIGHTS = Path(__file__).parent / "weights" / "parts.safetensors"
