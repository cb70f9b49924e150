"""The runner on Prefect and Dask, and the life of their servers."""
