"""Keeping other sites in the same browser, and other users of the machine, away from the app.

The key is in the path and not in a cookie, since a browser would send a cookie to every port.
"""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

_OWN_NAMES = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def guard(
    key: str, request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    given = request.scope["path"].removeprefix("/").partition("/")[0]
    host = request.headers.get("host", "")
    # Another site's name may have been made to point at this machine.
    is_own_host = host.partition(":")[0] in _OWN_NAMES
    is_own_page = request.headers.get("origin", f"http://{host}") == f"http://{host}"
    if is_own_host and is_own_page and secrets.compare_digest(given.encode(), key.encode()):
        response = await call_next(request)
    else:
        response = PlainTextResponse("Open the whole address that `spermflow review` printed.", 403)
    response.headers.update(_HEADERS)
    return response
