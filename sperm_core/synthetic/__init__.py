"""Synthetic smears whose geometry is known exactly, for the demo, the tests and training."""

from sperm_core.synthetic.geometry import SpermGeometry, random_geometry
from sperm_core.synthetic.smear import Smear, draw_smear, random_smear

__all__ = ["Smear", "SpermGeometry", "draw_smear", "random_geometry", "random_smear"]
