"""A site's own process: it checks the site's data, then keeps a SuperNode and a worker running."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from fl_sim.data.checks import classes
from fl_sim.data.checks.patients import about_patients
from fl_sim.data.partitions.partitioning import refuse_straddling_groups
from fl_sim.deployment.kits import SiteKit
from fl_sim.engines.processes import Supervised, free_port
from fl_sim.models.devices import choose_device
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.settings.layers import shown
from fl_sim.site import provenance
from fl_sim.site.admission import check_names
from fl_sim.site.approval_prompts import Approver, Asker
from fl_sim.site.connectivity import BlockedError, Correspondent, UnreachableError
from fl_sim.site.history import checked_ledger
from fl_sim.site.ipc import IpcDirectory
from fl_sim.site.policy import Policy
from fl_sim.site.privacy_spent import describe_spending
from fl_sim.site.sent_log import SentLog
from fl_sim.site.split import (
    listed_images,
    open_own_images,
    sizes_source,
)
from fl_sim.site.state import SiteState
from fl_sim.site.watchdog import Watchdog
from fl_sim.site.worker_supervisor import Worker
from fl_sim.utils.errors import RunError

log = logging.getLogger("fl_sim")

_RETRY_SECONDS = 3
_REPLY_SECONDS = 3  # for the SuperNode to deliver the reply that the log has just shown
_NEWS_SECONDS = 2

OnSent = Callable[[dict[str, Any]], None]


class Node:
    def __init__(
        self,
        kit: SiteKit,
        state: SiteState,
        own: RawSettings,
        policy: Policy,
        approver: Approver | None = None,
    ) -> None:
        kit.require(kit.key_file)
        check_names(policy)
        state.require_name(kit.name)
        self._kit, self._state, self._own, self._policy = kit, state, own, policy
        self._settings, self._approver = validate(own), approver
        self._server, self._desk = Correspondent(kit), IpcDirectory(state)
        self._flower_log = state.path / "flower.log"
        self._has_connected = False
        self._ended_launches: set[str] = set()
        self.stopping = threading.Event()

    def check_data(self) -> None:
        choose_device(self._settings.device)
        images = open_own_images(self._settings, self._policy)
        if not self._policy.epsilon:  # under which the data's own split is not used
            refuse_straddling_groups(images.samples(keep_official_splits=False))
        found = images.diagnostics + classes.about_names(images.classes)
        found += classes.about_counts(images)
        found += about_patients(
            images.samples(False), images.columns.get("path", ()), self._settings
        )
        for one in found:
            log.warning("%s", one.message)
        patients = set(images.columns.get("group", ()))
        log.info(
            "site %s has %d images in %d classes%s",
            self._kit.name,
            len(images.labels),
            len(images.classes),
            f", of {len(patients):,} patients" if patients else ", and names no patients",
        )

    def serve(self, on_sent: OnSent, once: bool) -> str | None:
        """Until it is stopped or, with `once`, a run finishes: then it returns that run's id.

        The caller holds the state folder's lock.
        """
        self._set_up()
        sent, asker = SentLog(self._state), Asker(self._state, self._approver)
        with ExitStack() as stack:
            stack.callback(self._server.close)
            stack.callback(self._desk.clear)
            self._desk.lay()
            worker = stack.enter_context(closing(Worker(self._desk)))
            while self._await_server():
                watchdog, asked_at = Watchdog(self._flower_log), time.monotonic()
                with closing(self._start_supernode(worker)) as supernode:
                    while not (
                        supernode.has_exited() or watchdog.has_given_up() or self.stopping.wait(0.1)
                    ):
                        worker.keep_alive()
                        asker.ask_what_is_new()
                        for entry in sent.new_entries():
                            on_sent(entry)
                            if once and entry["kind"] == "finish":
                                self.stopping.wait(_REPLY_SECONDS)
                                return str(entry["run"])
                        if time.monotonic() - asked_at > _NEWS_SECONDS:
                            self._follow_the_operator(worker, once)
                            asked_at = time.monotonic()
                # A restarted server knows it by a new id; after a kill, Flower refuses it awhile.
                if not self.stopping.is_set():
                    self._desk.drop("connected")
                    log.warning("the connection ended; trying again. See %s.", self._flower_log)
                    self.stopping.wait(_RETRY_SECONDS)
        return None

    def _set_up(self) -> None:
        state = self._state
        if warning := provenance.warning(state):
            log.warning("%s", warning)
        provenance.withdraw_foreign_approvals(state)
        state.set_up(self._kit.name, self._kit.path, self._own, self._policy)
        log.info("policy: %s", shown(self._policy.as_written()) or "none, so it joins any run")
        if not self._policy.epsilon:
            if state.split_file.exists():
                log.warning(
                    "this site has had a privacy limit, and now has none, so it will send exact "
                    "scores and join runs without noise. To keep the limit, give `--policy`."
                )
            return
        listed = listed_images(state)
        for warning in listed.warnings:
            log.warning("%s", warning)
        released = checked_ledger(state).sizes
        if released and released[-1].source != sizes_source(state, listed):
            log.warning(
                "the data has changed, so the next run will release new noised sizes and pay for "
                "them. From that, the operator can tell that something has changed."
            )
        log.info("the ledger is in %s\n%s", state.path, "\n".join(describe_spending(state)))

    def _await_server(self) -> bool:
        address, told = self._kit.address, ""
        while not self.stopping.is_set():
            try:
                self._server.ask()
            except UnreachableError as error:
                if isinstance(error, BlockedError) and not self._has_connected:
                    raise RunError(f"cannot join the server at {address}: {error}") from error
                if told != (told := str(error)):
                    log.warning("waiting for the server at %s: %s", address, told)
                self.stopping.wait(1)
                continue
            log.info("reached the server at %s", address)
            self._desk.put("connected", "yes")
            self._has_connected = True
            return True
        return False

    def _follow_the_operator(self, worker: Worker, once: bool) -> None:
        """A SuperNode takes no message while its worker is busy, so a stop cannot come as one."""
        if not (work := self._desk.work()) or not work.launch:
            return
        try:
            standing = self._server.ask().launches.get(work.launch, "ended")
        except UnreachableError:
            return
        if standing == "running" or work != self._desk.work():
            return
        self._desk.drop("work")
        if self._desk.get("claim"):
            self._desk.put("why", "the task was dropped, since its run is no longer running")
            worker.replace()
        else:
            worker.retire()
        if work.run and not work.ends_run and work.launch not in self._ended_launches:
            self._ended_launches.add(work.launch)
            how = "was stopped by the server's operator" if standing == "stopped" else "broke off"
            said = (
                f"the run {work.run} {how} in round {work.round}. Its state is kept for resuming."
            )
            if once and standing == "stopped":
                raise RunError(said)
            log.warning("%s", said)

    def _start_supernode(self, worker: Worker) -> Supervised:
        ipc, supernode, port = self._desk, Supervised(), str(free_port())
        was_busy = ipc.get("claim")
        ipc.drop("claim")  # it belonged to the last SuperNode
        ipc.put("port", port)
        if was_busy:
            worker.replace()
        supernode.start(
            [
                *("flower-supernode", "--superlink", self._kit.address),
                *("--root-certificates", str(self._kit.authority_file)),
                *("--auth-supernode-private-key", str(self._kit.key_file)),
                *("--isolation", "process", "--host", "127.0.0.1", "--port", port),
                *("--superexec-auth-secret-file", str(ipc.file("secret"))),
                *("--ssl-ca-certfile", str(ipc.file("authority.crt"))),
                *("--ssl-certfile", str(ipc.file("node.crt"))),
                *("--ssl-keyfile", str(ipc.file("node.key"))),
            ],
            log=self._flower_log,
            grace=4,  # to sign off, so that it can come back at once
        )
        return supernode
