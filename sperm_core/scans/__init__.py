"""Whole-slide scans: reading them by region, and choosing the tiles to analyse."""
