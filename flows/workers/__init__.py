"""Handing fields to Dask workers: which workers may take them, and for how long."""
