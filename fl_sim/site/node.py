"""A site's main process: it checks the site's data, then keeps a SuperNode and a worker running."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from fl_sim.data.checks import classes
from fl_sim.data.checks.patients import diagnose_patients
from fl_sim.data.partitions.partitioning import refuse_straddling_groups
from fl_sim.deployment.kits import SiteKit
from fl_sim.engines.processes import SupervisedProcess, free_port
from fl_sim.models.devices import choose_device
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.settings.layers import format_value
from fl_sim.site import provenance
from fl_sim.site.admission import check_names
from fl_sim.site.approval_prompts import ApprovalPrompter, Approver
from fl_sim.site.budget_report import describe_spending
from fl_sim.site.connectivity import BlockedError, StatusClient, UnreachableError
from fl_sim.site.earlier_runs import record_old_splits
from fl_sim.site.history import checked_ledger
from fl_sim.site.ipc import IpcDirectory
from fl_sim.site.policy import Policy
from fl_sim.site.sent_log import SentLog
from fl_sim.site.split import listed_images, open_own_images, sizes_source
from fl_sim.site.state import SiteState
from fl_sim.site.watchdog import Watchdog
from fl_sim.site.worker_supervisor import Worker
from fl_sim.utils.diagnostics import messages
from fl_sim.utils.errors import RunError
from fl_sim.utils.terminal import show_notes, warn

log = logging.getLogger("fl_sim")

_RETRY_SECONDS = 3
_REPLY_SECONDS = 3  # for the SuperNode to deliver the reply that the log has just shown
_STATUS_SECONDS = 2

OnSent = Callable[[dict[str, Any]], None]


class Node:
    """One real site. Setting `stopping`, from any thread, makes `serve` return."""

    def __init__(
        self,
        kit: SiteKit,
        state: SiteState,
        site_settings: RawSettings,
        policy: Policy,
        approver: Approver | None = None,
    ) -> None:
        kit.require(kit.key_file)
        check_names(policy)
        state.require_name(kit.name)
        self._kit = kit
        self._state = state
        self._site_settings = site_settings
        self._policy = policy
        self._settings = validate(site_settings)
        self._approver = approver
        self._server = StatusClient(kit)
        self._ipc = IpcDirectory(state)
        self._flower_log = state.path / "flower.log"
        self._has_connected = False
        self._disk_has_room = True
        self._ended_launches: set[str] = set()
        self.stopping = threading.Event()

    def check_data(self) -> None:
        """Read the site's images, refuse what cannot work, and log any warnings."""
        choose_device(self._settings.device)
        record_old_splits(self._state)
        images = open_own_images(self._settings, self._policy)
        if not self._policy.epsilon:  # under a privacy limit, the data's own split is not used
            refuse_straddling_groups(images.samples(keep_official_splits=False))
        diagnostics = images.diagnostics + classes.diagnose_class_names(images.classes)
        diagnostics += classes.diagnose_class_counts(images)
        diagnostics += diagnose_patients(
            images.samples(False), images.columns.get("path", ()), self._settings
        )
        show_notes(messages(diagnostics, "note"))
        warn(messages(diagnostics, "warning"))
        patients = set(images.columns.get("group", ()))
        log.info(
            "site %s has %d %ss in %d classes%s",
            self._kit.name,
            len(images.labels),
            images.example_kind,
            len(images.classes),
            f", of {len(patients):,} patients" if patients else ", and names no patients",
        )

    def serve(self, on_sent: OnSent, once: bool) -> str | None:
        """Serve until stopped or, with `once`, until a run finishes. Return that run's id.

        The caller holds the state folder's lock.
        """
        self._set_up()
        sent = SentLog(self._state)
        prompter = ApprovalPrompter(self._state, self._approver)
        with ExitStack() as stack:
            stack.callback(self._server.close)
            stack.callback(self._ipc.clear)
            self._ipc.create()
            worker = stack.enter_context(closing(Worker(self._ipc)))
            while self._await_server():
                run_id = self._serve_connection(worker, sent, prompter, on_sent, once)
                if run_id is not None:
                    return run_id
                # A restarted server knows it by a new id; after a kill, Flower refuses it awhile.
                if not self.stopping.is_set():
                    self._ipc.drop("connected")
                    log.warning("the connection ended; trying again. See %s.", self._flower_log)
                    self.stopping.wait(_RETRY_SECONDS)
        return None

    def _serve_connection(
        self, worker: Worker, sent: SentLog, prompter: ApprovalPrompter, on_sent: OnSent, once: bool
    ) -> str | None:
        """Run one SuperNode until it ends. With `once`, return the id of a run that finishes."""
        watchdog = Watchdog(self._flower_log)
        checked_at = time.monotonic()
        with closing(self._start_supernode(worker)) as supernode:
            while not (
                supernode.has_exited() or watchdog.has_given_up() or self.stopping.wait(0.1)
            ):
                worker.keep_alive()
                prompter.prompt_for_new_requests()
                for entry in sent.new_entries():
                    on_sent(entry)
                    if once and entry["kind"] == "finish":
                        self.stopping.wait(_REPLY_SECONDS)
                        return str(entry["run"])
                if time.monotonic() - checked_at > _STATUS_SECONDS:
                    self._check_disk()
                    self._check_launch(worker, once)
                    checked_at = time.monotonic()
        return None

    def _set_up(self) -> None:
        state = self._state
        warning = provenance.warning(state)
        if warning:
            log.warning("%s", warning)
        provenance.withdraw_foreign_approvals(state)
        state.set_up(self._kit.name, self._kit.path, self._site_settings, self._policy)
        log.info(
            "policy: %s", format_value(self._policy.as_written()) or "none, so it joins any run"
        )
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
        """Wait until the server answers. Return False if the site is stopped first."""
        address = self._kit.address
        last_reason = ""
        while not self.stopping.is_set():
            try:
                self._server.fetch_status()
            except UnreachableError as error:
                if isinstance(error, BlockedError) and not self._has_connected:
                    raise RunError(f"cannot join the server at {address}: {error}") from error
                if str(error) != last_reason:
                    last_reason = str(error)
                    log.warning("waiting for the server at %s: %s", address, last_reason)
                self.stopping.wait(1)
                continue
            log.info("reached the server at %s", address)
            self._ipc.put("connected", "yes")
            self._has_connected = True
            return True
        return False

    def _check_disk(self) -> None:
        """Say when the state's disk fills up, since the worker could not even log that."""
        had_room = self._disk_has_room
        self._disk_has_room = self._ipc.try_put("probe", "room")
        if had_room and not self._disk_has_room:
            log.error(
                "the disk of %s is full, or cannot be written. This site is left out of every "
                "round until it has room again.",
                self._state.path,
            )
        elif self._disk_has_room and not had_room:
            log.info("the disk has room again.")

    def _check_launch(self, worker: Worker, once: bool) -> None:
        """Restart the worker if the operator's command has ended or was stopped.

        A SuperNode takes no message while its worker is busy, so a stop cannot come as one.
        """
        activity = self._ipc.last_activity()
        if not activity or not activity.launch:
            return
        try:
            launch_state = self._server.fetch_status().launches.get(activity.launch, "ended")
        except UnreachableError:
            return
        if launch_state == "running" or activity != self._ipc.last_activity():
            return
        self._ipc.drop("work")
        if self._ipc.get("claim"):
            self._ipc.try_put("why", "the task was dropped, since its run is no longer running")
            worker.replace()
        else:
            worker.retire()
        if activity.run and not activity.ends_run and activity.launch not in self._ended_launches:
            self._ended_launches.add(activity.launch)
            was_stopped = launch_state == "stopped"
            how = "was stopped by the server's operator" if was_stopped else "broke off"
            message = (
                f"the run {activity.run} {how} in round {activity.round}. "
                "Its state is kept for resuming."
            )
            if once and was_stopped:
                raise RunError(message)
            log.warning("%s", message)

    def _start_supernode(self, worker: Worker) -> SupervisedProcess:
        ipc = self._ipc
        supernode = SupervisedProcess()
        port = str(free_port())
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
