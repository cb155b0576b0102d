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
from fl_sim.engines.processes import SupervisedProcess, free_port, is_listening
from fl_sim.io.files import write_json
from fl_sim.io.locks import exclusive
from fl_sim.utils.errors import InputError, RunError

log = logging.getLogger("fl_sim")


class NodeRegistry:
    """Keeps the SuperLink's nodes in step with the kit's sites, so a change needs no restart."""

    def __init__(self, kit: ServerKit, superlink: SupervisedProcess, port: int) -> None:
        self._kit, self._superlink, self._port = kit, superlink, port
        self.presence = Presence()
        self._admitted: dict[str, str] = {}
        self._written: object = None
        self._nodes: dict[tuple[str, str], int] = {}

    def site_of(self, key: str) -> str | None:
        return self._admitted.get(key)

    def sync_with_kit(self) -> None:
        """Register new sites, unregister revoked ones, and update serving.json."""
        wanted = set()
        for site in self._kit.sites():
            with suppress(FileNotFoundError):  # revoked this instant
                wanted.add((site, key_header(self._kit.public_key_file(site).read_bytes())))
        self._admitted = {key: site for site, key in wanted}
        for site, key in set(self._nodes) - wanted:
            self._flower("unregister", str(self._nodes.pop((site, key))))
            log.info("revoked the site %s", site)
        for site, key in sorted(wanted - set(self._nodes)):
            answer = self._flower("register", str(self._kit.public_key_file(site)))
            self._nodes[site, key] = int(answer["node-id"])
            log.info("admitted the site %s", site)
        nodes = {site: node for (site, _), node in self._nodes.items()}
        connected = self.presence.connected()
        serving = {"pid": os.getpid(), "port": self._port, "nodes": nodes, "connected": connected}
        if serving != self._written or not self._kit.serving_file.exists():
            write_json(self._kit.serving_file, serving)
            self._written = serving

    def _flower(self, verb: str, subject: str) -> dict[str, str]:
        answer: dict[str, str] = json.loads(
            self._superlink.call(
                ["flwr", "supernode", verb, subject, CONNECTION, "--format", "json"]
            )
        )
        if not answer.get("success"):
            raise RunError(f"Flower could not {verb} {subject}: {answer}")
        return answer


def serve(kit: ServerKit, listen: str | None = None) -> NoReturn:
    """Run the SuperLink and the proxy until interrupted.

    The SuperLink keeps nothing on disk: the run folder's checkpoint is the only state.
    """
    kit.require(kit.certificate_file, kit.key_file)
    with ExitStack() as stack:
        stack.enter_context(exclusive(kit.path))
        public = stack.enter_context(_bind(kit, listen))
        kit.serving_file.unlink(missing_ok=True)
        stack.callback(kit.serving_file.unlink, missing_ok=True)
        superlink, port = SupervisedProcess(), free_port()
        stack.callback(superlink.close)
        _start_superlink(superlink, kit, port)
        registry = NodeRegistry(kit, superlink, port)
        registry.sync_with_kit()
        proxy = _proxy_server(kit, port, registry)
        thread = threading.Thread(target=proxy.run, args=([public],), daemon=True)
        thread.start()
        superlink.wait_until(lambda: proxy.started or not thread.is_alive(), "The proxy")
        log.info("serving at %s", kit.address)
        while thread.is_alive() and not superlink.has_exited():
            registry.sync_with_kit()
            time.sleep(0.5)
        raise RunError(f"the server stopped. Its log ends:\n{superlink.log_text()[-1500:]}")


def _proxy_server(kit: ServerKit, port: int, registry: NodeRegistry) -> uvicorn.Server:
    config = uvicorn.Config(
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
    return uvicorn.Server(config)


def _default_listen_address(host: str) -> str:
    if host in ("localhost", "::1") or host.startswith("127."):
        return host
    return "::" if ":" in host else "0.0.0.0"


def _bind(kit: ServerKit, listen: str | None) -> socket.socket:
    host = kit.info["host"]
    if listen is None:
        listen = _default_listen_address(host)
    # Not listening yet: a SuperNode retries a refused connection, but not a stalled handshake.
    public = socket.socket(socket.AF_INET6 if ":" in listen else socket.AF_INET)
    public.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        public.bind((listen, kit.info["port"]))
        return public
    except OSError as error:
        public.close()
        raise InputError(
            f"cannot listen on {listen}, port {kit.info['port']}: {error.strerror}."
        ) from error


def _start_superlink(superlink: SupervisedProcess, kit: ServerKit, port: int) -> None:
    superlink.start(
        [
            *("flower-superlink", "--host", "127.0.0.1", "--port", str(port)),
            *("--ssl-ca-certfile", str(kit.authority_file)),
            *("--ssl-certfile", str(kit.certificate_file)),
            *("--ssl-keyfile", str(kit.key_file), "--enable-supernode-auth"),
            "--disable-runtime-dependency-installation",
        ],
        log=kit.path / "flower.log",
    )
    write_connection(
        superlink, {"address": f"127.0.0.1:{port}", "root-certificates": str(kit.authority_file)}
    )
    superlink.wait_until(lambda: is_listening(port), "Flower's SuperLink")
