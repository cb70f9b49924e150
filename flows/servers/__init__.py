"""The Prefect server, and child processes that end with the run."""
