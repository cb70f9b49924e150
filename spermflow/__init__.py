"""Sperm morphology from stained-smear micrographs."""
