"""Orchestration: the Prefect flow, the local server and cluster, and the command line."""
