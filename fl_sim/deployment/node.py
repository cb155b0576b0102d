"""A site's own process: it checks the site's data, then keeps a Flower SuperNode running."""

import json
import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_ssh_private_key,
)

from fl_sim.basics.errors import InputError, RunError
from fl_sim.basics.files import write_json
from fl_sim.client.history import CATCHING_UP, evaluated_round
from fl_sim.client.site_state import SITE_STATE_FORMAT, SITE_STATE_VARIABLE, SiteState
from fl_sim.client.site_storage import refuse_patients_as_classes
from fl_sim.data.partitions.dealing import refuse_straddling_groups
from fl_sim.deployment.kits import SiteKit
from fl_sim.deployment.proxy import ACTIVATE_ROUTE, KEY_HEADER, REFUSED_HEADER, key_header
from fl_sim.deployment.watchdog import Watchdog
from fl_sim.engines.processes import Supervised, free_port
from fl_sim.models.devices import choose_device
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.training.inputs import open_for_model

log = logging.getLogger("fl_sim")

_RETRY_SECONDS = 3
_REPLY_SECONDS = 3  # for the SuperNode to deliver the reply that the log has just shown

OnSent = Callable[[dict[str, Any]], None]


class Node:
    def __init__(self, kit: SiteKit, state: SiteState, own: RawSettings) -> None:
        kit.require(kit.key_file)
        self._kit, self._state, self._own = kit, state, own
        self._settings = validate(own)
        self._read_up_to = 0
        self.stopping = threading.Event()
        if state.about_file.exists() and (name := state.read_about()["name"]) != kit.name:
            raise InputError(
                f"{state.path} is the state of the site '{name}', not of '{kit.name}'."
            )
        try:
            public = load_ssh_private_key(kit.key_file.read_bytes(), None).public_key()
            self._key = key_header(public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
            self._trust = ssl.create_default_context(cafile=kit.authority_file)
        except (ValueError, OSError) as error:
            raise InputError(f"the kit {kit.path} is damaged: {error}. Copy it again.") from error

    def check_data(self) -> None:
        choose_device(self._settings.device)
        images, _ = open_for_model(self._settings.model_copy(update={"dicom_decoding": "standard"}))
        refuse_straddling_groups(images.samples(keep_official_splits=False))
        refuse_patients_as_classes(images, self._settings)
        for note in images.notes:
            log.warning("%s", note)
        log.info(
            "site %s has %d images in %d classes",
            self._kit.name,
            len(images.labels),
            len(images.classes),
        )

    def serve(self, on_sent: OnSent, once: bool) -> str | None:
        """Until it is stopped or, with `once`, a run finishes: then it returns that run's id.

        The caller holds the state folder's lock.
        """
        own = self._settings.model_dump(mode="json", include=set(self._own))
        own["cache_dir"] = str(self._settings.cache_folder)
        about = {
            "name": self._kit.name,
            "kit": str(self._kit.path),
            "imports": str(Path.cwd()),
            "settings": own,
        }
        write_json(self._state.about_file, {"format": SITE_STATE_FORMAT, **about})
        self._state.sent_file.touch()
        self._read_up_to = self._state.sent_file.stat().st_size
        while self._await_server():
            watchdog = Watchdog(self._state.path / "flower.log")
            supernode = self._start_supernode()
            try:
                while not (
                    supernode.has_exited() or watchdog.has_given_up() or self.stopping.wait(0.25)
                ):
                    for entry in self._newly_sent():
                        on_sent(entry)
                        if once and entry["kind"] == "finish":
                            self.stopping.wait(_REPLY_SECONDS)
                            return str(entry["run"])
            finally:
                supernode.close()
            # A restarted server knows it by a new id; after a kill, Flower refuses it for a minute.
            if not self.stopping.is_set():
                log.warning(
                    "the connection ended; trying again. See %s.", self._state.path / "flower.log"
                )
                self.stopping.wait(_RETRY_SECONDS)
        return None

    def _await_server(self) -> bool:
        """Flower's own messages do not tell a wrong key from a server that is restarting."""
        address, told = self._kit.address, False
        while not self.stopping.is_set():
            try:
                url = f"https://{address}{ACTIVATE_ROUTE}"
                answer = httpx.post(url, headers={KEY_HEADER: self._key}, verify=self._trust)
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise RunError(
                        f"the server at {address} is not the one that this kit's authority "
                        f"certified: {error}"
                    ) from error
                if not told:
                    log.info("waiting for the server at %s", address)
                told = True
                self.stopping.wait(1)
                continue
            if REFUSED_HEADER in answer.headers:
                raise RunError(
                    f"the server at {address} refuses the key of '{self._kit.name}': "
                    "it is unknown or revoked."
                )
            log.info("reached the server at %s", address)
            return True
        return False

    def _start_supernode(self) -> Supervised:
        supernode = Supervised()
        supernode.environment[SITE_STATE_VARIABLE] = str(self._state.path)
        supernode.start(
            [
                *("flower-supernode", "--superlink", self._kit.address),
                *("--root-certificates", str(self._kit.authority_file)),
                *("--auth-supernode-private-key", str(self._kit.key_file)),
                *("--host", "127.0.0.1", "--port", str(free_port())),
            ],
            log=self._state.path / "flower.log",
            grace=4,  # to sign off, so that it can come back at once
        )
        return supernode

    def _newly_sent(self) -> Iterator[dict[str, Any]]:
        with self._state.sent_file.open("rb") as file:
            file.seek(self._read_up_to)
            for line in file.read().split(b"\n")[:-1]:
                self._read_up_to += len(line) + 1
                if line:
                    yield json.loads(line)


def describe_sent(state: SiteState, entry: dict[str, Any]) -> None:
    report = entry["report"]
    if report.get("error"):
        log.warning("%s failed: %s", entry["kind"], entry["not_sent"] or report["error"])
    elif entry["kind"] == "train":
        loss = f"loss {report['loss']:.3f}, " if "loss" in report else ""
        log.info("round %d: %ssent %d tensors", entry["round"], loss, len(entry["tensors"]))
    elif test := report.get("evaluation", {}).get("test"):
        log.info("round %d: accuracy %.1f%%", entry["round"], test["accuracy"])
    elif entry["kind"] == "finish" and evaluated_round(state, entry["run"]) == entry["round"]:
        log.info("the run is finished. `fl-sim export` takes this site's model.")
    elif entry["kind"] == "finish":
        log.warning("the run is finished, but this site missed its last round. %s", CATCHING_UP)
