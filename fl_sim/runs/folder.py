"""A run's folder. A round is committed by one rename of its checkpoint."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from fl_sim import compat
from fl_sim.client.state_store import StateStore
from fl_sim.io.files import read_json, read_record, replacing, write_json, write_text, writing
from fl_sim.io.tensors import Tensors, load_tensors, save_tensors
from fl_sim.protocol.plan import RUN_FORMAT, Plan
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.server.client_models import ClientModels
from fl_sim.server.state import CHOSEN, Checkpoint, State
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError, MachineError

_RECORD_KEYS = {"phase", "seconds", "train_loss", "bytes_up", "bytes_down", "left_out"}


class RunFolder(SharedFolder):
    """The files of one run, as the server reads and writes them."""

    @property
    def plan_file(self) -> Path:
        return self.path / "run.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def shared_file(self) -> Path:
        return self.path / "shared.safetensors"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def frozen_file(self) -> Path:
        return self.path / "frozen.safetensors"

    @property
    def client_models(self) -> ClientModels:
        return ClientModels(self.path / "client-models")

    def read_plan(self) -> Plan:
        if not self.plan_file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.plan_file.name}.")
        plan = compat.upgrade_plan(read_record(self.plan_file, Plan, RUN_FORMAT))
        if not plan.job.frozen_file:
            return plan
        job = plan.job.model_copy(
            update={"frozen_file": str(self.frozen_file)}
        )  # it may have moved
        return plan.model_copy(update={"job": job})

    def write_plan(self, plan: Plan) -> None:
        write_text(self.plan_file, plan.model_dump_json() + "\n")
        write_text(self.path / "config.toml", tomli_w.dumps(plan.settings.as_written()))

    def read_summary(self) -> dict[str, Any]:
        """Return summary.json, or {} if it is missing or damaged. The checkpoint can rebuild it."""
        with suppress(InputError, KeyError, TypeError):
            summary = read_json(self.summary_file)
            if summary["status"] != "completed" or summary.keys() >= self._result_keys():
                return dict(summary)
        return {}

    def _result_keys(self) -> set[str]:
        metric = task_for(self.read_plan().settings).headline
        return {"rounds", "clients", "seconds", metric.mean_key, metric.val_key, metric.target_key}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary_file, summary)

    def commit(self, state: State) -> None:
        """Save the state. The round is committed by the rename inside `save_tensors`."""
        checkpoint = state.checkpoint
        retained_files = {self._retained_file(one.round) for one in checkpoint.retained.values()}
        previous = self._retained_file(checkpoint.round - 1)
        if previous in retained_files and not previous.exists():
            self._keep_checkpoint_as(previous)
        save_tensors(
            self.checkpoint_file, state.stored_tensors(), checkpoint.model_dump(mode="json")
        )
        for file in set(self.path.glob("checkpoint-*")) - retained_files:
            file.unlink()
        if state.plan.has_client_models:
            retained = [one.model_versions for one in checkpoint.retained.values()]
            self.client_models.keep_only([checkpoint.model_versions, *retained])

    def append_metrics(self, checkpoint: Checkpoint) -> None:
        with writing(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(checkpoint.record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def read_state(self, retained_round: int | None = None) -> State:
        """Load the last committed state, or that of an earlier round that was retained."""
        file = self.checkpoint_file
        if retained_round is not None:
            file = self._retained_file(retained_round)
        state = State.from_stored(self.read_plan(), *load_tensors(file))
        return replace(state, client_models=self.client_models)

    def reported_state(self, state: State) -> State:
        """Return the state whose models a finished run reports, as though it were the last."""
        if state.reports_its_last_round:
            return state
        best = state.checkpoint.retained.get(CHOSEN)
        reported_round = best.round if best else state.round
        reported = state if reported_round == state.round else self.read_state(reported_round)
        # The clients also keep the newest round's tensors, from which more rounds would continue.
        retained = state.checkpoint.retained | {"newest": state.retain()}
        reported = replace(reported, plan=state.plan.cut_at(reported_round))
        reported = reported.with_checkpoint(retained=retained)
        result = state.checkpoint.result
        if not result:
            return reported
        return reported.with_checkpoint(
            evaluations=result.evaluations, totals=result.totals, final=True
        )

    def tensors_of(self, state: State, party: str) -> Tensors:
        """Return the shared tensors that a party receives, together with its private ones."""
        plan = state.plan
        phase = plan.phase_at(state.round)[0]
        shared = state.shared_for(party)
        received = {name: shared[name] for name in phase.receives.get(party, shared)}
        version = state.checkpoint.versions.get(party, 0) if plan.names("private") else 0
        private = StateStore(self.client(party), plan.job.run_id).load(version)
        return {**received, **private}

    def resumable_plan(self) -> Plan | None:
        """Return the stored plan, or None if the folder has nothing to resume."""
        return self.read_plan() if self.plan_file.exists() and self.has_progress() else None

    def has_progress(self) -> bool:
        """Say whether the folder holds rounds that a run can continue from."""
        if self.plan_file.exists() and self.read_plan().own_loop:
            return False
        if self.metrics_file.exists():
            return True
        if not self.checkpoint_file.exists():
            return False
        checkpoint = self.read_state().checkpoint
        return checkpoint.round > 0 or checkpoint.reserved

    def read_metrics(self) -> list[dict[str, Any]]:
        """Read metrics.jsonl up to the first line that is damaged or is still being written."""
        records: list[dict[str, Any]] = []
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            for line in self.metrics_file.read_bytes().split(b"\n")[:-1]:
                record = json.loads(line)
                if record["round"] != len(records) + 1 or _RECORD_KEYS - set(record):
                    break
                records.append(record)
        return records

    def repair_metrics(self, checkpoint: Checkpoint) -> None:
        """Make metrics.jsonl end as the checkpoint does, after a crash or a rollback."""
        if not checkpoint.round:
            self.metrics_file.unlink(missing_ok=True)
            return
        records = self.read_metrics()
        latest = [*checkpoint.earlier_records, checkpoint.record]
        older_count = checkpoint.round - len(latest)
        if len(records) < older_count:
            raise MachineError(
                f"{self.metrics_file} is damaged from line {len(records) + 1}, which is further "
                "back than the checkpoint can rebuild. Restore it from a backup."
            )
        text = "".join(json.dumps(record) + "\n" for record in [*records[:older_count], *latest])
        if not self.metrics_file.exists() or self.metrics_file.read_bytes() != text.encode():
            write_text(self.metrics_file, text)

    def _retained_file(self, server_round: int) -> Path:
        return self.path / f"checkpoint-{server_round:06}.safetensors"

    def _keep_checkpoint_as(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.unlink(missing_ok=True)
            try:
                partial.hardlink_to(self.checkpoint_file)
            except OSError:  # some shared file systems have no links
                shutil.copyfile(self.checkpoint_file, partial)
