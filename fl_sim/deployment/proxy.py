"""The proxy on the public port, which lets sites reach only the routes that they need.

Flower serves its control routes, which need no login, on the same port as the routes for sites. No
part of a request's path is ever forwarded: it must equal a listed route byte for byte.
"""

import asyncio
import base64
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fl_sim import __version__
from fl_sim.deployment.kits import ServerKit
from fl_sim.deployment.launches import launch_states
from fl_sim.deployment.presence import Presence

KEY_HEADER = "flwr-public-key"
REFUSED_HEADER = "fl-sim-refused"
RELEASE_HEADER = "fl-sim-release"
STATUS_ROUTE = "/v1/fl-sim/news"

# Flower's routes for registering and unregistering a node are deliberately left out.
_FLEET_ROUTES = (
    "/v1/fleet/activate-node",
    "/v1/fleet/deactivate-node",
    "/v1/fleet/send-node-heartbeat",
    "/v1/fleet/pull-messages",
    "/v1/fleet/push-messages",
    "/v1/fleet/get-run",
    "/v1/fleet/get-fab",
    "/v1/fleet/push-object",
    "/v1/fleet/pull-object",
    "/v1/fleet/confirm-message-received",
)
_ROUTES = {route.encode(): route for route in (STATUS_ROUTE, *_FLEET_ROUTES)}
_MAX_BODY_BYTES = 2**25  # Flower cuts arrays into pieces of 5 MB
_HOLD_SECONDS = 25  # a SuperNode gives a request up after 30
_POLL_SECONDS = 2  # between pulls, if the bell file is not touched
_HOP_HEADERS = (
    "host",
    "connection",
    "content-length",
    "content-encoding",
    "transfer-encoding",
    "upgrade",
    "date",
    "server",
)


class ServerStatus(BaseModel):
    """The server's status, which is all that the public port reveals without a signature."""

    release: str
    time: float = 0
    launches: dict[str, str] = {}


def key_header(openssh_public_key: bytes) -> str:
    """Return the header value by which a SuperNode with this key names itself."""
    key = load_ssh_public_key(openssh_public_key)
    return base64.b64encode(
        key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    ).decode()


def fleet_proxy(
    port: int, kit: ServerKit, site_of: Callable[[str], str | None], presence: Presence
) -> ASGIApp:
    """Build the proxy's ASGI app.

    An unknown key is refused before the request's body is read. The SuperLink checks signatures.
    """
    upstream = httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{port}",
        verify=ssl.create_default_context(cafile=kit.authority_file),
        trust_env=False,
        timeout=120,
    )

    async def respond(request: Request) -> Response:
        route = _ROUTES.get(request.scope["raw_path"])
        if route is None or request.method != "POST" or request.scope["query_string"]:
            return Response(status_code=404)
        site = site_of(request.headers.get(KEY_HEADER, ""))
        if not site:
            return Response(status_code=401, headers={REFUSED_HEADER: "key"})
        if route == STATUS_ROUTE:
            presence.note_status_request(site, request.headers.get(RELEASE_HEADER, ""))
            status = ServerStatus(
                release=__version__, launches=launch_states(kit), time=time.time()
            )
            return Response(status.model_dump_json(), media_type="application/json")
        return await forward(request, route, site)

    async def forward(request: Request, route: str, site: str) -> Response:
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > _MAX_BODY_BYTES:
                    return Response(status_code=413)
            sent = [
                (k, v) for k, v in request.headers.raw if k.decode("latin-1") not in _HOP_HEADERS
            ]
            post = partial(upstream.post, route, content=bytes(body), headers=sent)
            if route.endswith("/pull-messages"):
                answer = await _long_poll(post, request, kit.bell_file)
            else:
                answer = await post()
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=503)
        if answer.is_success:
            presence.note_fleet_request(site, route.rpartition("/")[2])
        kept = {key: value for key, value in answer.headers.items() if key not in _HOP_HEADERS}
        return Response(answer.content, answer.status_code, kept)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = await respond(Request(scope, receive))
        await response(scope, receive, send)

    return app


async def _long_poll(
    pull: Callable[[], Awaitable[httpx.Response]], request: Request, bell: Path
) -> httpx.Response:
    """Repeat a pull until it has a message, since an empty one makes a SuperNode sleep for 3 s."""
    started, empty = time.monotonic(), None
    while True:
        modified_at, asked_at = _modified_at(bell), time.monotonic()
        answer = await pull()
        if not answer.is_success:  # perhaps only because its signature has expired by now
            return empty or answer
        if answer.content or asked_at - started > _HOLD_SECONDS:
            return answer
        empty = answer
        while _modified_at(bell) == modified_at and time.monotonic() - asked_at < _POLL_SECONDS:
            await asyncio.sleep(0.02)
        if await request.is_disconnected():  # a message that is pulled for nobody is lost
            return empty


def _modified_at(bell: Path) -> int:
    with suppress(OSError):
        return bell.stat().st_mtime_ns
    return 0
