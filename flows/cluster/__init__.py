"""The Dask cluster: starting one, checking its workers, and handing fields to them."""
