from typing import Annotated

from cyclopts import Parameter, validators


def ui(
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 0,
    workspace: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    no_browser: bool = False,
) -> None:
    """Show this machine's runs, past and present, in Prefect's UI, until Ctrl-C.

    Example: `spermflow ui`

    Parameters
    ----------
    port
        On 127.0.0.1. 0 takes any that is free.
    workspace
        Runs are kept in workspace 1. One that starts beside another is kept in 2, and so on.
    no_browser
        Only print the address.
    """
    from spermflow.console.ui import serve_ui

    serve_ui(port, workspace, open_browser=not no_browser)
