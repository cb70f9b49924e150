"""Sperm morphology from stained-smear micrographs. docs/research/python.md shows how to use it."""

from sperm_core.base.errors import InputError
from spermflow.api import IncompleteWarning, UnfinishedError, open, run, slides

__all__ = ["IncompleteWarning", "InputError", "UnfinishedError", "open", "run", "slides"]
