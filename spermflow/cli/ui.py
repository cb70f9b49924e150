from typing import Annotated

from cyclopts import Parameter, validators

from spermflow.cli import NoBrowser, Port


def ui(
    *,
    port: Port = 0,
    workspace: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    no_browser: NoBrowser = False,
) -> None:
    """Show this machine's runs, past and present, in Prefect's UI, until Ctrl-C.

    Example: `spermflow ui`

    Parameters
    ----------
    workspace
        Runs are kept in workspace 1. One that starts beside another is kept in 2, and so on.
    """
    from spermflow.console.prefect_ui import serve_ui

    serve_ui(port, workspace, open_browser=not no_browser)
