"""The public port. Flower serves its control routes, which need no login, beside those for sites.

Nothing of a request's path is ever forwarded: it must equal a listed route byte for byte.
"""

import base64
import ssl
from collections.abc import Callable
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

KEY_HEADER = "flwr-public-key"
REFUSED_HEADER = "fl-sim-refused"
ACTIVATE_ROUTE = "/v1/fleet/activate-node"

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


def key_header(openssh_public_key: bytes) -> str:
    """How a SuperNode with this key names itself in every request."""
    key = load_ssh_public_key(openssh_public_key)
    return base64.b64encode(
        key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    ).decode()


def fleet_proxy(port: int, authority: Path, admits: Callable[[str], bool]) -> ASGIApp:
    """Strangers are turned away before their request is read. The SuperLink checks signatures."""
    upstream = httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{port}",
        verify=ssl.create_default_context(cafile=authority),
        trust_env=False,
        timeout=120,
    )

    async def respond(request: Request) -> Response:
        route = _ROUTES.get(request.scope["raw_path"])
        if route is None or request.method != "POST" or request.scope["query_string"]:
            return Response(status_code=404)
        if not admits(request.headers.get(KEY_HEADER, "")):
            return Response(status_code=401, headers={REFUSED_HEADER: "key"})
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > _MOST_BODY_BYTES:
                    return Response(status_code=413)
            sent = [
                (k, v) for k, v in request.headers.raw if k.decode("latin-1") not in _HOP_HEADERS
            ]
            answer = await upstream.post(route, content=bytes(body), headers=sent)
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=503)
        kept = {key: value for key, value in answer.headers.items() if key not in _HOP_HEADERS}
        return Response(answer.content, answer.status_code, kept)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (await respond(Request(scope, receive)))(scope, receive, send)

    return app
