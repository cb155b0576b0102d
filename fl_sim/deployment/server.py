"""`fl-sim serve`: Flower's SuperLink on loopback, and the proxy on the public port."""

import json
import logging
import os
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

import uvicorn

from fl_sim.deployment.kits import ServerKit
from fl_sim.deployment.presence import Presence
from fl_sim.deployment.proxy import fleet_proxy, key_header
from fl_sim.engines.flower import CONNECTION, write_connection
from fl_sim.engines.processes import Supervised, free_port, is_listening
from fl_sim.io.files import write_json
from fl_sim.io.locks import exclusive
from fl_sim.utils.errors import InputError, RunError

log = logging.getLogger("fl_sim")


class Registry:
    """Keeps the SuperLink's nodes equal to the kit's sites, so a change needs no restart."""

    def __init__(self, kit: ServerKit, link: Supervised, port: int) -> None:
        self._kit, self._link, self._port = kit, link, port
        self.presence = Presence()
        self._admitted: dict[str, str] = {}
        self._written: object = None
        self._nodes: dict[tuple[str, str], int] = {}

    def site_of(self, key: str) -> str | None:
        return self._admitted.get(key)

    def follow_kit(self) -> None:
        wanted = set()
        for site in self._kit.sites():
            with suppress(FileNotFoundError):  # revoked this instant
                wanted.add((site, key_header(self._kit.public_key_file(site).read_bytes())))
        self._admitted = {key: site for site, key in wanted}
        for site, key in set(self._nodes) - wanted:
            self._flower("unregister", str(self._nodes.pop((site, key))))
            log.info("revoked the site %s", site)
        for site, key in sorted(wanted - set(self._nodes)):
            self._nodes[site, key] = int(
                self._flower("register", str(self._kit.public_key_file(site)))["node-id"]
            )
            log.info("admitted the site %s", site)
        nodes = {site: node for (site, _), node in self._nodes.items()}
        connected = self.presence.connected()
        serving = {"pid": os.getpid(), "port": self._port, "nodes": nodes, "connected": connected}
        if serving != self._written or not self._kit.serving_file.exists():
            write_json(self._kit.serving_file, serving)
            self._written = serving

    def _flower(self, verb: str, subject: str) -> dict[str, str]:
        answer: dict[str, str] = json.loads(
            self._link.call(["flwr", "supernode", verb, subject, CONNECTION, "--format", "json"])
        )
        if not answer.get("success"):
            raise RunError(f"Flower could not {verb} {subject}: {answer}")
        return answer


def serve(kit: ServerKit, listen: str | None = None) -> NoReturn:
    """The SuperLink keeps nothing on disk: the run folder's checkpoint is the only state."""
    kit.require(kit.certificate_file, kit.key_file)
    with ExitStack() as stack:
        stack.enter_context(exclusive(kit.path))
        public = stack.enter_context(_bind(kit, listen))
        kit.serving_file.unlink(missing_ok=True)
        stack.callback(kit.serving_file.unlink, missing_ok=True)
        link, port = Supervised(), free_port()
        stack.callback(link.close)
        _start_link(link, kit, port)
        registry = Registry(kit, link, port)
        registry.follow_kit()
        proxy = uvicorn.Server(
            uvicorn.Config(
                fleet_proxy(port, kit, registry.site_of, registry.presence),
                ssl_certfile=kit.certificate_file,
                ssl_keyfile=kit.key_file,
                lifespan="off",
                ws="none",
                log_level="error",
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than a site's pause between requests
            )
        )
        thread = threading.Thread(target=proxy.run, args=([public],), daemon=True)
        thread.start()
        link.wait_until(lambda: proxy.started or not thread.is_alive(), "The proxy")
        log.info("serving at %s", kit.address)
        while thread.is_alive() and not link.has_exited():
            registry.follow_kit()
            time.sleep(0.5)
        raise RunError(f"the server stopped. Its log ends:\n{link.log_text()[-1500:]}")


def _bind(kit: ServerKit, listen: str | None) -> socket.socket:
    host = kit.about["host"]
    if listen is None:
        loopback = host in ("localhost", "::1") or host.startswith("127.")
        listen = host if loopback else "::" if ":" in host else "0.0.0.0"
    # Not listening yet: a SuperNode retries a refused connection, but not a stalled handshake.
    public = socket.socket(socket.AF_INET6 if ":" in listen else socket.AF_INET)
    public.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        public.bind((listen, kit.about["port"]))
        return public
    except OSError as error:
        public.close()
        raise InputError(
            f"cannot listen on {listen}, port {kit.about['port']}: {error.strerror}."
        ) from error


def _start_link(link: Supervised, kit: ServerKit, port: int) -> None:
    link.start(
        [
            *("flower-superlink", "--host", "127.0.0.1", "--port", str(port)),
            *(
                "--ssl-ca-certfile",
                str(kit.authority_file),
                "--ssl-certfile",
                str(kit.certificate_file),
            ),
            *("--ssl-keyfile", str(kit.key_file), "--enable-supernode-auth"),
            "--disable-runtime-dependency-installation",
        ],
        log=kit.path / "flower.log",
    )
    write_connection(
        link, {"address": f"127.0.0.1:{port}", "root-certificates": str(kit.authority_file)}
    )
    link.wait_until(lambda: is_listening(port), "Flower's SuperLink")
