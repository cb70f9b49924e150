"""The Prefect server and Dask cluster that a run starts for itself, on loopback."""
