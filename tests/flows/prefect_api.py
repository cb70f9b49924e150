"""Reading what a Prefect server has recorded, as its UI does."""

import os

import httpx


def post(path, body, environment=os.environ):
    login = tuple(environment["PREFECT_API_AUTH_STRING"].split(":"))
    url = f"{environment['PREFECT_API_URL']}/{path}"
    return httpx.post(url, json=body, auth=login, timeout=60).raise_for_status().json()


def ask(what, environment=os.environ, **filters):
    return post(f"{what}/filter", filters, environment)


def of_run(run_id):
    return {"name": {"any_": [run_id]}}


def flow_states(run_id, environment=os.environ):
    return [one["state_name"] for one in ask("flow_runs", environment, flow_runs=of_run(run_id))]


def task_states(run_id, environment=os.environ):
    """Sorted pairs of stage and state."""
    tasks = ask("task_runs", environment, flow_runs=of_run(run_id))
    return sorted((one["name"].split("-")[0], one["state_name"]) for one in tasks)
