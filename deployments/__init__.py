"""Prefect deployments: a scheduled sweep of configured sources, and a batch on demand."""
