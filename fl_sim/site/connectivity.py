"""A site's status requests to the server. Unlike Flower, they tell why a connection fails."""

import re
import socket
import ssl
import time
from urllib.request import getproxies

import httpx
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_ssh_private_key,
)

from fl_sim import __version__
from fl_sim.deployment.kits import SiteKit
from fl_sim.deployment.proxy import (
    KEY_HEADER,
    REFUSED_HEADER,
    RELEASE_HEADER,
    STATUS_ROUTE,
    ServerStatus,
    key_header,
)
from fl_sim.protocol.messages import require_release
from fl_sim.utils.errors import InputError, RunError

_MAX_SECONDS_AHEAD, _MAX_SECONDS_BEHIND = 5, 300  # Flower refuses signatures beyond these


class UnreachableError(Exception):
    """The server cannot be reached, for a reason that may pass by itself."""


class BlockedError(UnreachableError):
    """The server cannot be reached until somebody changes the site or the network."""


class StatusClient:
    """An HTTPS client for the status route of the server's proxy."""

    def __init__(self, kit: SiteKit) -> None:
        self._kit = kit
        try:
            public = load_ssh_private_key(kit.key_file.read_bytes(), None).public_key()
            self._key = key_header(public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
            self._ssl_context = ssl.create_default_context(cafile=kit.authority_file)
        except (ValueError, OSError) as error:
            raise InputError(f"the kit {kit.path} is damaged: {error}. Copy it again.") from error
        self._client: httpx.Client | None = None

    def fetch_status(self) -> ServerStatus:
        """Return the server's status.

        Raise an UnreachableError if that fails, or a RunError if waiting cannot help.
        """
        address, asked_at = self._kit.address, time.time()
        headers = {KEY_HEADER: self._key, RELEASE_HEADER: __version__}
        try:
            self._client = self._client or httpx.Client(verify=self._ssl_context)
            response = self._client.post(f"https://{address}{STATUS_ROUTE}", headers=headers)
        except httpx.TransportError as error:
            raise _diagnose(error, self._kit) from error
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            raise InputError(f"cannot use the proxy in the environment: {error}") from error
        if REFUSED_HEADER in response.headers:
            raise RunError(
                f"the server at {address} refuses the key of '{self._kit.name}': "
                "it is unknown or revoked."
            )
        if response.status_code == httpx.codes.NOT_FOUND:
            require_release("0.1")  # that release has no status route
        if not response.is_success:
            raise UnreachableError(f"it answers {response.status_code} {response.reason_phrase}")
        status = ServerStatus.model_validate_json(response.content)
        require_release(status.release)
        _require_clock(asked_at - status.time, status.time - time.time())
        return status

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None


def _require_clock(ahead: float, behind: float) -> None:
    for gap, limit, direction in (
        (ahead, _MAX_SECONDS_AHEAD, "ahead of"),
        (behind, _MAX_SECONDS_BEHIND, "behind"),
    ):
        if gap >= limit:
            raise BlockedError(
                f"this machine's clock is {gap:.0f} s {direction} the server's, and Flower allows "
                f"{limit} s. Set both clocks by NTP."
            )


def _diagnose(error: httpx.TransportError, kit: SiteKit) -> Exception:
    """Turn a transport error into one that names its likely cause."""
    text, proxy = str(error), _proxy_address()
    if isinstance(error, httpx.ProxyError):
        return _proxy_error(text, proxy, kit)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return _certificate_error(text, proxy, kit)
    or_proxy = f", or that of the proxy {proxy}," if proxy else ""
    if _is_caused_by(error, socket.gaierror):
        return UnreachableError(f"the name {kit.info['host']}{or_proxy} does not resolve ({text})")
    if isinstance(error, httpx.TimeoutException):
        return UnreachableError(
            f"its port{or_proxy} is silent, as when a firewall drops the traffic"
        )
    if _is_caused_by(error, ConnectionRefusedError):
        return UnreachableError(f"nothing listens on its port{or_proxy.rstrip(',')}")
    return UnreachableError(text or type(error).__name__)


def _proxy_error(text: str, proxy: str, kit: SiteKit) -> UnreachableError:
    message = f"the proxy {proxy} answers {text}"
    if text.startswith("407"):
        return BlockedError(f"{message}. Set HTTPS_PROXY to http://USER:PASSWORD@{proxy}.")
    if text.startswith("403"):
        return BlockedError(
            f"{message}: it does not let this site reach {kit.address}. Many proxies allow only "
            "port 443; otherwise, ask for that address to be allowed."
        )
    return UnreachableError(message)


def _certificate_error(text: str, proxy: str, kit: SiteKit) -> Exception:
    if re.search("not yet valid|expired", text):
        return BlockedError(
            f"by this machine's clock, the server's certificate is out of date: {text}"
        )
    message = (
        f"the server at {kit.address} is not the one that this kit's authority certified: {text}"
    )
    if proxy:
        message += f"\nThe proxy {proxy} must pass TLS on unopened."
    return RunError(message)


def _is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    while error and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def _proxy_address() -> str:
    """Return the address of the environment's HTTPS proxy, without its password."""
    proxies = getproxies()
    return re.sub(r"^.*(@|://)", "", proxies.get("https") or proxies.get("all", "")).rstrip("/")
