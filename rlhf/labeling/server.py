"""The web server for the labelling page. It listens on the loopback address only."""

import json
import math
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rlhf.console import say
from rlhf.errors import UserError
from rlhf.labeling.queue import LabelQueue

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 4096
PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/text.js": ("text.js", "text/javascript"),
}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Endpoint = Callable[[Request], Awaitable[Response]]


def listen(port: int) -> socket.socket:
    """Bind the port, which callers do before any slow work. Port 0 picks any free one."""
    if not 0 <= port <= 65535:
        raise UserError(f"port is {port}; give 1 to 65535, or 0 for any free port.")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from error


def serve(queue: LabelQueue, listener: socket.socket) -> None:
    app = make_app(queue)
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run(sockets=[listener])


def make_app(queue: LabelQueue) -> Starlette:
    actions: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
        "next": lambda body: queue.next(_text(body, "name")),
        "vote": lambda body: queue.vote(
            _text(body, "name"), _text(body, "pair"), _text(body, "choice"), _seconds(body)
        ),
        "undo": lambda body: queue.undo(_text(body, "name"), _text(body, "pair")),
        "revisit": lambda body: queue.revisit(_text(body, "name")),
    }
    routes = [Route(path, _file(*entry)) for path, entry in PAGE.items()]
    serials: dict[str, int] = {}
    routes += [Route(f"/api/{name}", _api(action, serials), methods=["POST"]) for name, action in actions.items()]
    # Checking the Host header prevents DNS rebinding. Any port is allowed, for SSH tunnels.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"], www_redirect=False)
    return Starlette(routes=routes, middleware=[hosts], max_body_size=MAX_REQUEST_BYTES)


def _file(name: str, media_type: str) -> Endpoint:
    content = files("rlhf.labeling").joinpath("page", name).read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=media_type)

    return endpoint


def _api(action: Callable[[dict[str, Any]], dict[str, Any]], serials: dict[str, int]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        origin = f"http://{request.headers['host']}"
        if request.headers.get("origin", origin) != origin:
            return _json({"error": "Only the labelling page itself may call this server."}, 403)
        # Another site cannot send this content type without a CORS preflight, which this server never approves.
        if request.headers.get("content-type", "").partition(";")[0] != "application/json":
            return _json({"error": "Send application/json."}, 415)
        try:
            body = await request.json()
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return _json({"error": "Send a JSON object."}, 400)
        if _is_stale(body, serials):
            return _json({"error": "Not saved: this page has sent a later request since."}, 409)
        try:
            return _json(action(body))  # this blocks the event loop on purpose, so that two votes cannot interleave
        except UserError as error:
            return _json({"error": str(error)}, 400)
        except OSError as error:
            say(f"Could not save an answer: {error}", "red")
            return _json({"error": f"Not saved: {error.strerror}. Fix that, then try again."}, 500)

    return endpoint


def _is_stale(body: dict[str, Any], serials: dict[str, int]) -> bool:
    """Whether the tab has since sent a newer request. A stalled tunnel can deliver a timed-out request late."""
    tab, serial = body.get("tab"), body.get("serial")
    if not (isinstance(tab, str) and isinstance(serial, int)):
        return False
    serials[tab] = max(serial, serials.get(tab, serial))
    return serial < serials[tab]


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, HEADERS, "application/json")


def _text(body: dict[str, Any], key: str) -> str:
    if not isinstance(value := body.get(key), str):
        raise UserError(f"The request needs its {key}, as text.")
    return value


def _seconds(body: dict[str, Any]) -> float:
    seconds = body.get("seconds", 0)
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise UserError("The request's seconds must be a number, 0 or more.")
    return seconds
