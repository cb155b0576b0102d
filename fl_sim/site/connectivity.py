"""A site asks the server for news, and learns the cause if it cannot. Flower tells none apart."""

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
    NEWS_ROUTE,
    REFUSED_HEADER,
    RELEASE_HEADER,
    News,
    key_header,
)
from fl_sim.protocol.messages import require_release
from fl_sim.utils.errors import InputError, RunError

_MOST_SECONDS_AHEAD, _MOST_SECONDS_BEHIND = 5, 300  # Flower refuses signatures beyond these


class UnreachableError(Exception):
    """It may pass by itself."""


class BlockedError(UnreachableError):
    """Somebody must change something, on the site or on the way to the server."""


class Correspondent:
    def __init__(self, kit: SiteKit) -> None:
        self._kit = kit
        try:
            public = load_ssh_private_key(kit.key_file.read_bytes(), None).public_key()
            self._key = key_header(public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
            self._trust = ssl.create_default_context(cafile=kit.authority_file)
        except (ValueError, OSError) as error:
            raise InputError(f"the kit {kit.path} is damaged: {error}. Copy it again.") from error
        self._client: httpx.Client | None = None

    def ask(self) -> News:
        """Raises an UnreachableError, or a RunError if waiting cannot help."""
        address, asked_at = self._kit.address, time.time()
        headers = {KEY_HEADER: self._key, RELEASE_HEADER: __version__}
        try:
            self._client = self._client or httpx.Client(verify=self._trust)
            answer = self._client.post(f"https://{address}{NEWS_ROUTE}", headers=headers)
        except httpx.TransportError as error:
            raise _explained(error, self._kit) from error
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            raise InputError(f"cannot use the proxy in the environment: {error}") from error
        if REFUSED_HEADER in answer.headers:
            raise RunError(
                f"the server at {address} refuses the key of '{self._kit.name}': "
                "it is unknown or revoked."
            )
        if answer.status_code == httpx.codes.NOT_FOUND:
            require_release("0.1")
        if not answer.is_success:
            raise UnreachableError(f"it answers {answer.status_code} {answer.reason_phrase}")
        news = News.model_validate_json(answer.content)
        require_release(news.release)
        _require_clock(asked_at - news.time, news.time - time.time())
        return news

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None


def _require_clock(ahead: float, behind: float) -> None:
    for gap, most, side in (
        (ahead, _MOST_SECONDS_AHEAD, "ahead of"),
        (behind, _MOST_SECONDS_BEHIND, "behind"),
    ):
        if gap >= most:
            raise BlockedError(
                f"this machine's clock is {gap:.0f} s {side} the server's, and Flower allows "
                f"{most} s. Set both clocks by NTP."
            )


def _explained(error: httpx.TransportError, kit: SiteKit) -> Exception:
    text, proxy = str(error), _proxy()
    if isinstance(error, httpx.ProxyError):
        said = f"the proxy {proxy} answers {text}"
        if text.startswith("407"):
            return BlockedError(f"{said}. Set HTTPS_PROXY to http://USER:PASSWORD@{proxy}.")
        if text.startswith("403"):
            return BlockedError(
                f"{said}: it does not let this site reach {kit.address}. Many proxies allow only "
                "port 443; otherwise, ask for that address to be allowed."
            )
        return UnreachableError(said)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        if re.search("not yet valid|expired", text):
            return BlockedError(
                f"by this machine's clock, the server's certificate is out of date: {text}"
            )
        return RunError(
            f"the server at {kit.address} is not the one that this kit's authority certified: "
            f"{text}" + f"\nThe proxy {proxy} must pass TLS on unopened." * bool(proxy)
        )
    either = f", or that of the proxy {proxy}," * bool(proxy)
    if _is_caused_by(error, socket.gaierror):
        return UnreachableError(f"the name {kit.about['host']}{either} does not resolve ({text})")
    if isinstance(error, httpx.TimeoutException):
        return UnreachableError(f"its port{either} is silent, as when a firewall drops the traffic")
    if _is_caused_by(error, ConnectionRefusedError):
        return UnreachableError(f"nothing listens on its port{either.rstrip(',')}")
    return UnreachableError(text or type(error).__name__)


def _is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    while error and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None


def _proxy() -> str:
    """Without its password."""
    proxies = getproxies()
    return re.sub(r"^.*(@|://)", "", proxies.get("https") or proxies.get("all", "")).rstrip("/")
