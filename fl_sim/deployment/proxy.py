"""The public port. Flower serves its control routes, which need no login, beside those for sites.

Nothing of a request's path is ever forwarded: it must equal a listed route byte for byte.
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
from fl_sim.deployment.launches import standings
from fl_sim.deployment.presence import Presence

KEY_HEADER = "flwr-public-key"
REFUSED_HEADER = "fl-sim-refused"
RELEASE_HEADER = "fl-sim-release"
NEWS_ROUTE = "/v1/fl-sim/news"

# Flower's routes for registering and unregistering a node are left out too.
_ROUTES = {
    route.encode(): route
    for name in (
        "activate-node",
        "deactivate-node",
        "send-node-heartbeat",
        "pull-messages",
        "push-messages",
        "get-run",
        "get-fab",
        "push-object",
        "pull-object",
        "confirm-message-received",
    )
    for route in [f"/v1/fleet/{name}"]
}
_MOST_BODY_BYTES = 2**25  # Flower cuts arrays into pieces of 5 MB
_HOLD_SECONDS = 25  # a SuperNode gives a request up after 30
_UNBIDDEN_SECONDS = 2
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


class News(BaseModel):
    """All that the public port tells without a signature."""

    release: str
    time: float = 0
    launches: dict[str, str] = {}


def key_header(openssh_public_key: bytes) -> str:
    """How a SuperNode with this key names itself in every request."""
    key = load_ssh_public_key(openssh_public_key)
    return base64.b64encode(
        key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    ).decode()


def fleet_proxy(
    port: int, kit: ServerKit, site_of: Callable[[str], str | None], presence: Presence
) -> ASGIApp:
    """Strangers are turned away before their request is read. The SuperLink checks signatures."""
    upstream = httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{port}",
        verify=ssl.create_default_context(cafile=kit.authority_file),
        trust_env=False,
        timeout=120,
    )

    async def respond(request: Request) -> Response:
        path = request.scope["raw_path"]
        route = NEWS_ROUTE if path == NEWS_ROUTE.encode() else _ROUTES.get(path)
        if route is None or request.method != "POST" or request.scope["query_string"]:
            return Response(status_code=404)
        if not (site := site_of(request.headers.get(KEY_HEADER, ""))):
            return Response(status_code=401, headers={REFUSED_HEADER: "key"})
        if route == NEWS_ROUTE:
            presence.asks_for_news(site, request.headers.get(RELEASE_HEADER, ""))
            news = News(release=__version__, launches=standings(kit), time=time.time())
            return Response(news.model_dump_json(), media_type="application/json")
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > _MOST_BODY_BYTES:
                    return Response(status_code=413)
            sent = [
                (k, v) for k, v in request.headers.raw if k.decode("latin-1") not in _HOP_HEADERS
            ]
            forward = partial(upstream.post, route, content=bytes(body), headers=sent)
            is_pull = route.endswith("/pull-messages")
            answer = await (_held(forward, request, kit.bell_file) if is_pull else forward())
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=503)
        if answer.is_success:
            presence.was_answered(site, route.rpartition("/")[2])
        kept = {key: value for key, value in answer.headers.items() if key not in _HOP_HEADERS}
        return Response(answer.content, answer.status_code, kept)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (await respond(Request(scope, receive)))(scope, receive, send)

    return app


async def _held(
    pull: Callable[[], Awaitable[httpx.Response]], request: Request, bell: Path
) -> httpx.Response:
    """Until there is a message: a SuperNode sleeps for three seconds after an empty answer."""
    started, empty = time.monotonic(), None
    while True:
        rung, asked_at = _last_rung(bell), time.monotonic()
        answer = await pull()
        if not answer.is_success:  # perhaps only since its signature has aged meanwhile
            return empty or answer
        if answer.content or asked_at - started > _HOLD_SECONDS:
            return answer
        empty = answer
        while _last_rung(bell) == rung and time.monotonic() - asked_at < _UNBIDDEN_SECONDS:
            await asyncio.sleep(0.02)
        if await request.is_disconnected():  # a message that is pulled for nobody is lost
            return empty


def _last_rung(bell: Path) -> int:
    with suppress(OSError):
        return bell.stat().st_mtime_ns
    return 0
